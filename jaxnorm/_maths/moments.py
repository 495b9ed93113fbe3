"""From sums over x to its moments, and from those to what standardizes it."""

import math
from typing import Any

import numpy as np

from jaxnorm._maths.formulas import keep, times
from jaxnorm._maths.problem import Arrays, Problem, Statistics, Summary, Value

_ORDINARY = 2.0**16
_PRESCALE = 2.0**-32
SMALLEST_USUAL_EPSILON = 9e-13
"""From here up, epsilon hides the variances under 2e-19 that `usual_unit` flushes to 0."""


def usual_unit(problem: Problem) -> float:
    """One unit for all data: 2^32 in float32, so that deviations of 1e24 can be squared."""
    return 2.0 ** (np.finfo(problem.compute_dtype).maxexp // 4)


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


def finite_or_zero(xp: Any, value: Value) -> Value:
    """For a pivot, which must be finite even where a statistic has no member.

    The choice also keeps a compiler from merging a product before it into a later sum. Done in one
    fusion and not in another, that would give two different pivots.
    """
    return xp.where(xp.isfinite(value), value, 0.0)


def mean(xp: Any, total: Value, count: Value) -> Value:
    """total / count, with one Newton step, as division on older TPUs is good to 2e-5 only."""
    rough = total / count
    return finite_or_zero(xp, rough + (total - rough * count) / count)


def recentre(
    xp: Any, problem: Problem, pivot: Value, unit: Value, count: Value, sums: tuple[Value, Value]
) -> tuple[Value, tuple[Value, Value]]:
    """Moves a pivot to the float nearest the mean, and the sums of `powers` with it.

    A summed mean is off by a few units in the last place, which matters where the data varies no
    more than that. The deviations are then small multiples of that unit, and this is exact.
    """
    first, second = sums
    nearest = pivot + finite_or_zero(xp, xp.stop_gradient(first) / count)
    step = nearest - pivot
    new_first = first - count * step
    new_second = second - xp.dot(step / unit, (first + new_first) / unit)
    # Very long sums of them are rounded. If that is all that is left, the data is constant.
    ulp = float(np.finfo(problem.compute_dtype).eps)
    constant = (second > xp.square(pivot / unit) * (ulp / 4)) & (new_second < 8 * ulp * second)

    def cleared(total: Value) -> Value:
        return total - xp.stop_gradient(xp.where(constant, total, 0.0))

    return nearest, (cleared(new_first), cleared(new_second))


def powers(xp: Any, arrays: Arrays) -> tuple[Value, Value]:
    """d and (d / unit)^2, where d = x - pivot. The statistics hold 1 / unit in place of rstd."""
    pivot, per_unit = arrays.statistics.pivot, arrays.statistics.rstd
    deviation = keep(xp, arrays.mask, arrays.x if pivot is None else arrays.x - pivot)
    return None if pivot is None else deviation, xp.square(deviation * per_unit)


def summarize(xp: Any, pivot: Value, unit: Value, count: Value, sums: Any) -> Summary:
    """The summary, from the sums of `powers`."""
    first, second = sums
    _, var = central_moments(xp, count, None if first is None else first / unit, second)
    shift = None if first is None else first / xp.where(count > 0, count, 1.0)
    return Summary(pivot, shift, unit, var, count)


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
    kind = np.finfo(problem.compute_dtype)
    rstd, prescale = xp.rsqrt(xp.where(void, 1.0, square)), None
    if problem.spread == "norm":
        huge = times(rstd, per_unit) < 1 / _PRESCALE / float(kind.max)
        prescale = xp.where(huge, _PRESCALE, 1 - xp.step(huge, rstd))
        rstd = rstd / prescale
    rstd = times(rstd, per_unit)
    # A variance that overflowed would otherwise turn every output into a plausible 0.
    rstd = xp.where(rstd < float(kind.tiny), math.nan, rstd)
    if problem.centered:
        # An x - pivot that overflows would saturate an activation at a plausible, wrong value.
        largest = times(float(kind.max), per_unit)
        rstd = xp.where(var * count > largest * largest, math.nan, rstd)
    return Statistics(pivot, shift, xp.where(void, 0.0, rstd), weight, prescale)
