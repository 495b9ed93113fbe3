"""The derivative and the transpose of a pass, for forward mode and for second derivatives.

Differentiating the XLA implementation would do, and does where nothing better applies. But that
leaves XLA with about ten sums over x. Here the sums go back to the kernels. A forward pass is
differentiated by the first-order rules again. A backward pass is written as element-wise steps and
two linear maps, each the transpose of the other:

    sums(g)               = sum(g), sum(g * xhat)
    affine(offset, slope) = offset + slope * xhat
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxnorm._autodiff import rules
from jaxnorm._common.dtypes import widened
from jaxnorm._common.elementwise import xp
from jaxnorm._dispatch import primitive, transforms
from jaxnorm._dispatch.primitive import Fields
from jaxnorm._dispatch.transforms import Leaves, Tangents
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.formulas import plus
from jaxnorm._maths.problem import Arrays, DxCoefficients, Pass, Problem, Sums


def _sums(problem: Problem, arrays: Arrays, g: jax.Array) -> Sums:
    plain = dataclasses.replace(problem, activation=None, fixed=False)
    operands = Arrays(x=arrays.x, statistics=arrays.statistics, dy=g)
    sums = primitive.run(Pass(plain, "backward", ("sums",), linear=True), operands).sums
    assert sums is not None
    return sums


def _affine(problem: Problem, arrays: Arrays, coefficients: DxCoefficients) -> jax.Array | None:
    offset, slope = coefficients
    if slope is None:
        return offset
    plain = dataclasses.replace(
        problem,
        activation=None,
        fixed=True,
        output_dtype=problem.compute_dtype,
    )
    operands = Arrays(x=arrays.x, statistics=arrays.statistics, scale=slope, bias=offset)
    return primitive.run(Pass(plain, "forward", ("y",), linear=True), operands).y


def _forward_by_rules(request: Pass, arrays: Arrays) -> Arrays:
    problem = dataclasses.replace(request.problem, returns_moments=True)
    results = rules.differentiable(problem, arrays, None)
    assert results.moments is not None
    shift, var = results.moments.shift, results.moments.scaled_var
    shifted = lax.stop_gradient(results.moments)._replace(shift=shift, scaled_var=var)
    statistics = moments.statistics(xp, problem, shifted, arrays.epsilon)
    return request.select(results._replace(statistics=statistics))


def _backward_in_steps(request: Pass, arrays: Arrays) -> Arrays:
    problem, wide = request.problem, widened(request.problem, arrays)
    assert wide.statistics is not None
    # Both uses share one widened dy, so that a transpose rounds their total once.
    others = tuple(name for name in request.wanted if name not in ("sums", "dx"))
    results = primitive.reference(
        dataclasses.replace(request, wanted=others), arrays._replace(dy=wide.dy)
    )
    g, scale, sums = formulas.pull_back(xp, problem, wide).dz, wide.scale, arrays.sums
    # Where the scale is constant along some summed axes, it is applied to the sums over those and
    # to rstd, and not to each element. A transpose then takes fewer sums over x.
    summed = (axis for axis in problem.axes if wide.x.shape[axis] != 1)
    constant = tuple(axis for axis in summed if scale is None or scale.shape[axis] == 1)
    if not constant:
        g, scale, constant = None if g is None else formulas.times(g, scale), None, problem.axes
    if g is not None and sums is None:
        kept = [1 if axis in constant else size for axis, size in enumerate(g.shape, -g.ndim)]
        statistics = jax.tree.map(lambda part: jnp.broadcast_to(part, kept), arrays.statistics)
        inner = dataclasses.replace(problem, axes=constant)
        parts = formulas.scaled(_sums(inner, arrays._replace(statistics=statistics), g), scale)
        sums = jax.tree.map(lambda part: part.sum(problem.axes, keepdims=True), parts)
    if "dx" in request.wanted:
        coefficients = formulas.dx_coefficients(wide.statistics, sums, wide.dx_coefficients)
        factor = formulas.times(wide.statistics.rstd, scale)
        direct = plus(_product(g, factor), wide.d_x_plus_residual)
        dx = plus(plus(direct, _affine(problem, arrays, coefficients)), jnp.zeros_like(wide.x))
        results = results._replace(dx=dx.astype(arrays.x.dtype))
    return request.select(results._replace(sums=sums))


def _equivalent(request: Pass, arrays: Arrays) -> Callable[[Pass, Arrays], Arrays]:
    """The form of a pass that is best to differentiate or transpose."""
    problem = request.problem
    if problem.denominator == "norm":  # Its statistics follow from the moments in another way.
        return primitive.reference
    if arrays.statistics is None:
        return _forward_by_rules
    plain = not problem.fixed and arrays.mask is None
    return _backward_in_steps if request.direction == "backward" and plain else primitive.reference


def _product(left: Any, right: Any) -> Any:
    """A product in which an absent factor counts as 0."""
    return None if left is None or right is None else left * right


def _linear_jvp(request: Pass, arrays: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    """The tangent of xhat is `direct + a + b * xhat`, so its last two terms need no new sum."""
    assert arrays.statistics is not None and tangents.statistics is not None
    problem, rstd = request.problem, arrays.statistics.rstd
    direct = None if tangents.x is None else rstd * tangents.x.astype(rstd.dtype)
    a = _product(-rstd, plus(tangents.statistics.pivot, tangents.statistics.shift))
    b = _product(1 / jnp.where(rstd == 0, 1, rstd), tangents.statistics.rstd)
    if results.sums is None:
        slope = arrays.scale
        coefficients = map(
            plus, (tangents.bias, tangents.scale), (_product(slope, a), _product(slope, b))
        )
        y = plus(_product(slope, direct), _affine(problem, arrays, DxCoefficients(*coefficients)))
        return Arrays(y=plus(y, jnp.zeros_like(results.y)))
    through_x = plus(*map(_product, results.sums, (a, b)))
    if direct is not None:
        through_x = plus(through_x, (arrays.dy * direct).sum(problem.axes, keepdims=True))
    first, second = Sums() if tangents.dy is None else _sums(problem, arrays, tangents.dy)
    return Arrays(sums=Sums(first, plus(second, through_x)))


def _linear_transpose(request: Pass, arrays: Arrays, cotangents: Arrays) -> Arrays:
    if cotangents.sums is None:
        first, second = _sums(request.problem, arrays, cotangents.y)
        return Arrays(bias=first, scale=second)
    dy = _affine(request.problem, arrays, DxCoefficients(*cotangents.sums))
    return Arrays(dy=plus(dy, jnp.zeros_like(arrays.x, request.problem.compute_dtype)))


def _present(fields: Fields, values: Tangents) -> Arrays:
    return fields.unflatten([None if type(v) is ad.Zero else v for v in values])


def _leaves_like(fields: Fields, arrays: Arrays) -> list[jax.Array | None]:
    """For each of the fields, its array, or `None`."""
    found = dict(jax.tree.leaves_with_path(arrays))
    return [found.get(path) for path in fields.paths()]


def _sum_to(value: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes the broadcast of a coefficient that `vmap` did not map."""
    return value.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def _jvp(
    primals: Leaves, tangents: Tangents, *, request: Pass, fields: Fields
) -> tuple[Leaves, Tangents]:
    arrays = fields.unflatten(primals)
    if not request.linear:
        function = primitive.flat(request, fields, _equivalent(request, arrays))
        return transforms.jvp(function, primals, tangents)
    results = primitive.run(request, arrays)
    leaves, out_tree = jax.tree.flatten(results)
    pushed = _leaves_like(
        Fields(out_tree), _linear_jvp(request, arrays, results, _present(fields, tangents))
    )
    return leaves, [
        ad.Zero(jax.typeof(leaf).to_tangent_aval()) if tangent is None else tangent
        for leaf, tangent in zip(leaves, pushed, strict=True)
    ]


def _transpose(
    cotangents: Tangents, *args: Any, request: Pass, fields: Fields
) -> list[jax.Array | None]:
    undefined = [ad.is_undefined_primal(arg) for arg in args]
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(args)
    known = [
        transforms.struct(a.aval) if free else a for a, free in zip(args, undefined, strict=True)
    ]
    arrays = fields.unflatten(known)
    if not request.linear:
        function = primitive.flat(request, fields, _equivalent(request, arrays))
        return transforms.transpose(function, args, cotangents)
    results = primitive.result_fields(request, arrays)
    pulled = _leaves_like(fields, _linear_transpose(request, arrays, _present(results, cotangents)))
    return [
        _sum_to(cotangent, arg.shape) if free and cotangent is not None else None
        for cotangent, arg, free in zip(pulled, known, undefined, strict=True)
    ]


ad.primitive_jvps[primitive.pass_p] = _jvp
ad.primitive_transposes[primitive.pass_p] = _transpose
