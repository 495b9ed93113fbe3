"""Reshapes a pass's arrays to a kernel's buffers, calls it, and reshapes its results back."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxnorm._backends import xla
from jaxnorm._backends.numba import loading
from jaxnorm._backends.numba import plan as plans
from jaxnorm._backends.numba.plan import Plan
from jaxnorm._backends.numba.sizes import Columns, Variant
from jaxnorm._maths.problem import Arrays, Pass, Problem

_PER_PARAMETER = ("scale", "bias", "dscale", "dbias")
_PER_STATISTIC = ("moments", "statistics", "dx_coefficients", "sums")


def _by_field(function: Callable[..., object], *records: Arrays) -> Arrays:
    """Maps `function(name, *arrays)` over the arrays of records."""
    return jax.tree.map_with_path(lambda path, *leaves: function(path[0].name, *leaves), *records)


def _variant(request: Pass, plan: Plan, arrays: Arrays) -> Variant:
    compute = request.problem.compute_dtype.name

    def dtype(name: str, array: jax.Array | jax.ShapeDtypeStruct) -> str:
        return compute if name in _PER_PARAMETER + _PER_STATISTIC else array.dtype.name

    # Only what shapes the machine code, so that as many calls as possible share a kernel.
    problem = request.problem
    problem = Problem(
        "",
        (),
        problem.denominator,
        problem.compute_dtype,
        None,
        fixed=problem.fixed,
        activation=problem.activation,
    )
    inputs, results = _by_field(dtype, arrays), _by_field(dtype, xla.result_types(request, arrays))
    checks_bounds = os.environ.get("JAXNORM_CHECK_BOUNDS") == "1"
    return Variant(
        plan.layout, plan.splits_rows, request.direction, problem, inputs, results, checks_bounds
    )


def load(request: Pass, arrays: Arrays) -> tuple[Plan, Variant, str]:
    """Compiles the pass's kernel or reads it from the cache, or else raises `KernelError`.

    The string is the kernel's name as an FFI target.
    """
    plan = plans.make(request, arrays)
    assert plan is not None
    variant = _variant(request, plan, arrays)
    return plan, variant, loading.load(variant)


def run(request: Pass, arrays: Arrays) -> Arrays:
    """Computes the wanted arrays of a pass that has no `unsupported_reason`."""
    plan, variant, target = load(request, arrays)
    shape = arrays.x.shape

    # Arrays as large as x keep their shape: a reshape fused into a neighbour slows that down.
    def operand(name: str, array: jax.Array, dtype: str) -> jax.Array:
        compact = _compact_shape(plan, name)
        if compact is None:
            return array if name == "epsilon" else jnp.broadcast_to(array, shape)
        return _repeat(plan, name, jnp.broadcast_to(array.astype(dtype), compact))

    def buffer(name: str, dtype: str) -> jax.ShapeDtypeStruct:
        compact = _compact_shape(plan, name)
        flat = shape if compact is None else (math.prod(compact) * _copies(plan, name),)
        return jax.ShapeDtypeStruct(flat, dtype)

    def result(name: str, array: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
        compact = _compact_shape(plan, name)
        if compact is None:
            return array
        array = _collapse(plan, name, array).reshape(compact)
        if name in _PER_PARAMETER:
            return xla.sum_to(array, expected.shape, xla.Compilation("cpu")).astype(expected.dtype)
        return jax.lax.slice(array, (0,) * array.ndim, expected.shape)

    buffers, tree = jax.tree.flatten(_by_field(buffer, variant.result_dtypes))
    wanted = len(buffers)
    if variant.has_scratch:
        # The sums are float64, which JAX may have switched off. complex64 is as wide.
        buffers.append(jax.ShapeDtypeStruct((plan.scratch_size,), jnp.complex64))
        buffers += [buffer("statistics", dtype) for dtype in jax.tree.leaves(variant.origin_dtypes)]
    operands = jax.tree.leaves(_by_field(operand, arrays, variant.input_dtypes))
    sizes = (*plan.schedule, *plan.sizes)
    call = _primitive(f"{request.problem.layer}_{request.direction}")
    flat = call.bind(*operands, target=target, buffers=tuple(buffers), sizes=sizes)[:wanted]
    return _by_field(result, jax.tree.unflatten(tree, flat), xla.result_types(request, arrays))


@functools.cache
def _primitive(name: str) -> Primitive:
    """An FFI call under a name of its own, as profiles name a kernel after its primitive."""

    def types(x: ShapedArray, *_: ShapedArray, buffers: tuple, **__: object) -> list[ShapedArray]:
        whole = x.sharding.update(spec=jax.P())
        return [x.update(b.shape, b.dtype, weak_type=False, sharding=whole) for b in buffers]

    def lower(
        context: mlir.LoweringRuleContext, *operands: Any, target: str, buffers: tuple, sizes: tuple
    ) -> Any:
        return jax.ffi.ffi_lowering(target)(context, *operands, sizes=np.array(sizes, np.int64))

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lower)
    return primitive


def _compact_shape(plan: Plan, name: str) -> tuple[int, ...] | None:
    """The shape in which the kernel takes a parameter or a statistic. `None` for other arrays."""
    if name in _PER_PARAMETER:
        return plan.parameter_shape
    return plan.statistic_shape if name in _PER_STATISTIC else None


def _copies(plan: Plan, name: str) -> int:
    """How many entries the buffer has for each of the array: copies of it, or partial sums."""
    sizes = plan.sizes
    if isinstance(sizes, Columns):
        return sizes.repeats
    partial = plan.layout == "wide rows" and name in ("dscale", "dbias")
    return sizes.slabs * sizes.levels if partial else 1


def _repeat(plan: Plan, name: str, compact: jax.Array) -> jax.Array:
    copies = _copies(plan, name)
    return (
        compact
        if copies == 1
        else jnp.tile(compact.reshape(-1, plan.sizes.width // copies), copies)
    )


def _collapse(plan: Plan, name: str, flat: jax.Array) -> jax.Array:
    """Undoes `_copies`. The kernel for wide rows has already summed into the first copy."""
    sizes, copies = plan.sizes, _copies(plan, name)
    if copies == 1:
        return flat
    span = sizes.width // copies if isinstance(sizes, Columns) else sizes.inner * sizes.width
    stacked = flat.reshape(-1, copies, span)
    return stacked.sum(1) if plan.layout == "columns" and name in _PER_PARAMETER else stacked[:, 0]
