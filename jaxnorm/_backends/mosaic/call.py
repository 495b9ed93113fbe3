"""Reshapes a pass's arrays to the kernels' buffers of rank 3, and their results back."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxnorm._backends import xla
from jaxnorm._backends.mosaic import columns, rows
from jaxnorm._backends.mosaic import plan as plans
from jaxnorm._backends.mosaic.elementwise import xp
from jaxnorm._backends.mosaic.plan import Plan
from jaxnorm._maths.problem import Arrays, Pass

_ELEMENTWISE = ("y", "dx", "dresidual")


def run(request: Pass, arrays: Arrays) -> Arrays:
    plan = plans.make(request, arrays)
    assert plan is not None
    return (_along_rows if plan.kind == "rows" else _down_columns)(request, plan, arrays)


def _along_rows(request: Pass, plan: Plan, arrays: Arrays) -> Arrays:
    types = xla.result_types(request, arrays)
    gradients = types.dscale, types.dbias
    dscale, dbias = jax.tree.map(lambda _: _partial_sums(plan), gradients)
    types = types._replace(dscale=None, dbias=None)
    buffers = _result_buffers(plan, types)._replace(dscale=dscale, dbias=dbias)
    results = rows.run(request, plan, _buffers(plan, arrays.x, arrays), buffers)

    def finish(partial: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
        return xla.sum_to(
            _sum_blocks(plan, arrays.x, partial), expected.shape, xla.Compilation()
        ).astype(expected.dtype)

    dscale, dbias = jax.tree.map(finish, (results.dscale, results.dbias), gradients)
    results = _reshape(results._replace(dscale=None, dbias=None), types)
    return results._replace(dscale=dscale, dbias=dbias)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _KernelSums(xla.Compilation):
    """XLA's implementation, with the sums over x taken by a kernel."""

    request: Pass
    plan: Plan

    def sums[Tree](
        self, terms: Callable[..., Tree], arrays: Arrays, axes: Sequence[int], costly: bool = False
    ) -> Tree:
        inputs = _buffers(self.plan, arrays.x, arrays)
        buffers = jax.tree.map(
            lambda _: _partial_sums(self.plan), jax.eval_shape(functools.partial(terms, xp), arrays)
        )
        return jax.tree.map(
            lambda partial: _sum_blocks(self.plan, arrays.x, partial).sum(axes, keepdims=True),
            columns.reduce(self.request, self.plan, terms, inputs, buffers),
        )


def _down_columns(request: Pass, plan: Plan, arrays: Arrays) -> Arrays:
    written = tuple(name for name in request.wanted if name in _ELEMENTWISE)
    types = xla.result_types(dataclasses.replace(request, wanted=written), arrays)
    ready, results = xla.reduce_phase(
        request, arrays, _KernelSums("accelerator", False, request=request, plan=plan)
    )
    if written:
        buffers = _result_buffers(plan, types)
        found = _reshape(
            columns.apply(request, plan, _buffers(plan, arrays.x, ready), buffers), types
        )
        results = results._replace(**{name: getattr(found, name) for name in written})
    return request.select(results)


def _buffers(plan: Plan, x: jax.Array, arrays: Arrays) -> Arrays:
    """Merges each run of axes into one, which has length 1 or is broadcast to x's length."""

    def buffer(array: jax.Array) -> jax.Array:
        pairs = zip(*map(plan.view.runs, (array.shape or (1,) * x.ndim, x.shape)), strict=True)
        runs = [own if math.prod(own) == 1 else full for own, full in pairs]
        array = array.astype(jnp.int8) if array.dtype == bool else array
        return jnp.broadcast_to(array, sum(runs, ())).reshape([math.prod(run) for run in runs])

    return jax.tree.map(buffer, arrays)


def _result_buffers(plan: Plan, types: Arrays) -> Arrays:
    return jax.tree.map(
        lambda expected: jax.ShapeDtypeStruct(
            [math.prod(run) for run in plan.view.runs(expected.shape)], expected.dtype
        ),
        types,
    )


def _reshape(buffers: Arrays, types: Arrays) -> Arrays:
    return jax.tree.map(lambda buffer, expected: buffer.reshape(expected.shape), buffers, types)


def _partial_sums(plan: Plan) -> jax.ShapeDtypeStruct:
    shape = plan.view.swap((plan.planes, plan.rows.blocks, plan.columns.size))
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _sum_blocks(plan: Plan, x: jax.Array, partial: jax.Array) -> jax.Array:
    """Adds up the blocks' sums, and brings them to the rank of x."""
    planes, down, across = plan.view.swap(plan.view.runs(x.shape))
    shape = sum(plan.view.swap((planes, (1,) * len(down), across)), ())
    return partial.sum(0 if plan.view.interleaved else 1).reshape(shape)
