"""Both passes in plain `jax.numpy`: the reference, and what higher orders differentiate.

Nothing here reshapes x, so every sharding of it survives.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm._backends.elementwise import xp
from jaxnorm._backends.measure import add_skip, measure
from jaxnorm._backends.shaping import Frugal, Precise, Shaping
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Pass, Problem, Statistics, Sums, Value


def run(request: Pass, arrays: Arrays, shaping: Shaping = Shaping()) -> Arrays:  # noqa: B008
    """Computes what is wanted."""
    if _can_hand_on_dz(request, arrays):
        return _handing_on_dz(request, arrays, shaping)
    ready, results = settle(request, arrays, shaping)
    emit = _output if request.direction == "forward" else _gradients
    return request.select(emit(request.problem, ready, results))


def settle(request: Pass, arrays: Arrays, shaping: Shaping) -> tuple[Arrays, Arrays]:
    """Takes all the sums. Returns what y or dx is made from element by element, and the rest."""
    if request.direction == "forward":
        return _forward(request.problem, arrays, shaping)
    return _backward(request, shaping.copies(arrays, 1)[0], shaping)


reference = jax.jit(run, static_argnums=0, inline=True)
"""`run`, with a cache of its traces."""


lowered_on_cpu = functools.partial(run, shaping=Precise())
lowered_elsewhere = functools.partial(run, shaping=Frugal())


def result_types(request: Pass, arrays: Arrays) -> Arrays:
    return reference.trace(request, arrays).out_info


def sum_to(value: jax.Array, shape: Sequence[int], shaping: Shaping) -> jax.Array:
    """The transpose of broadcasting from `shape`, of the same rank."""
    axes = [axis for axis in range(-value.ndim, 0) if shape[axis] == 1 and value.shape[axis] != 1]
    return shaping.sum(value, axes)


def _widen(problem: Problem, arrays: Arrays) -> Arrays:
    wide = jax.tree.map(
        lambda array: array.astype(problem.compute_dtype), arrays._replace(mask=None)
    )
    return wide._replace(mask=arrays.mask)


def _forward(problem: Problem, arrays: Arrays, shaping: Shaping) -> tuple[Arrays, Arrays]:
    results = Arrays()
    if arrays.statistics is None:
        # Mixed real and complex arithmetic is meant here; all else has been cast.
        with jax.numpy_dtype_promotion("standard"):
            summary, statistics = measure(problem, arrays, shaping)
        results = Arrays(summary=summary, statistics=statistics)
        arrays = arrays._replace(statistics=statistics)
    if arrays.skip is not None:
        # The sum is written while it is measured, and y then reads one array in place of two.
        (total,) = shaping.copies(add_skip(arrays.x, arrays.skip, problem.compute_dtype), 1)
        arrays, results = arrays._replace(x=total, skip=None), results._replace(total=total)
    return arrays, results


def _output(problem: Problem, arrays: Arrays, results: Arrays) -> Arrays:
    if problem.output_dtype is None:
        return results
    with jax.numpy_dtype_promotion("standard"):
        y = formulas.output(xp, problem, _widen(problem, arrays))
    return results._replace(y=y.astype(problem.output_dtype))


def _backward(request: Pass, arrays: Arrays, shaping: Shaping) -> tuple[Arrays, Arrays]:
    problem, results = request.problem, Arrays()
    if not {"sums", "dscale", "dbias"}.isdisjoint(request.wanted):
        results = _reductions(problem, arrays, shaping)
    sums = Sums() if problem.fixed else arrays.sums or results.sums
    line = formulas.full_line(arrays.statistics, sums, arrays.line)
    return arrays._replace(line=line, sums=None), results


def _constant_axes(problem: Problem, arrays: Arrays) -> list[int]:
    parameters = jax.tree.leaves((arrays.scale, arrays.bias))
    return [axis for axis in problem.axes if all(p.shape[axis] == 1 for p in parameters)]


def _reductions(problem: Problem, arrays: Arrays, shaping: Shaping) -> Arrays:
    def terms(xp: Any, arrays: Arrays) -> Any:
        found = formulas.summands(problem, formulas.pull_back(xp, problem, _widen(problem, arrays)))
        # Without a mask, the terms of dbias are also those of the plain sum.
        return (found.dbias, None if arrays.mask is None else found.sums.plain), found.dscale

    def gradient_of(operand: Value, partial: jax.Array) -> Value:
        if operand is None:
            return None
        return sum_to(partial, operand.shape, shaping).astype(operand.dtype)

    # Summing first where the parameters are constant lets two sums over x serve for all four.
    constant = _constant_axes(problem, arrays)

    def partial_sums(statistics: Statistics) -> Any:
        given = arrays._replace(statistics=statistics, dtotal=None, line=None)
        return shaping.sums(terms, given, constant)

    # With no such axis, the sums across rows and those along them each start from x.
    found = [partial_sums(each) for each in shaping.copies(arrays.statistics, 1 if constant else 2)]
    (dz, live_dz), weighted = found[0]
    (bias_terms, _), scale_terms = found[-1]
    plain = (dz if live_dz is None else live_dz) if problem.centered else None
    sums = formulas.scaled(Sums(plain, weighted), _widen(problem, arrays).scale)
    return Arrays(
        sums=jax.tree.map(lambda part: shaping.sum(part, problem.axes), sums),
        dscale=gradient_of(arrays.scale, scale_terms),
        dbias=gradient_of(arrays.bias, bias_terms),
    )


def _gradients(problem: Problem, given: Arrays, results: Arrays) -> Arrays:
    arrays = _widen(problem, given)
    pulled = formulas.pull_back(xp, problem, arrays)
    dx = formulas.input_gradient(xp, arrays, pulled, arrays.line) + jnp.zeros_like(arrays.x)
    if given.residual is not None and pulled.dz is not None:
        results = results._replace(dresidual=pulled.dz.astype(given.residual.dtype))
    return results._replace(dx=dx.astype(given.x.dtype))


def _can_hand_on_dz(request: Pass, arrays: Arrays) -> bool:
    """Whether dz is stored anyway, as the residual's gradient, and with no rounding."""
    problem = request.problem
    if problem.activation is None or not {"sums", "dx", "dresidual"} <= set(request.wanted):
        return False
    gate = problem.activation.name in ("relu", "relu6")
    return arrays.residual.dtype == (arrays.dy.dtype if gate else problem.compute_dtype)


def _handing_on_dz(request: Pass, arrays: Arrays, shaping: Shaping) -> Arrays:
    """Writes dz while it is summed. The rest then reads it in place of dy and the residual."""
    later = ("dx",) if _constant_axes(request.problem, arrays) else ("dx", "dscale", "dbias")
    first = tuple(name for name in request.wanted if name not in later)
    early = run(dataclasses.replace(request, wanted=first), arrays, shaping)
    (dz,) = shaping.copies(early.dresidual, 1)
    rest = Pass(dataclasses.replace(request.problem, activation=None), "backward", later)
    late = run(rest, arrays._replace(dy=dz, residual=None, sums=early.sums), shaping)
    return request.select(
        early._replace(dresidual=dz, **{name: getattr(late, name) for name in later})
    )
