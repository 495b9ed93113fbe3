"""Forward mode for a `jax.custom_vjp` function, with no second derivation.

A Jacobian-vector product is the transpose of the vector-Jacobian product. So a `custom_jvp` rule
computes its tangents with one linear primitive. When reverse mode transposes that primitive, it
runs the custom backward rule. When forward mode evaluates it, it runs the transpose of that rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm._dispatch import transforms
from jaxnorm._dispatch.primitive import register_partitioning
from jaxnorm._dispatch.transforms import Dims, Flat, Leaves, MappedAxis, Tangents
from jaxnorm._maths.problem import Arrays, ShiftedMoments

type _Arguments = tuple[Arrays, ShiftedMoments | None]
type _Function = Callable[[Arrays, ShiftedMoments | None], Arrays]

tangent_p = Primitive("jaxnorm_tangent")
tangent_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _LinearMap:
    """A map from tangents to tangents. The primitive's operands are saved arrays, then tangents."""

    saved_count: int
    x_index: int | None
    """Which of the saved arrays is as large as x."""
    pull_back: Flat
    """Takes a list of the saved arrays and one of the results' cotangents, `None` where absent."""
    push_forward: Flat
    out_avals: Sequence[ShapedArray] | None = None

    def __repr__(self) -> str:
        return "pull_back"


def with_forward_mode(function: _Function) -> _Function:
    """Adds forward mode to `function(operands, pooled)`, whose reverse rule takes symbolic zeros.

    The pooled moments are a function of x, and the reverse rule already includes that path, so
    their own tangents are dropped. Higher orders still see them, as they differentiate the rule.
    """
    extended = jax.custom_jvp(lambda operands, pooled: function(operands, pooled))

    def rule(primals: _Arguments, all_tangents: _Arguments) -> tuple[Arrays, Arrays]:
        leaves, in_tree = jax.tree.flatten(primals[0])
        tangents = jax.tree.leaves(all_tangents[0])
        free = [
            index for index, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero
        ]
        varied = transforms.partial(
            lambda *values: function(jax.tree.unflatten(in_tree, values), primals[1]), leaves, free
        )
        results, backward = jax.vjp(varied, *(leaves[index] for index in free))
        saved, saved_tree = jax.tree.flatten(backward)
        flat_results, out_tree = jax.tree.flatten(results)
        out_avals = [jax.typeof(result).to_tangent_aval() for result in flat_results]
        count = len(saved)

        def pull_back(saved: Leaves, cotangents: Sequence[jax.Array | None]) -> Leaves:
            typed = [
                ad.Zero(aval.to_ct_aval()) if cotangent is None else cotangent
                for cotangent, aval in zip(cotangents, out_avals, strict=True)
            ]
            return jax.tree.unflatten(saved_tree, saved)(jax.tree.unflatten(out_tree, typed))

        def push_forward(*args: jax.Array) -> Leaves:
            linear = functools.partial(pull_back, args[:count])
            types = [transforms.struct(aval) for aval in out_avals]
            return jax.linear_transpose(linear, types)(tuple(args[count:]))[0]

        shapes = [jax.typeof(array).shape for array in saved]
        x_index = shapes.index(leaves[0].shape) if leaves[0].shape in shapes else None
        linear = _LinearMap(count, x_index, pull_back, push_forward, out_avals)
        pushed = tangent_p.bind(*saved, *(tangents[index] for index in free), linear=linear)
        return results, jax.tree.unflatten(out_tree, pushed)

    extended.defjvp(rule, symbolic_zeros=True)
    return extended


def _push_forward(*args: jax.Array, linear: _LinearMap) -> Leaves:
    return linear.push_forward(*args)


def _abstract_eval(*avals: ShapedArray, linear: _LinearMap) -> Sequence[ShapedArray]:
    if linear.out_avals is not None:
        return linear.out_avals
    return jax.make_jaxpr(linear.push_forward)(*map(transforms.struct, avals)).out_avals


def _jvp(primals: Leaves, tangents: Tangents, *, linear: _LinearMap) -> tuple[Leaves, Leaves]:
    return transforms.jvp(linear.push_forward, primals, tangents)


def _transpose(cotangents: Tangents, *args: object, linear: _LinearMap) -> list[jax.Array | None]:
    present = [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in present):
        return [None] * len(args)
    pulled = linear.pull_back(list(args[: linear.saved_count]), present)
    return [None] * linear.saved_count + [
        cotangent if ad.is_undefined_primal(arg) else None
        for arg, cotangent in zip(args[linear.saved_count :], pulled, strict=True)
    ]


def _batch(
    axis: MappedAxis, args: Leaves, dims: Dims, *, linear: _LinearMap
) -> tuple[Leaves, Dims]:
    """Where x is mapped this stays a primitive, so that a later transpose still gets the rule."""
    if linear.x_index is None or dims[linear.x_index] is None:
        return transforms.batch_inline(linear.push_forward, axis, args, dims)
    count = linear.saved_count
    leading = [
        batching.bdim_at_front(tangent, dim, axis.size, axis.explicit_mesh_axis)
        for tangent, dim in zip(args[count:], dims[count:], strict=True)
    ]
    pull_back = transforms.vmap(linear.pull_back, axis, (list(dims[:count]), 0))
    push_forward = transforms.vmap(linear.push_forward, axis, [*dims[:count], *[0] * len(leading)])
    mapped = _LinearMap(count, linear.x_index, pull_back, push_forward)
    results = tangent_p.bind(*args[:count], *leading, linear=mapped)
    return results, [0] * len(results)


tangent_p.def_impl(_push_forward)
tangent_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.fancy_primitive_batchers[tangent_p] = _batch
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward, multiple_results=True))
register_partitioning(tangent_p, lambda linear: linear.push_forward)
