"""Transformation rules for a primitive that stands for a plain JAX function."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
from jax.interpreters import ad

type Leaves = Sequence[jax.Array]
type Flat = Callable[..., Leaves]
"""A function from arrays to a sequence of arrays."""
type Tangents = Sequence[jax.Array | ad.Zero]
type Dims = Sequence[int | None]
"""For each array, the axis that `vmap` maps, if any."""


class MappedAxis(Protocol):
    """What JAX tells a batching rule about the `vmap` that called it."""

    name: Hashable
    size: int
    spmd_name: Hashable
    explicit_mesh_axis: Hashable


def struct(aval: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
    """An abstract value, as an argument to trace with."""
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def partial[Result](
    function: Callable[..., Result], args: Sequence[object], free: Sequence[int]
) -> Callable[..., Result]:
    """The function of the arguments at `free` alone, with the others held at `args`."""

    def of_free(*values: object) -> Result:
        chosen = dict(zip(free, values, strict=True))
        return function(*(chosen.get(index, arg) for index, arg in enumerate(args)))

    return of_free


def jvp(function: Flat, primals: Leaves, tangents: Tangents) -> tuple[Leaves, Leaves]:
    """`jax.jvp`, without turning absent tangents into arrays of zeros."""
    free = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    return jax.jvp(
        partial(function, primals, free), [primals[i] for i in free], [tangents[i] for i in free]
    )


def transpose(function: Flat, args: Sequence[Any], cotangents: Tangents) -> list[jax.Array | None]:
    """`jax.linear_transpose` in the undefined arguments, leaving absent cotangents absent."""
    free = [index for index, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    used = [index for index, ct in enumerate(cotangents) if type(ct) is not ad.Zero]

    def linear(*values: jax.Array) -> Leaves:
        results = partial(function, args, free)(*values)
        return [results[index] for index in used]

    transposed = jax.linear_transpose(linear, *(struct(args[index].aval) for index in free))
    found = dict(zip(free, transposed([cotangents[index] for index in used]), strict=True))
    return [found.get(index) for index in range(len(args))]


def vmap(
    function: Flat, axis: MappedAxis, in_axes: Sequence[object], out_axes: Dims | int = 0
) -> Flat:
    """`jax.vmap` over the axis that a batching rule was called for."""
    return jax.vmap(
        function,
        tuple(in_axes),
        out_axes,
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )


def batch_inline(function: Flat, axis: MappedAxis, args: Leaves, dims: Dims) -> tuple[Leaves, Dims]:
    """Batches the function's own operations. A result that needs no batch axis gets none."""
    out_dims: list[int | None] = []

    # An identity function, whose batching rule tells which results are mapped.
    @jax.custom_batching.custom_vmap
    def observe(*results: jax.Array) -> Leaves:
        return results

    @observe.def_vmap
    def _(size: int, mapped: list[bool], *results: jax.Array) -> tuple[Leaves, Sequence[bool]]:
        out_dims[:] = [0 if flag else None for flag in mapped]
        return results, tuple(mapped)

    traced = jax.eval_shape(vmap(lambda *a: observe(*function(*a)), axis, dims), *args)
    out_dims = out_dims or [None] * len(traced)
    return vmap(lambda *a: list(function(*a)), axis, dims, out_dims)(*args), out_dims
