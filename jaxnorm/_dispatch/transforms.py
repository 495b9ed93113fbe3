"""How a primitive that stands for a plain JAX function is traced and transformed like it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.interpreters import ad

Flat: TypeAlias = Callable[..., Sequence[Any]]
"""A function from arrays to a sequence of arrays."""


def struct(aval: Any) -> jax.ShapeDtypeStruct:
    """An abstract value, as an argument to trace with."""
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def vary(function: Callable[..., Any], args: Sequence[Any], free: Sequence[int]) -> Flat:
    """The function of the arguments at `free` alone, with the others held at `args`."""

    def partial(*values: Any) -> Any:
        chosen = dict(zip(free, values, strict=True))
        return function(*(chosen.get(index, arg) for index, arg in enumerate(args)))

    return partial


def jvp(function: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, without turning absent tangents into arrays of zeros."""
    free = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    return jax.jvp(
        vary(function, primals, free), [primals[i] for i in free], [tangents[i] for i in free]
    )


def transpose(function: Flat, args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """`jax.linear_transpose` in the undefined arguments, leaving absent cotangents absent."""
    free = [index for index, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    used = [index for index, ct in enumerate(cotangents) if type(ct) is not ad.Zero]

    def linear(*values: Any) -> list[Any]:
        results = vary(function, args, free)(*values)
        return [results[index] for index in used]

    transposed = jax.linear_transpose(linear, *(struct(args[index].aval) for index in free))
    found = dict(zip(free, transposed([cotangents[index] for index in used]), strict=True))
    return [found.get(index) for index in range(len(args))]


def vmap(function: Flat, axis: Any, in_axes: Any, out_axes: Any = 0) -> Flat:
    """`jax.vmap` over the axis that a batching rule was called for."""
    return jax.vmap(
        function,
        tuple(in_axes),
        out_axes,
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )


def batch_inline(function: Flat, axis: Any, args: Sequence[Any], dims: Sequence[Any]) -> Any:
    """Batches the function's own operations. A result that needs no batch axis gets none."""
    out_dims: list[int | None] = []

    @jax.custom_batching.custom_vmap
    def observe(*results: Any) -> Any:
        return results

    @observe.def_vmap
    def _(size: int, mapped: list[bool], *results: Any) -> Any:
        out_dims[:] = [0 if flag else None for flag in mapped]
        return results, tuple(mapped)

    traced = jax.eval_shape(vmap(lambda *a: observe(*function(*a)), axis, dims), *args)
    out_dims = out_dims or [None] * len(traced)
    return vmap(lambda *a: list(function(*a)), axis, dims, out_dims)(*args), out_dims
