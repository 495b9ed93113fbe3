"""The forward and backward derivations, element by element.

With sums over the n elements of one statistic, and w = 1 / n:

    forward     xhat = ((x - pivot) - shift) * rstd         rstd = 1 / sqrt(var + epsilon)
                z    = xhat * scale + bias + residual
                y    = activation(z)

    backward    dz   = dy * activation'(z)                  dresidual = dz
                g    = dz * scale                           dscale = sum(dz * xhat), dbias = sum(dz)
                dx   = rstd * g + offset + slope * xhat

The first term of dx treats the statistics as constants. The other two come through them, since
d(mean)/dx = w and d(var)/dx = 2 w xhat / rstd:

    offset = w * (dmean - rstd * sum(g))
    slope  = w * (2 dvar / rstd - rstd * sum(g * xhat))

Without centring there is no offset. With fixed statistics there is neither. A masked element has
the first term only, and its xhat and its residual count as 0 where they are not finite. No power of
rstd appears, so nothing overflows that the result does not.

All of this is plain arithmetic on `xp`, a back end's namespace of element-wise functions, so that
XLA and the kernels run the same lines. A back end adds the sums and the loops.
"""

from typing import NamedTuple

from jaxnorm._maths.namespace import Namespace, Operand
from jaxnorm._maths.problem import (
    Arrays,
    DxCoefficients,
    Problem,
    SavedStatistics,
    ShiftedMoments,
    Sums,
)


def plus(left: Operand, right: Operand) -> Operand:
    """A sum in which an absent term counts as 0."""
    if left is None or right is None:
        return right if left is None else left
    return left + right


def times(value: Operand, factor: Operand) -> Operand:
    return value if factor is None else value * factor


def keep(xp: Namespace, where: Operand, value: Operand) -> Operand:
    """Zeroes what a mask leaves out. Multiplying by the mask would let NaN through."""
    return value if where is None or value is None else xp.where(where, value, 0.0)


def _standardize(xp: Namespace, arrays: Arrays) -> tuple[Operand, Operand]:
    """Returns xhat, and where it depends on x: everywhere but at non-finite masked elements."""
    assert arrays.statistics is not None
    pivot, shift, rstd, _, downscale = arrays.statistics
    centered = times(arrays.x, downscale)
    centered = centered if pivot is None else centered - pivot
    if arrays.mask is None and shift is not None:
        return xp.scaled_difference(centered, shift, rstd), None
    centered = centered if shift is None else centered - shift
    live = None if arrays.mask is None else arrays.mask | xp.isfinite(centered * rstd)
    return keep(xp, live, centered) * rstd, live


def live_residual(xp: Namespace, mask: Operand, residual: Operand) -> Operand:
    """Where the residual is added: everywhere but at non-finite masked elements."""
    return None if mask is None or residual is None else mask | xp.isfinite(residual)


def _preactivation(xp: Namespace, arrays: Arrays, xhat: Operand) -> Operand:
    residual = keep(xp, live_residual(xp, arrays.mask, arrays.residual), arrays.residual)
    return plus(plus(times(xhat, arrays.scale), arrays.bias), residual)


def output(xp: Namespace, problem: Problem, arrays: Arrays) -> Operand:
    """The forward formula, from x to y."""
    z = _preactivation(xp, arrays, _standardize(xp, arrays)[0])
    return z if problem.activation is None else problem.activation(xp, z)[0]


class Pulled(NamedTuple):
    """dy, pulled back to the standardized value. Without dy, only `xhat` is present."""

    xhat: Operand
    dz: Operand = None
    live_dz: Operand = None
    """dz where xhat depends on x, and 0 elsewhere. Times the scale, it is g."""


def pull_back(xp: Namespace, problem: Problem, arrays: Arrays) -> Pulled:
    """Recomputes xhat and z from x, which is why neither has to be saved."""
    xhat, live = _standardize(xp, arrays)
    dz = arrays.dy
    if dz is None:
        return Pulled(xhat)
    if problem.activation is not None:
        dz = problem.activation(xp, _preactivation(xp, arrays, xhat))[1](dz)
    return Pulled(xhat, dz, keep(xp, live, dz))


def summands(problem: Problem, pulled: Pulled) -> Arrays:
    """The terms of each sum in the backward pass. Those of `sums` still lack the scale."""
    xhat, dz, live_dz = pulled
    weighted = dz * xhat
    return Arrays(
        sums=Sums(live_dz if problem.centered else None, weighted), dscale=weighted, dbias=dz
    )


def scaled(sums: Sums | None, scale: Operand) -> Sums:
    """Applies the scale to terms of the sums, or to partial sums over which it is constant."""
    return Sums(*(None if part is None else times(part, scale) for part in sums or Sums()))


def coefficients_from_moments(
    xp: Namespace, statistics: SavedStatistics, prescale: Operand, cotangent: ShiftedMoments
) -> DxCoefficients:
    """The dmean and dvar terms of the offset and the slope."""
    rstd, weight = statistics.rstd, statistics.element_weight
    offset = None if cotangent.shift is None else weight * cotangent.shift
    if cotangent.scaled_var is None:
        return DxCoefficients(offset)
    scaled_std = 1 / xp.where(rstd == 0, 1.0, rstd * prescale)
    return DxCoefficients(offset, cotangent.scaled_var * scaled_std * (2 * weight / prescale))


def dx_coefficients(
    statistics: SavedStatistics, sums: Sums | None, coefficients: DxCoefficients | None
) -> DxCoefficients:
    """Adds the terms that come from y to `coefficients_from_moments`."""
    through_y = (
        None if total is None else total * -statistics.element_weight * statistics.rstd
        for total in sums or Sums()
    )
    return DxCoefficients(*map(plus, through_y, coefficients or DxCoefficients()))


def input_gradient(
    xp: Namespace, arrays: Arrays, pulled: Pulled, coefficients: DxCoefficients | None
) -> Operand:
    """dx, with the cotangent of x + pre_residual if that was returned too."""
    assert arrays.statistics is not None
    offset, slope = coefficients or DxCoefficients()
    direct = None
    if pulled.dz is not None:
        direct = times(pulled.live_dz, arrays.scale) * arrays.statistics.rstd
    sloped = None if slope is None else slope * pulled.xhat
    dx = plus(direct, keep(xp, arrays.mask, plus(sloped, offset)))
    return plus(times(dx, arrays.statistics.downscale), arrays.d_x_plus_residual)


def denominator_gradient(problem: Problem, statistics: SavedStatistics, sums: Sums) -> Operand:
    """The gradient, per statistic, of epsilon or of a given variance or std."""
    rstd, weight = statistics.rstd, statistics.element_weight
    of_divisor = times(-rstd * sums.sum_g_xhat, statistics.downscale)
    if problem.denominator == "std":
        return of_divisor
    return of_divisor * (1 - weight if problem.denominator == "norm" else 0.5 * rstd)
