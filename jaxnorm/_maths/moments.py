"""From sums over x to its moments, and from those to what standardizes it."""

import math
from typing import Any

import numpy as np

from jaxnorm._maths.formulas import keep, times
from jaxnorm._maths.problem import Arrays, Problem, Statistics, Summary, Value

_ORDINARY = 2.0**16


def choose_unit(xp: Any, problem: Problem, magnitude: Value, epsilon: Value) -> Value:
    """A unit in which deviations of this magnitude, and epsilon, can be squared: usually 1."""
    floor = epsilon if problem.spread == "norm" else xp.sqrt(epsilon)
    magnitude = xp.where(magnitude < floor, floor, magnitude)
    extreme = (magnitude > _ORDINARY) | ((magnitude < 1 / _ORDINARY) & (magnitude > 0))
    tiny = float(np.finfo(problem.compute_dtype).tiny)
    return xp.where(extreme, xp.clip(magnitude, 4 * tiny, 0.25 / tiny), 1.0)


def with_unit(xp: Any, problem: Problem, summary: Summary, epsilon: Value) -> Summary:
    """Gives a unit to a summary that was taken without one in a wider dtype, so that it fits."""
    unit = choose_unit(xp, problem, xp.sqrt(summary.var), epsilon)
    return summary._replace(unit=unit, var=summary.var / unit / unit)


def centre(xp: Any, low: Value, mean: Value, high: Value) -> tuple[Value, Value]:
    """A pivot from a rounded mean, and the range of the data: both 0 where there are none."""
    # The clip makes the pivot of constant data exact. It also keeps a compiler from folding the
    # last product into x - pivot in one fusion and not in another, which would give two pivots.
    filled = low <= high
    return xp.where(filled, xp.clip(mean, low, high), 0.0), xp.where(filled, high - low, 0.0)


def powers(xp: Any, arrays: Arrays) -> tuple[Value, Value]:
    """d and d^2, where d = (x - pivot) / unit. The statistics hold 1 / unit in place of rstd."""
    pivot, _, per_unit, _ = arrays.statistics
    deviation = keep(xp, arrays.mask, arrays.x if pivot is None else arrays.x - pivot) * per_unit
    return None if pivot is None else deviation, xp.square(deviation)


def summarize(xp: Any, pivot: Value, unit: Value, count: Value, sums: Any) -> Summary:
    """The summary, from the sums of `powers`."""
    shift, var = central_moments(xp, count, *sums)
    return Summary(pivot, None if shift is None else shift * unit, unit, var, count)


def central_moments(xp: Any, count: Value, first: Value, second: Value) -> tuple[Value, Value]:
    """The shift and the variance, from the sums of d and of d^2, where d = x - pivot."""
    count = xp.where(count > 0, count, 1.0)
    if first is None:
        return None, second / count
    shift = first / count
    var = second / count - xp.square(shift)
    return shift, xp.where(var < 0, 0.0, var)


def standardizer(xp: Any, problem: Problem, summary: Summary, epsilon: Value) -> Statistics:
    """What the moments imply. An rstd of 0 normalizes an empty or all-zero statistic to 0."""
    pivot, shift, unit, var, count = summary
    if problem.fixed:
        rstd = 1 / var if problem.spread == "std" else xp.rsqrt(var + epsilon)
        return Statistics(shift=shift, rstd=rstd)

    per_unit = None if unit is None else 1 / unit
    if problem.spread == "norm":
        floor = xp.square(times(epsilon, per_unit))
        clamped = var * count < floor
        square, weight = xp.where(clamped, floor, var * count), 1 - xp.step(clamped, var)
    else:
        square = var + times(times(epsilon, per_unit), per_unit)
        weight = 1 / xp.where(count > 0, count, 1.0)
    void = (square == 0) | (count == 0)
    rstd = times(xp.rsqrt(xp.where(void, 1.0, square)), per_unit)
    # A variance that overflowed would otherwise turn every output into a plausible 0.
    rstd = xp.where(rstd < float(np.finfo(problem.compute_dtype).tiny), math.nan, rstd)
    return Statistics(pivot, shift, xp.where(void, 0.0, rstd), weight)
