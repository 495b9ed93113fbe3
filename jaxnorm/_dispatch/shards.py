"""Runs a kernel on each shard of an explicit mesh."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import jax
from jax import lax

from jaxnorm._backends import xla
from jaxnorm._common import pooling
from jaxnorm._common.dtypes import widened
from jaxnorm._common.elementwise import xp
from jaxnorm._maths import moments
from jaxnorm._maths.problem import Arrays, Devices, Pass, Result

type Runner = Callable[[Pass, Arrays], Arrays]

_ELEMENTWISE: frozenset[Result] = frozenset({"y", "dx", "dresidual"})


def local_types(arrays: Arrays) -> Arrays:
    """The arrays as one device sees them."""

    def local(array: jax.Array) -> jax.ShapeDtypeStruct:
        shape = [
            1 if size == 1 else size // math.prod(sizes[n] for n in _mesh_axes(arrays.x, [axis]))
            for axis, size in enumerate(array.shape)
        ]
        return jax.ShapeDtypeStruct(shape, array.dtype)

    sizes = jax.typeof(arrays.x).sharding.mesh.shape
    return jax.tree.map(local, arrays)


def needs_two_passes(request: Pass, arrays: Arrays) -> bool:
    """Whether the pass would use sums over several shards before it ends."""
    if request.problem.fixed or not _mesh_axes(arrays.x, request.problem.axes):
        return False
    if request.direction == "forward":
        return arrays.statistics is None and "y" in request.wanted
    return "dx" in request.wanted and arrays.dy is not None and arrays.sums is None


def in_two_passes(run: Runner, request: Pass, arrays: Arrays) -> Arrays:
    """One pass for the sums, and one that works element by element."""
    problem = request.problem
    late = tuple(name for name in request.wanted if name in _ELEMENTWISE)
    early = tuple(name for name in request.wanted if name not in late)
    if request.direction == "backward":
        results = run(Pass(problem, "backward", early).wanting("sums"), arrays)
        arrays = arrays._replace(sums=results.sums)
    else:
        measure = dataclasses.replace(problem, output_dtype=None, activation=None)
        measured = arrays._replace(scale=None, bias=None, residual=None)
        results = run(Pass(measure, "forward", early), measured)
        x = arrays.x if arrays.pre_residual is None else results.x_plus_residual
        arrays = arrays._replace(x=x, pre_residual=None, statistics=results.statistics)
    applied = run(Pass(problem, request.direction, late), arrays)
    return request.select(results._replace(**{name: getattr(applied, name) for name in late}))


def run(kernel: Runner, request: Pass, arrays: Arrays) -> Arrays:
    """Runs a pass that does not `needs_two_passes`, and combines the shards' sums or moments."""
    sharding = jax.typeof(arrays.x).sharding
    if not sharding.mesh.explicit_axes:
        return kernel(request, arrays)

    def spec(array: jax.Array) -> jax.P:
        """Sharded like x, except along the axes where the array has length 1."""
        pairs = zip(sharding.spec, array.shape, strict=False)
        return jax.P(*(names if size > 1 else None for names, size in pairs))

    def add_up(result: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
        shared = [axis for axis, size in enumerate(expected.shape) if size == 1]
        return lax.psum(result, _mesh_axes(arrays.x, shared)).astype(expected.dtype)

    def on_shard(local: Arrays) -> Arrays:
        problem = request.problem
        if request.direction == "backward":
            # With wide parameters, their gradients are summed across shards before being rounded.
            wide = widened(problem, local)
            results = kernel(request, local._replace(scale=wide.scale, bias=wide.bias))
            return jax.tree.map(add_up, results, types)
        if local.statistics is not None or not (names := _mesh_axes(arrays.x, problem.axes)):
            return kernel(request, local)
        results = kernel(request.wanting("moments"), local)
        assert results.moments is not None
        across = dataclasses.replace(problem, devices=Devices(names, None))
        pooled = pooling.pool(across, results.moments, local.epsilon)
        statistics = moments.statistics(xp, problem, pooled, local.epsilon)
        return request.select(results._replace(moments=pooled, statistics=statistics))

    with jax.sharding.use_abstract_mesh(sharding.mesh):
        types = xla.result_types(request, arrays)
        return jax.shard_map(
            on_shard,
            out_specs=jax.tree.map(spec, types),
            axis_names=set(sharding.mesh.explicit_axes),
            check_vma=False,
        )(jax.tree.map(lambda array: jax.reshard(array, spec(array)), arrays))


def _mesh_axes(array: jax.Array, axes: Iterable[int]) -> tuple[str, ...]:
    """The axes of the mesh along which these axes of the array are split."""
    spec = jax.typeof(array).sharding.spec
    entries = (spec[axis] or () for axis in axes)
    return tuple(n for entry in entries for n in (entry if isinstance(entry, tuple) else (entry,)))
