"""Forward mode for a `jax.custom_vjp` function, with no second derivation.

A Jacobian-vector product is the transpose of the vector-Jacobian product. So the tangent is one
linear primitive: reverse mode transposes it, and gets the custom backward rule itself; forward mode
evaluates it, by transposing that rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm._dispatch import transforms
from jaxnorm._dispatch.primitive import register_partitioning

tangent_p = Primitive("jaxnorm_tangent")
tangent_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _LinearMap:
    """A map from tangents to tangents. The primitive's operands are `saved`, then the tangents."""

    saved: int
    anchor: int | None
    """Which of the saved arrays is as large as x."""
    pull_back: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
    """From the saved arrays and the results' cotangents, `None` where absent, to the rest."""
    push_forward: transforms.Flat
    out_avals: Sequence[Any] | None = None

    def __repr__(self) -> str:
        return "pull_back"


def with_forward_mode(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Extends `function(operands, context)`, whose reverse rule takes symbolic zeros.

    The rule accounts for all that `context` owes to `operands`, so tangents of `context` are
    dropped. The next order still sees them, as it differentiates the rule's own arithmetic.
    """
    extended = jax.custom_jvp(lambda operands, context: function(operands, context))

    def rule(primals: Any, tangents: Any) -> Any:
        leaves, in_tree = jax.tree.flatten(primals[0])
        tangents = jax.tree.leaves(tangents[0])
        free = [
            index for index, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero
        ]
        varied = transforms.vary(
            lambda *values: function(jax.tree.unflatten(in_tree, values), primals[1]), leaves, free
        )
        results, backward = jax.vjp(varied, *(leaves[index] for index in free))
        saved, saved_tree = jax.tree.flatten(backward)
        flat_results, out_tree = jax.tree.flatten(results)
        out_avals = [jax.typeof(result).to_tangent_aval() for result in flat_results]
        count = len(saved)

        def pull_back(saved: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            typed = [
                ad.Zero(aval.to_ct_aval()) if cotangent is None else cotangent
                for cotangent, aval in zip(cotangents, out_avals, strict=True)
            ]
            return jax.tree.unflatten(saved_tree, saved)(jax.tree.unflatten(out_tree, typed))

        def push_forward(*args: Any) -> Any:
            linear = functools.partial(pull_back, args[:count])
            types = [transforms.struct(aval) for aval in out_avals]
            return jax.linear_transpose(linear, types)(tuple(args[count:]))[0]

        shapes = [jax.typeof(array).shape for array in saved]
        anchor = shapes.index(leaves[0].shape) if leaves[0].shape in shapes else None
        linear = _LinearMap(count, anchor, pull_back, push_forward, out_avals)
        pushed = tangent_p.bind(*saved, *(tangents[index] for index in free), linear=linear)
        return results, jax.tree.unflatten(out_tree, pushed)

    extended.defjvp(rule, symbolic_zeros=True)
    return extended


def _push_forward(*args: Any, linear: _LinearMap) -> Any:
    return linear.push_forward(*args)


def _abstract_eval(*avals: Any, linear: _LinearMap) -> Any:
    if linear.out_avals is not None:
        return linear.out_avals
    return jax.make_jaxpr(linear.push_forward)(*map(transforms.struct, avals)).out_avals


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear: _LinearMap) -> Any:
    return transforms.jvp(linear.push_forward, primals, tangents)


def _transpose(cotangents: Sequence[Any], *args: Any, linear: _LinearMap) -> Any:
    present = [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in present):
        return [None] * len(args)
    pulled = linear.pull_back(list(args[: linear.saved]), present)
    return [None] * linear.saved + [
        cotangent if ad.is_undefined_primal(arg) else None
        for arg, cotangent in zip(args[linear.saved :], pulled, strict=True)
    ]


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, linear: _LinearMap) -> Any:
    """With x mapped the result may yet be transposed, so it stays a primitive."""
    if linear.anchor is None or dims[linear.anchor] is None:
        return transforms.batch_inline(linear.push_forward, axis, args, dims)
    count = linear.saved
    leading = [
        batching.bdim_at_front(tangent, dim, axis.size, axis.explicit_mesh_axis)
        for tangent, dim in zip(args[count:], dims[count:], strict=True)
    ]
    pull_back = transforms.vmap(linear.pull_back, axis, (list(dims[:count]), 0))
    push_forward = transforms.vmap(linear.push_forward, axis, [*dims[:count], *[0] * len(leading)])
    mapped = _LinearMap(count, linear.anchor, pull_back, push_forward)
    results = tangent_p.bind(*args[:count], *leading, linear=mapped)
    return results, [0] * len(results)


tangent_p.def_impl(_push_forward)
tangent_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.fancy_primitive_batchers[tangent_p] = _batch
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward, multiple_results=True))
register_partitioning(tangent_p, lambda linear: linear.push_forward)
