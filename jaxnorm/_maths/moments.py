"""From sums over x to its moments, and from those to the statistics that standardize it.

The sums are of d = x - pivot and of (d / prescale)^2. A pivot near the mean keeps the variance from
cancelling (the "shifted data" algorithm), and the prescale keeps the squares in range.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxnorm._maths.formulas import keep, times
from jaxnorm._maths.namespace import Namespace, Operand
from jaxnorm._maths.problem import (
    Arrays,
    GivenStatistics,
    Origin,
    Problem,
    SavedStatistics,
    ShiftedMoments,
)

_ORDINARY = 2.0**16
"""Deviations between this and its inverse can be squared as they are."""
_DOWNSCALE = 2.0**-32
SMALLEST_USUAL_EPSILON = 9e-13
"""From here up, epsilon outweighs the variances under 2e-19 that `usual_prescale` flushes to 0."""


class PowerSums(NamedTuple):
    """d and (d / prescale)^2, or their sums. Without centring there is no first."""

    first: Operand
    second: Operand


def usual_prescale(problem: Problem) -> float:
    """A constant that needs no look at x: 2^32 in float32, so that 1e24 can be squared."""
    return 2.0 ** (np.finfo(problem.compute_dtype).maxexp // 4)


def choose_prescale(
    xp: Namespace, problem: Problem, magnitude: Operand, epsilon: Operand
) -> Operand:
    """A prescale that suits deviations of this magnitude, and epsilon too: usually 1."""
    floor = epsilon if problem.denominator == "norm" else xp.sqrt(epsilon)
    magnitude = xp.where(magnitude < floor, floor, magnitude)
    extreme = (magnitude > _ORDINARY) | ((magnitude < 1 / _ORDINARY) & (magnitude > 0))
    tiny = float(np.finfo(problem.compute_dtype).tiny)
    return xp.where(extreme, xp.clip(magnitude, 4 * tiny, 0.25 / tiny), 1.0)


def with_prescale(
    xp: Namespace, problem: Problem, shifted: ShiftedMoments, epsilon: Operand
) -> ShiftedMoments:
    """The same moments, with the prescale that suits their standard deviation."""
    std = times(xp.sqrt(xp.stop_gradient(shifted.scaled_var)), shifted.prescale)
    prescale = choose_prescale(xp, problem, std, epsilon)
    if shifted.prescale is None:
        var = shifted.scaled_var / prescale / prescale
    else:  # XLA would turn two divisions into one, by a square that overflows.
        ratio = shifted.prescale / prescale
        var = shifted.scaled_var * ratio * ratio
    return shifted._replace(prescale=prescale, scaled_var=var)


def finite_or_zero(xp: Namespace, value: Operand) -> Operand:
    """Makes a pivot finite even where a statistic has no member.

    The `where` also stops a compiler from merging the product before it and the subtraction after
    it into a fused multiply-add. Done in one kernel and not in another, that would give two pivots.
    """
    return xp.where(xp.isfinite(value), value, 0.0)


def mean(xp: Namespace, total: Operand, count: Operand) -> Operand:
    """total / count, with one Newton step, as division on older TPUs is good to 2e-5 only."""
    rough = total / count
    return finite_or_zero(xp, rough + (total - rough * count) / count)


def powers(xp: Namespace, arrays: Arrays) -> PowerSums:
    """The terms to sum, measured from `arrays.origin`."""
    pivot, inverse_prescale = arrays.origin or Origin()
    deviation = keep(xp, arrays.mask, arrays.x if pivot is None else arrays.x - pivot)
    square = xp.square(times(deviation, inverse_prescale))
    return PowerSums(None if pivot is None else deviation, square)


def recentre(
    xp: Namespace,
    problem: Problem,
    pivot: Operand,
    prescale: Operand,
    count: Operand,
    sums: PowerSums,
) -> tuple[Operand, PowerSums]:
    """Moves a pivot to the float nearest the mean, and adjusts the sums to match.

    A summed mean is off by a few units in the last place, which matters where the data varies no
    more than that. The deviations are then small multiples of one such unit, so this is exact.
    """
    first, second = sums
    nearest = pivot + finite_or_zero(xp, xp.stop_gradient(first) / count)
    step = nearest - pivot
    new_first = first - count * step
    new_second = second - xp.dot(step / prescale, (first + new_first) / prescale)
    # Very long sums are rounded even so. If only that error is left, the data is constant.
    ulp = float(np.finfo(problem.compute_dtype).eps)
    constant = (second > xp.square(pivot / prescale) * (ulp / 4)) & (new_second < 8 * ulp * second)

    def cleared(total: Operand) -> Operand:
        return total - xp.stop_gradient(xp.where(constant, total, 0.0))

    return nearest, PowerSums(cleared(new_first), cleared(new_second))


def from_sums(
    xp: Namespace, pivot: Operand, prescale: Operand, count: Operand, sums: PowerSums
) -> ShiftedMoments:
    first, second = sums
    _, var = central_moments(xp, count, None if first is None else first / prescale, second)
    shift = None if first is None else first / xp.where(count > 0, count, 1.0)
    return ShiftedMoments(pivot, shift, prescale, var, count)


def central_moments(
    xp: Namespace, count: Operand, first: Operand, second: Operand
) -> tuple[Operand, Operand]:
    """The mean and the variance of some values, from their sum and the sum of their squares."""
    count = xp.where(count > 0, count, 1.0)
    if first is None:
        return None, second / count
    shift = first / count
    var = second / count - xp.square(shift)
    return shift, xp.where(var < 0, 0.0, var)


def given_statistics(xp: Namespace, given: GivenStatistics, epsilon: Operand) -> SavedStatistics:
    """A given mean is exact as it stands, so it is the pivot and needs no shift."""
    rstd = xp.rsqrt(given.var + epsilon) if given.std is None else 1 / given.std
    return SavedStatistics(pivot=given.mean, rstd=rstd)


def statistics(
    xp: Namespace, problem: Problem, shifted: ShiftedMoments, epsilon: Operand
) -> SavedStatistics:
    """Where the count or the denominator is 0, rstd is 0, so that x normalizes to 0."""
    pivot, shift, prescale, var, count = shifted
    inverse_prescale = None if prescale is None else 1 / prescale
    if problem.denominator == "norm":
        floor = xp.square(times(epsilon, inverse_prescale))
        clamped = var * count < floor
        square, weight = xp.where(clamped, floor, var * count), 1 - xp.step(clamped, var)
    else:
        square = var + times(times(epsilon, inverse_prescale), inverse_prescale)
        weight = 1 / xp.where(count > 0, count, 1.0)
    empty = (square == 0) | (count == 0)
    limits = np.finfo(problem.compute_dtype)
    rstd, downscale = xp.rsqrt(xp.where(empty, 1.0, square)), None
    if problem.denominator == "norm":
        huge = times(rstd, inverse_prescale) < 1 / _DOWNSCALE / float(limits.max)
        downscale = xp.where(huge, _DOWNSCALE, 1 - xp.step(huge, rstd))
        rstd = rstd / downscale
    rstd = times(rstd, inverse_prescale)
    # A variance that overflowed would otherwise turn every output into a plausible 0.
    rstd = xp.where(rstd < float(limits.tiny), math.nan, rstd)
    if problem.centered:
        # An x - pivot that overflows would saturate an activation at a plausible, wrong value.
        largest = times(float(limits.max), inverse_prescale)
        rstd = xp.where(var * count > largest * largest, math.nan, rstd)
    return SavedStatistics(pivot, shift, xp.where(empty, 0.0, rstd), weight, downscale)
