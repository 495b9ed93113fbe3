"""Special functions from arithmetic and `exp`, for the back ends that have none of their own."""

import functools
import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from jaxnorm._maths.namespace import Namespace, Operand

ERF_SLOPE = 2 / math.sqrt(math.pi)
"""The derivative of erf at 0."""

_ERFC_REACH = 26.0
"""Where erfc nears the smallest float64."""


def polynomial(value: Operand, coefficients: Sequence[float]) -> Operand:
    """By Horner's rule. The constant term comes first."""
    return functools.reduce(lambda total, term: value * total + term, reversed(coefficients))


@functools.cache
def _erfc_series(degree: int) -> list[float]:
    """A polynomial in 2 t - 1 for erfc(a) exp(a^2) / t, where t = 1 / (1 + a / 2)."""
    from numpy.polynomial import Chebyshev, Polynomial  # Not needed to import the package.

    def target(u: float) -> float:
        t = (u + 1) / 2
        a = 2 / t - 2
        return float(Decimal(math.erfc(a)) * (Decimal(a) ** 2).exp()) / t

    def fit(known: Polynomial) -> Polynomial:
        rest = np.vectorize(lambda u: target(u) - known(u))
        domain = 2 / (1 + _ERFC_REACH / 2) - 1, 1
        return known + Chebyshev.interpolate(rest, degree, domain).convert(kind=Polynomial)

    # The second fit takes up the rounding errors of the first.
    return [*map(float, fit(fit(Polynomial(0))).coef)]


def _tail(xp: Namespace, value: Operand, double: bool) -> Operand:
    """erfc(|value|)."""
    t = 1 / (1 + 0.5 * xp.where(value < 0, -value, value))
    return xp.exp(-(value * value)) * (
        t * polynomial(2 * t - 1, _erfc_series(22 if double else 10))
    )


def erfc(xp: Namespace, value: Operand, double: bool = False) -> Operand:
    tail = _tail(xp, value, double)
    return xp.where(value < 0, 2 - tail, tail)


def erf(xp: Namespace, value: Operand, double: bool = False) -> Operand:
    """Near 0, where 1 - erfc would lose its digits, this is the Taylor series."""
    taylor = [
        ERF_SLOPE * (-1) ** k / (math.factorial(k) * (2 * k + 1))
        for k in range(13 if double else 6)
    ]
    square, far = value * value, 1 - _tail(xp, value, double)
    near = value * polynomial(square, taylor)
    return xp.where(square < 0.25, near, xp.where(value < 0, -far, far))


def log1p(xp: Namespace, value: Operand) -> Operand:
    """log(1 + value), corrected to first order for the rounding of that sum."""
    rounded = 1 + value
    near = (value > -0.5) & (value < 1)
    # The selection also keeps a compiler from simplifying (1 + value) - 1.
    lost = xp.where(near, value, 0.0) - (xp.where(near, rounded, 1.0) - 1)
    return xp.log(rounded) + lost / xp.where(near, rounded, 1.0)
