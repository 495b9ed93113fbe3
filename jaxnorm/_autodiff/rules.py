"""The `jax.custom_vjp`: what the forward pass saves, and which passes the backward one runs."""

import dataclasses
import functools
from typing import NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxnorm._autodiff.forward_mode import with_forward_mode
from jaxnorm._common import pooling
from jaxnorm._common.elementwise import xp
from jaxnorm._dispatch import primitive
from jaxnorm._dispatch.shards import Runner
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, GivenStatistics, Pass, Problem, Result, ShiftedMoments


def evaluate(
    run: Runner, problem: Problem, operands: Arrays, pooled: ShiftedMoments | None
) -> Arrays:
    """The forward pass, with the statistics that it used."""
    statistics = None
    if pooled is not None:
        statistics = moments.statistics(xp, problem, pooled, operands.epsilon)
    elif operands.given is not None:
        statistics = moments.given_statistics(xp, operands.given, operands.epsilon)
    wanted: dict[Result, bool] = {
        "y": problem.output_dtype is not None,
        "x_plus_residual": operands.pre_residual is not None,
        "moments": problem.returns_moments,
        "statistics": statistics is None,
    }
    request = Pass(problem, "forward", tuple(name for name in wanted if wanted[name]))
    results = run(request, operands._replace(given=None, statistics=statistics))
    return results._replace(statistics=statistics or results.statistics)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    """The shape and dtype of each operand whose gradient is asked for."""

    types: Arrays


class _Saved(NamedTuple):
    """The `custom_vjp`'s residuals."""

    arrays: Arrays
    prescale: jax.Array | None
    perturbed: _Perturbed


def _primal(problem: Problem, operands: Arrays, pooled: ShiftedMoments | None) -> Arrays:
    return evaluate(primitive.run, problem, operands, pooled)._replace(statistics=None)


def _forward(
    problem: Problem, marked: Arrays, marked_pool: ShiftedMoments | None
) -> tuple[Arrays, _Saved]:
    # With symbolic zeros, each leaf comes as a `CustomVJPPrimal`: a value, and `perturbed`.
    operands, pooled = jax.tree.map(lambda primal: primal.value, (marked, marked_pool))
    results = evaluate(primitive.run, problem, operands, pooled)
    arrays = Arrays(
        x=operands.x if operands.pre_residual is None else results.x_plus_residual,
        scale=operands.scale,
        bias=operands.bias,
        residual=operands.residual if problem.activation else None,
        mask=operands.mask,
        statistics=results.statistics,
    )
    types = jax.tree.map(
        lambda p: jax.ShapeDtypeStruct(p.value.shape, p.value.dtype) if p.perturbed else None,
        marked,
    )
    prescale = results.moments and results.moments.prescale
    return results._replace(statistics=None), _Saved(arrays, prescale, _Perturbed(types))


def _backward(problem: Problem, saved: _Saved, cotangents: Arrays) -> tuple[Arrays, None]:
    cotangents = jax.tree.map(
        lambda value: None if isinstance(value, SymbolicZero | ad.Zero) else value, cotangents
    )
    asked, statistics = saved.perturbed.types, saved.arrays.statistics
    assert statistics is not None
    coefficients = cotangents.moments and formulas.coefficients_from_moments(
        xp, statistics, saved.prescale, cotangents.moments
    )
    arrays = saved.arrays._replace(
        dy=cotangents.y, d_x_plus_residual=cotangents.x_plus_residual, dx_coefficients=coefficients
    )
    results = _run_backward(problem, arrays, asked)

    ddenominator = dgiven = None
    if results.sums is not None:
        ddenominator = formulas.denominator_gradient(problem, statistics, results.sums)
    if asked.given is not None:
        dmean = None if results.sums is None else -statistics.rstd * results.sums.sum_g
        # `typed` drops whichever of the two was not given.
        dgiven = GivenStatistics(dmean, var=ddenominator, std=ddenominator)
    gradients = Arrays(
        x=results.dx,
        pre_residual=results.dx,
        scale=results.dscale,
        bias=results.dbias,
        residual=results.dresidual if problem.activation else cotangents.y,
        epsilon=None if ddenominator is None or asked.epsilon is None else ddenominator.sum(),
        given=dgiven,
    )

    def typed(kind: jax.ShapeDtypeStruct | None, gradient: jax.Array | None) -> jax.Array | None:
        return None if kind is None or gradient is None else gradient.astype(kind.dtype)

    return jax.tree.map(typed, asked, gradients, is_leaf=lambda kind: kind is None), None


def _run_backward(problem: Problem, arrays: Arrays, asked: Arrays) -> Arrays:
    """Runs no more than is asked for: one pass, or two around a sum across devices."""
    from_y = arrays.dy is not None
    dx = bool(jax.tree.leaves((asked.x, asked.pre_residual))) and bool(
        jax.tree.leaves((arrays.dy, arrays.d_x_plus_residual, arrays.dx_coefficients))
    )
    denominator = bool(jax.tree.leaves((asked.epsilon, asked.given)))
    reductions: dict[Result, bool] = {
        "sums": from_y and (denominator or (dx and not problem.fixed)),
        "dscale": from_y and asked.scale is not None,
        "dbias": from_y and asked.bias is not None,
    }
    elementwise: dict[Result, bool] = {
        "dx": dx,
        "dresidual": from_y and asked.residual is not None and arrays.residual is not None,
    }

    def run(arrays: Arrays, wanted: dict[Result, bool]) -> Arrays:
        names = tuple(name for name in wanted if wanted[name])
        return primitive.run(Pass(problem, "backward", names), arrays) if names else Arrays()

    if problem.devices is None or not dx:
        return run(arrays, reductions | elementwise)
    local = run(arrays, reductions)
    assert local.sums is not None
    results = run(
        arrays._replace(sums=pooling.sum_across(local.sums, problem.devices)), elementwise
    )
    return local._replace(dx=results.dx, dresidual=results.dresidual)


_reverse = jax.custom_vjp(_primal, nondiff_argnums=(0,))
_reverse.defvjp(_forward, _backward, symbolic_zeros=True)


def differentiable(problem: Problem, operands: Arrays, pooled: ShiftedMoments | None) -> Arrays:
    """The forward pass under the hand-derived rules.

    `pooled` holds the moments of x over all of `problem.devices`, if there are any.
    """
    return with_forward_mode(functools.partial(_reverse, problem))(operands, pooled)
