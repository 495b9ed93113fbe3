"""The forward and backward derivations, element by element.

With sums over the n elements of one statistic, and w = 1 / n:

    forward     xhat = ((x - pivot) - shift) * rstd         rstd = 1 / sqrt(var + epsilon)
                z    = xhat * scale + bias + residual
                y    = activation(z)

    backward    dz   = dy * activation'(z)                  dresidual = dz
                g    = dz * scale                           dscale = sum(dz * xhat), dbias = sum(dz)
                dx   = rstd * g + offset + slope * xhat

The first term of dx holds the statistics still. The other two come through them, since
d(mean)/dx = w and d(var)/dx = 2 w xhat / rstd:

    offset = w * (dmean - rstd * sum(g))
    slope  = w * (2 dvar / rstd - rstd * sum(g * xhat))

Without centring there is no offset. With fixed statistics there is neither. A masked element has
the first term only. No power of rstd appears, so nothing overflows that the result does not.

All of this is plain arithmetic on `xp`, a back end's namespace of element-wise functions, so that
XLA and the kernels run the same lines. A back end adds the sums and the loops.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxnorm._maths.problem import Arrays, Line, Problem, Statistics, Summary, Sums, Value

_ORDINARY = 2.0**16


def plus(left: Value, right: Value) -> Value:
    """A sum in which an absent term counts as 0."""
    if left is None or right is None:
        return right if left is None else left
    return left + right


def _times(value: Value, factor: Value) -> Value:
    return value if factor is None else value * factor


def keep(xp: Any, where: Value, value: Value) -> Value:
    """Zeroes what a mask leaves out. A product would let NaN through."""
    return value if where is None or value is None else xp.where(where, value, 0.0)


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
        floor = xp.square(_times(epsilon, per_unit))
        clamped = var * count < floor
        square, weight = xp.where(clamped, floor, var * count), 1 - xp.step(clamped, var)
    else:
        square = var + _times(_times(epsilon, per_unit), per_unit)
        weight = 1 / xp.where(count > 0, count, 1.0)
    void = (square == 0) | (count == 0)
    rstd = _times(xp.rsqrt(xp.where(void, 1.0, square)), per_unit)
    # A variance that overflowed would otherwise turn every output into a plausible 0.
    rstd = xp.where(rstd < float(np.finfo(problem.compute_dtype).tiny), math.nan, rstd)
    return Statistics(pivot, shift, xp.where(void, 0.0, rstd), weight)


def _standardize(xp: Any, arrays: Arrays) -> tuple[Value, Value]:
    """Returns xhat, and where it depends on x: everywhere but at non-finite masked elements."""
    pivot, shift, rstd, _ = arrays.statistics
    centered = arrays.x
    for part in (pivot, shift):
        centered = centered if part is None else centered - part
    live = None if arrays.mask is None else arrays.mask | xp.isfinite(centered * rstd)
    return keep(xp, live, centered) * rstd, live


def _preactivation(arrays: Arrays, xhat: Value) -> Value:
    return plus(plus(_times(xhat, arrays.scale), arrays.bias), arrays.residual)


def output(xp: Any, problem: Problem, arrays: Arrays) -> Value:
    """y."""
    z = _preactivation(arrays, _standardize(xp, arrays)[0])
    return z if problem.activation is None else problem.activation(xp, z)[0]


class Pulled(NamedTuple):
    """dy, pulled back to the standardized value. Without dy, only `xhat` is present."""

    xhat: Value
    dz: Value = None
    live_dz: Value = None
    """dz where xhat depends on x, and 0 elsewhere. Times the scale, it is g."""


def pull_back(xp: Any, problem: Problem, arrays: Arrays) -> Pulled:
    """Recomputes xhat and z from x, which is why neither has to be saved."""
    xhat, live = _standardize(xp, arrays)
    dz = arrays.dy
    if dz is None:
        return Pulled(xhat)
    if problem.activation is not None:
        dz = dz * problem.activation(xp, _preactivation(arrays, xhat))[1]
    return Pulled(xhat, dz, keep(xp, live, dz))


def summands(problem: Problem, pulled: Pulled) -> Arrays:
    """The terms of every reduction in the backward pass, but for the scale: see `scaled`."""
    xhat, dz, live_dz = pulled
    weighted = dz * xhat
    return Arrays(
        sums=Sums(live_dz if problem.centered else None, weighted), dscale=weighted, dbias=dz
    )


def scaled(sums: Sums, scale: Value) -> Sums:
    """Applies the scale to terms of the sums, or to partial sums over which it is constant."""
    return Sums(*(None if part is None else _times(part, scale) for part in sums))


def moments_line(xp: Any, statistics: Statistics, unit: Value, cotangent: Summary) -> Line:
    """The dmean and dvar terms of the offset and the slope."""
    _, _, rstd, weight = statistics
    offset = None if cotangent.shift is None else weight * cotangent.shift
    if cotangent.var is None:
        return Line(offset)
    std_in_units = 1 / xp.where(rstd == 0, 1.0, rstd * unit)
    return Line(offset, cotangent.var * std_in_units * (2 * weight / unit))


def full_line(statistics: Statistics, sums: Sums | None, line: Line | None) -> Line:
    """Adds the terms that come from y to `moments_line`."""
    through_y = (
        None if total is None else total * -statistics.weight * statistics.rstd
        for total in sums or Sums()
    )
    return Line(*map(plus, through_y, line or Line()))


def input_gradient(xp: Any, arrays: Arrays, pulled: Pulled, line: Line) -> Value:
    """dx, with the cotangent of x + skip if that was returned too."""
    direct = None
    if pulled.dz is not None:
        direct = _times(pulled.live_dz, arrays.scale) * arrays.statistics.rstd
    sloped = None if line.slope is None else line.slope * pulled.xhat
    return plus(plus(direct, keep(xp, arrays.mask, plus(sloped, line.offset))), arrays.dtotal)


def spread_gradient(problem: Problem, statistics: Statistics, sums: Sums) -> Value:
    """The gradient, per statistic, of epsilon or of a given variance or std."""
    _, _, rstd, weight = statistics
    of_divisor = -rstd * sums.weighted
    if problem.spread == "std":
        return of_divisor
    return of_divisor * (1 - weight if problem.spread == "norm" else 0.5 * rstd)
