"""The `jax.custom_vjp`: what the forward pass saves, and which passes the backward one runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxnorm._autodiff import devices
from jaxnorm._autodiff.forward_mode import with_forward_mode
from jaxnorm._backends.elementwise import xp
from jaxnorm._dispatch import primitive
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, Pass, Problem, Summary, Value

Runner = Callable[[Pass, Arrays], Arrays]


def evaluate(run: Runner, problem: Problem, operands: Arrays, pooled: Summary | None) -> Arrays:
    """The forward pass, with the statistics that it used."""
    given = pooled or operands.summary
    statistics = given and moments.standardizer(xp, problem, given, operands.epsilon)
    wanted = {
        "y": problem.output_dtype is not None,
        "total": operands.skip is not None,
        "summary": problem.summarize,
        "statistics": given is None,
    }
    request = Pass(problem, "forward", tuple(name for name in wanted if wanted[name]))
    results = run(request, operands._replace(summary=None, statistics=statistics))
    return results._replace(statistics=statistics or results.statistics)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    """The shape and dtype of each operand whose gradient is asked for."""

    types: Arrays


class _Saved(NamedTuple):
    arrays: Arrays
    unit: Value
    perturbed: _Perturbed


def _primal(problem: Problem, operands: Arrays, pooled: Summary | None) -> Arrays:
    return evaluate(primitive.run, problem, operands, pooled)._replace(statistics=None)


def _forward(problem: Problem, marked: Arrays, marked_pool: Any) -> tuple[Arrays, _Saved]:
    operands, pooled = jax.tree.map(lambda primal: primal.value, (marked, marked_pool))
    results = evaluate(primitive.run, problem, operands, pooled)
    arrays = Arrays(
        x=operands.x if operands.skip is None else results.total,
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
    unit = results.summary and results.summary.unit
    return results._replace(statistics=None), _Saved(arrays, unit, _Perturbed(types))


def _backward(problem: Problem, saved: _Saved, cotangents: Arrays) -> tuple[Arrays, None]:
    cotangents = jax.tree.map(
        lambda value: None if isinstance(value, SymbolicZero | ad.Zero) else value, cotangents
    )
    asked, statistics = saved.perturbed.types, saved.arrays.statistics
    line = cotangents.summary and formulas.moments_line(
        xp, statistics, saved.unit, cotangents.summary
    )
    arrays = saved.arrays._replace(dy=cotangents.y, dtotal=cotangents.total, line=line)
    results = _run_backward(problem, arrays, asked)

    dspread = dshift = None
    if results.sums is not None:
        dspread = formulas.spread_gradient(problem, statistics, results.sums)
        dshift = -statistics.rstd * results.sums.plain if problem.fixed else None
    gradients = Arrays(
        x=results.dx,
        skip=results.dx,
        scale=results.dscale,
        bias=results.dbias,
        residual=results.dresidual if problem.activation else cotangents.y,
        epsilon=None if dspread is None or asked.epsilon is None else dspread.sum(),
        summary=asked.summary and Summary(shift=dshift, var=dspread),
    )

    def typed(kind: jax.ShapeDtypeStruct | None, gradient: Value) -> Value:
        return None if kind is None or gradient is None else gradient.astype(kind.dtype)

    return jax.tree.map(typed, asked, gradients, is_leaf=lambda kind: kind is None), None


def _run_backward(problem: Problem, arrays: Arrays, asked: Arrays) -> Arrays:
    """Runs no more than is asked for: one pass, or two around a sum across devices."""
    from_y = arrays.dy is not None
    dx = bool(jax.tree.leaves((asked.x, asked.skip))) and bool(
        jax.tree.leaves((arrays.dy, arrays.dtotal, arrays.line))
    )
    spread = bool(jax.tree.leaves((asked.epsilon, asked.summary)))
    reductions = {
        "sums": from_y and (spread or (dx and not problem.fixed)),
        "dscale": from_y and asked.scale is not None,
        "dbias": from_y and asked.bias is not None,
    }
    elementwise = {
        "dx": dx,
        "dresidual": from_y and asked.residual is not None and arrays.residual is not None,
    }

    def run(arrays: Arrays, wanted: dict[str, bool]) -> Arrays:
        names = tuple(name for name in wanted if wanted[name])
        return primitive.run(Pass(problem, "backward", names), arrays) if names else Arrays()

    if problem.devices is None or not dx:
        return run(arrays, reductions | elementwise)
    local = run(arrays, reductions)
    results = run(arrays._replace(sums=devices.add_up(local.sums, problem.devices)), elementwise)
    return local._replace(dx=results.dx, dresidual=results.dresidual)


_reverse = jax.custom_vjp(_primal, nondiff_argnums=(0,))
_reverse.defvjp(_forward, _backward, symbolic_zeros=True)


def differentiable(problem: Problem, operands: Arrays, pooled: Summary | None) -> Arrays:
    """The forward pass under the hand-derived rules.

    `pooled` holds the moments of x over all of `problem.devices`, if there are any.
    """
    return with_forward_mode(functools.partial(_reverse, problem))(operands, pooled)
