"""One pass as a JAX primitive, so that its back end can be chosen at lowering.

Tracing cannot tell the platform, nor whether the program will be partitioned or exported. Until
lowering, the primitive stands for the XLA implementation: that gives its types.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from jaxnorm._backends import mosaic, numba, xla
from jaxnorm._dispatch import choice, shards, transforms
from jaxnorm._dispatch.transforms import Dims, Flat, Leaves, MappedAxis
from jaxnorm._maths.problem import Arrays, Pass

pass_p = Primitive("jaxnorm")
pass_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Fields:
    """Which fields of `Arrays` a flat list of arrays fills. A printed jaxpr shows their names."""

    tree: PyTreeDef

    def unflatten(self, leaves: Iterable[object]) -> Arrays:
        return jax.tree.unflatten(self.tree, leaves)

    def paths(self) -> list[jax.tree_util.KeyPath]:
        filled = self.unflatten(range(self.tree.num_leaves))
        return [path for path, _ in jax.tree.leaves_with_path(filled)]

    def __repr__(self) -> str:
        return f"({', '.join(path[-1].name for path in self.paths())})"


def run(request: Pass, arrays: Arrays) -> Arrays:
    """Computes the wanted arrays on whichever back end lowering picks."""
    leaves, tree = jax.tree.flatten(arrays)
    results = pass_p.bind(*leaves, request=request, fields=Fields(tree))
    return result_fields(request, arrays).unflatten(results)


def result_fields(request: Pass, arrays: Arrays) -> Fields:
    return Fields(jax.tree.structure(xla.result_types(request, arrays)))


reference = xla.reference
"""The same pass as plain JAX operations, with no primitive."""


def flat(request: Pass, fields: Fields, backend: Callable[..., Arrays] = reference) -> Flat:
    return lambda *leaves: jax.tree.leaves(backend(request, fields.unflatten(leaves)))


@jax.jit(static_argnames=("request", "fields"))
def _bind_jitted(*leaves: jax.Array, request: Pass, fields: Fields) -> Leaves:
    return pass_p.bind(*leaves, request=request, fields=fields)


def _evaluate(*leaves: jax.Array, request: Pass, fields: Fields) -> Leaves:
    # Callers are jitted, so this is reached under `disable_jit` and `debug_nans` only.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _bind_jitted(*leaves, request=request, fields=fields)


def _abstract_eval(*avals: ShapedArray, request: Pass, fields: Fields) -> Sequence[ShapedArray]:
    return jax.make_jaxpr(flat(request, fields))(*map(transforms.struct, avals)).out_avals


def _batch(
    axis: MappedAxis, args: Leaves, dims: Dims, *, request: Pass, fields: Fields
) -> tuple[Leaves, Dims]:
    """A mapped x is the same problem with one more leading axis, so it stays one kernel call."""
    mapped = fields.unflatten([dim is not None for dim in dims])
    if all(dim is None for dim in dims):
        results = pass_p.bind(*args, request=request, fields=fields)
        return results, [None] * len(results)
    if not mapped.x or mapped.epsilon:
        return transforms.batch_inline(flat(request, fields), axis, args, dims)

    given = fields.unflatten(args)
    leading = [
        batching.bdim_at_front(arg, dim, axis.size, axis.explicit_mesh_axis)
        for arg, dim in zip(args, dims, strict=True)
    ]
    arrays = fields.unflatten(leading)._replace(epsilon=given.epsilon)
    for name in ("scale", "bias"):
        # A shared parameter needs one copy per example only to have one gradient per example.
        if getattr(mapped, name) is False and f"d{name}" not in request.wanted:
            arrays = arrays._replace(**{name: getattr(given, name)[None]})
    results = pass_p.bind(*jax.tree.leaves(arrays), request=request, fields=fields)
    return results, [0] * len(results)


def _is_partitioned(context: object) -> bool:
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices != 1
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return any(size > 1 and name not in context.manual_axes for name, size in sizes.items())
    return True


def _lower(
    platform: str, context: mlir.LoweringRuleContext, *args: object, request: Pass, fields: Fields
) -> Any:
    module = context.module_context
    types = cast(Sequence[ShapedArray], context.avals_in)
    avals = fields.unflatten(map(transforms.struct, types))
    mesh = types[0].sharding.mesh
    program = choice.Program(
        platform,
        partitioned=_is_partitioned(module.axis_context),
        explicit=bool(mesh.explicit_axes) and not mesh.auto_axes,
        exported=module.lowering_parameters.for_export,
    )
    compilation = xla.Compilation(
        "cpu" if platform == "cpu" else "accelerator",
        program.partitioned or bool(mesh.explicit_axes),
    )
    kernels: dict[str, shards.Runner] = {"numba": numba.run, "mosaic": mosaic.run}
    if choice.considers_kernels(request, program) and shards.needs_two_passes(request, avals):
        backend = functools.partial(shards.in_two_passes, run)
    elif kernel := kernels.get(choice.choose(request, avals, program)):
        backend = functools.partial(shards.run, kernel)
    else:
        backend = functools.partial(xla.run, compilation=compilation)
    return mlir.lower_fun(flat(request, fields, backend), multiple_results=True)(context, *args)


def register_partitioning(primitive: Primitive, expand: Callable[..., Flat]) -> None:
    """Supports the opt-in partitioner of JAX 0.12.2, which has to see the plain operations."""
    if not hasattr(mlir, "decompose_partition_rules"):
        return

    def partition(in_avals: object, out_avals: object, *args: object, **params: object) -> object:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return primitive.bind(*args, **params)
        rule = mlir.partition_fun(expand(**params), multiple_results=True)
        return rule(in_avals, out_avals, *args)

    mlir.decompose_partition_rules[primitive] = partition


pass_p.def_impl(_evaluate)
pass_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[pass_p] = _batch
mlir.register_lowering(pass_p, functools.partial(_lower, "accelerator"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(pass_p, functools.partial(_lower, _platform), platform=_platform)
register_partitioning(pass_p, flat)
