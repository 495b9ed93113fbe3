"""Element-wise functions of `IRValue`s: the kernels' counterpart of `jax.numpy`."""

import functools
import math
import types
from collections.abc import Sequence

from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from jaxnorm._backends.numba.kernels.staging import DOUBLE, INT32, INT64, IRValue, element_type


def suffix(kind: ir.Type) -> str:
    """How a type appears in the name of an LLVM intrinsic."""
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return lanes + element_type(kind).intrinsic_name


def intrinsic(name: str, value: IRValue, *others: IRValue) -> IRValue:
    """An LLVM intrinsic whose operands and result have one type."""
    return value.call(f"llvm.{name}.{suffix(value.type)}", value.type, value, *others)


def convert(value: IRValue, element: ir.Type) -> IRValue:
    """Between float32 and float64."""
    if element_type(value.type) == element:
        return value
    return value.emit("fpext" if element == DOUBLE else "fptrunc", value, value.shaped(element))


def where(condition: IRValue, chosen: IRValue | float, other: IRValue | float) -> IRValue:
    if isinstance(chosen, IRValue):
        chosen, other = chosen.match(other)
    else:
        assert isinstance(other, IRValue)
        other, chosen = other.match(chosen)
    return condition.emit("select", condition, chosen.splat(condition), other.splat(condition))


def clip(value: IRValue, low: IRValue | float, high: IRValue | float) -> IRValue:
    value = where(value < low, low, value)
    return where(value > high, high, value)


def take(value: IRValue, lanes: Sequence[int]) -> IRValue:
    return value.emit("shuffle_vector", value, value, ir.VectorType(INT32, len(lanes))(list(lanes)))


def fold(value: IRValue, lanes: int) -> IRValue:
    """Adds a vector's halves until so many lanes are left."""
    while (count := value.type.count // 2) >= lanes:
        value = take(value, range(count)) + take(value, range(count, 2 * count))
    return value


def add_lanes(value: IRValue) -> IRValue:
    """The sum of a vector's lanes, in a fixed order."""
    return value.emit("extract_element", fold(value, 1), INT32(0))


def any_lane(flags: IRValue) -> IRValue:
    if not isinstance(flags.type, ir.VectorType):
        return flags
    return flags.call(f"llvm.vector.reduce.or.{suffix(flags.type)}", flags.type.element, flags)


def _series(degree: int) -> list[float]:
    """The coefficients of a polynomial for expm1(r) / r, where |r| <= log(2) / 2.

    They are those of the Taylor series, economized through Chebyshev polynomials.
    """
    taylor = Polynomial([1 / math.factorial(power + 1) for power in range(degree + 4)])
    reach = math.log(2) / 2
    economized = taylor.convert([-reach, reach], Chebyshev).cutdeg(degree)
    return economized.convert(kind=Polynomial).coef.tolist()


def _exponential(value: IRValue, sign: int, near_zero: bool = False) -> tuple[IRValue, ...]:
    """Returns p, r and s, where exp(sign * value) = p (1 + r s) and p is a power of two.

    The value is first clipped, so that p is finite. `near_zero` makes r s accurate as it nears 0.
    """
    double = element_type(value.type) == DOUBLE
    digits, bias, integer, degree = (52, 1023, INT64, 11) if double else (23, 127, INT32, 4)
    value = clip(value, -bias * math.log(2), bias * math.log(2))
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    magic = 1.5 * 2.0**digits + bias
    rounded = value * (sign / math.log(2)) + magic
    r = (rounded - magic) * (-sign * math.log(2)) + value
    terms = [term * sign ** (power + 1) for power, term in enumerate(_series(degree + near_zero))]
    series = functools.reduce(lambda total, term: r * total + term, reversed(terms))
    bits = value.emit("bitcast", rounded, value.shaped(integer)) << digits
    return value.emit("bitcast", bits, value.type), r, series


def _exp(value: IRValue, sign: int = 1) -> IRValue:
    """exp(sign * value). It saturates where that would overflow."""
    power, r, series = _exponential(value, sign)
    return power * (r * series + 1)


def _expm1(value: IRValue) -> IRValue:
    power, r, series = _exponential(value, 1, near_zero=True)
    return power * (r * series) + (power - 1)


def _sigmoid_and_slope(value: IRValue) -> tuple[IRValue, IRValue]:
    decay = _exp(value, -1)
    sigmoid = 1 / (1 + decay)
    return sigmoid, decay * sigmoid * sigmoid


def _tanh(value: IRValue) -> IRValue:
    grown = _expm1(2 * clip(value, -20.0, 20.0))
    return grown / (grown + 2)


xp = types.SimpleNamespace(
    clip=clip,
    exp=_exp,
    expm1=_expm1,
    isfinite=lambda value: intrinsic("fabs", value) < math.inf,
    rsqrt=lambda value: 1 / intrinsic("sqrt", value),
    scaled_difference=lambda value, shift, factor: value * factor + -(shift * factor),
    sigmoid_and_slope=_sigmoid_and_slope,
    sqrt=lambda value: intrinsic("sqrt", value),
    square=lambda value: value * value,
    step=lambda condition, like: where(condition, like.constant(1), 0.0),
    stop_gradient=lambda value: value,
    tanh=_tanh,
    where=where,
)
