"""Calls a kernel: buffers in its layout go in, and arrays shaped as XLA's would be come out."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._backends import xla
from jaxnorm._backends.numba import loading
from jaxnorm._backends.numba import plan as plans
from jaxnorm._backends.numba.plan import Plan
from jaxnorm._backends.numba.sizes import Columns, Variant
from jaxnorm._maths.problem import Arrays, Pass, Problem

_PER_PARAMETER = ("scale", "bias", "dscale", "dbias")
_PER_STATISTIC = ("moments", "statistics", "dx_coefficients", "sums")


def _by_field(function: Any, *records: Arrays) -> Arrays:
    """Maps `function(name, *arrays)` over the arrays of records."""
    return jax.tree.map_with_path(lambda path, *leaves: function(path[0].name, *leaves), *records)


def _variant(request: Pass, plan: Plan, arrays: Arrays) -> Variant:
    compute = request.problem.compute_dtype.name

    def dtype(name: str, array: Any) -> str:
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
        plan.layout, plan.in_stretches, request.direction, problem, inputs, results, checks_bounds
    )


def prepare(request: Pass, arrays: Arrays) -> tuple[Plan, Variant, str] | None:
    """Loads the kernel, if the layout has one. The string is its name as an FFI target."""
    plan = plans.make(request, arrays)
    if plan is None:
        return None
    variant = _variant(request, plan, arrays)
    return plan, variant, loading.load(variant)


def run(request: Pass, arrays: Arrays) -> Arrays:
    """Computes what is wanted, given that there is no `obstacle`."""
    kernel = prepare(request, arrays)
    assert kernel is not None
    plan, variant, target = kernel
    shape = arrays.x.shape

    # Arrays as large as x keep their shape: a reshape fused into a neighbour slows that down.
    def operand(name: str, array: jax.Array, dtype: str) -> jax.Array:
        held = _held_shape(plan, name)
        if held is None:
            return array if name == "epsilon" else jnp.broadcast_to(array, shape)
        return _repeat(plan, name, jnp.broadcast_to(array.astype(dtype), held))

    def buffer(name: str, dtype: str) -> jax.ShapeDtypeStruct:
        held = _held_shape(plan, name)
        flat = shape if held is None else (math.prod(held) * _copies(plan, name),)
        return jax.ShapeDtypeStruct(flat, dtype)

    def result(name: str, array: jax.Array, kind: jax.ShapeDtypeStruct) -> jax.Array:
        held = _held_shape(plan, name)
        if held is None:
            return array
        array = _collapse(plan, name, array).reshape(held)
        if name in _PER_PARAMETER:
            return xla.sum_to(array, kind.shape, xla.Compilation("cpu")).astype(kind.dtype)
        return jax.lax.slice(array, (0,) * array.ndim, kind.shape)

    buffers, tree = jax.tree.flatten(_by_field(buffer, variant.results))
    if variant.has_scratch:
        # JAX may have float64 switched off, and complex64 is as wide.
        buffers.append(jax.ShapeDtypeStruct((plan.scratch,), jnp.complex64))
    operands = jax.tree.leaves(_by_field(operand, arrays, variant.inputs))
    sizes = np.array([*plan.schedule, *plan.sizes], np.int64)
    flat = jax.ffi.ffi_call(target, buffers)(*operands, sizes=sizes)
    flat = flat[:-1] if variant.has_scratch else flat
    return _by_field(result, jax.tree.unflatten(tree, flat), xla.result_types(request, arrays))


def _held_shape(plan: Plan, name: str) -> tuple[int, ...] | None:
    """The shape in which the kernel holds parameters or statistics."""
    if name in _PER_PARAMETER:
        return plan.parameter_shape
    return plan.statistic_shape if name in _PER_STATISTIC else None


def _copies(plan: Plan, name: str) -> int:
    """How many entries of a buffer stand for one of the array."""
    sizes = plan.sizes
    if isinstance(sizes, Columns):
        return sizes.repeats
    partial = plan.layout == "wide rows" and name in ("dscale", "dbias")
    return sizes.slabs * sizes.levels if partial else 1


def _repeat(plan: Plan, name: str, held: jax.Array) -> jax.Array:
    copies = _copies(plan, name)
    return held if copies == 1 else jnp.tile(held.reshape(-1, plan.sizes.width // copies), copies)


def _collapse(plan: Plan, name: str, flat: jax.Array) -> jax.Array:
    sizes, copies = plan.sizes, _copies(plan, name)
    if copies == 1:
        return flat
    span = sizes.width // copies if isinstance(sizes, Columns) else sizes.inner * sizes.width
    stacked = flat.reshape(-1, copies, span)
    return stacked.sum(1) if plan.layout == "columns" and name in _PER_PARAMETER else stacked[:, 0]
