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
the first term only, and its xhat and its residual count as 0 where they are not finite. No power of
rstd appears, so nothing overflows that the result does not.

All of this is plain arithmetic on `xp`, a back end's namespace of element-wise functions, so that
XLA and the kernels run the same lines. A back end adds the sums and the loops.
"""

from typing import Any, NamedTuple

from jaxnorm._maths.problem import Arrays, Line, Problem, Statistics, Summary, Sums, Value


def plus(left: Value, right: Value) -> Value:
    """A sum in which an absent term counts as 0."""
    if left is None or right is None:
        return right if left is None else left
    return left + right


def times(value: Value, factor: Value) -> Value:
    return value if factor is None else value * factor


def keep(xp: Any, where: Value, value: Value) -> Value:
    """Zeroes what a mask leaves out. A product would let NaN through."""
    return value if where is None or value is None else xp.where(where, value, 0.0)


def _standardize(xp: Any, arrays: Arrays) -> tuple[Value, Value]:
    """Returns xhat, and where it depends on x: everywhere but at non-finite masked elements."""
    pivot, shift, rstd, _, prescale = arrays.statistics
    centered = times(arrays.x, prescale)
    for part in (pivot, shift):
        centered = centered if part is None else centered - part
    live = None if arrays.mask is None else arrays.mask | xp.isfinite(centered * rstd)
    return keep(xp, live, centered) * rstd, live


def live_residual(xp: Any, mask: Value, residual: Value) -> Value:
    """Where the residual is added: everywhere but at non-finite masked elements."""
    return None if mask is None or residual is None else mask | xp.isfinite(residual)


def _preactivation(xp: Any, arrays: Arrays, xhat: Value) -> Value:
    residual = keep(xp, live_residual(xp, arrays.mask, arrays.residual), arrays.residual)
    return plus(plus(times(xhat, arrays.scale), arrays.bias), residual)


def output(xp: Any, problem: Problem, arrays: Arrays) -> Value:
    """y."""
    z = _preactivation(xp, arrays, _standardize(xp, arrays)[0])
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
        dz = problem.activation(xp, _preactivation(xp, arrays, xhat))[1](dz)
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
    return Sums(*(None if part is None else times(part, scale) for part in sums))


def moments_line(xp: Any, statistics: Statistics, unit: Value, cotangent: Summary) -> Line:
    """The dmean and dvar terms of the offset and the slope."""
    rstd, weight = statistics.rstd, statistics.weight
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
        direct = times(pulled.live_dz, arrays.scale) * arrays.statistics.rstd
    sloped = None if line.slope is None else line.slope * pulled.xhat
    dx = plus(direct, keep(xp, arrays.mask, plus(sloped, line.offset)))
    return plus(times(dx, arrays.statistics.prescale), arrays.dtotal)


def spread_gradient(problem: Problem, statistics: Statistics, sums: Sums) -> Value:
    """The gradient, per statistic, of epsilon or of a given variance or std."""
    rstd, weight = statistics.rstd, statistics.weight
    of_divisor = times(-rstd * sums.weighted, statistics.prescale)
    if problem.spread == "std":
        return of_divisor
    return of_divisor * (1 - weight if problem.spread == "norm" else 0.5 * rstd)
