"""Element-wise functions of `IRValue`s: the kernels' counterpart of `jax.numpy`."""

import math
import types

from llvmlite import ir

from jaxnorm._backends.numba.kernels.staging import DOUBLE, INT32, INT64, IRValue, element_type


def suffix(kind: ir.Type) -> str:
    """How a type appears in the name of an LLVM intrinsic."""
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return lanes + element_type(kind).intrinsic_name


def _unary(name: str, value: IRValue) -> IRValue:
    return value.call(f"llvm.{name}.{suffix(value.type)}", value.type, value)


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


def add_lanes(value: IRValue) -> IRValue:
    """The sum of a vector's lanes, in a fixed order."""
    while (count := value.type.count // 2) > 0:
        low, high = (
            value.emit("shuffle_vector", value, value, ir.VectorType(INT32, count)(list(half)))
            for half in (range(count), range(count, 2 * count))
        )
        value = low + high
    return value.emit("extract_element", value, INT32(0))


def any_lane(flags: IRValue) -> IRValue:
    if not isinstance(flags.type, ir.VectorType):
        return flags
    return flags.call(f"llvm.vector.reduce.or.{suffix(flags.type)}", flags.type.element, flags)


def _exponential(value: IRValue) -> tuple[IRValue, IRValue]:
    """Returns 2^k and exp(r) - 1, where value = k log(2) + r. The value must not overflow.

    This is Cody and Waite's range reduction, then a Taylor series.
    """
    double = element_type(value.type) == DOUBLE
    digits, bias, integer, degree = (52, 1023, INT64, 13) if double else (23, 127, INT32, 7)
    value = where(value < -bias * math.log(2), -bias * math.log(2), value)
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    magic = 1.5 * 2.0**digits + bias
    rounded = value * (1 / math.log(2)) + magic
    k = rounded - magic
    # log(2) in two parts, the first so short that its product with k is exact.
    r = (value - k * 0.693359375) + k * 2.1219444005469058e-4
    # Second-order Horner: the even and the odd powers make two chains that can run in parallel.
    square, halves = r * r, []
    for last in (degree - 1, degree):
        series: IRValue | float = 1 / math.factorial(last)
        for power in range(last - 2, 1, -2):
            series = series * square + 1 / math.factorial(power)
        halves.append(series)
    bits = value.emit("bitcast", rounded, value.shaped(integer)) << digits
    return value.emit("bitcast", bits, value.type), (halves[1] * r + halves[0]) * square + r


def _exp(value: IRValue) -> IRValue:
    power, rest = _exponential(value)
    return power * rest + power


def _expm1(value: IRValue) -> IRValue:
    power, rest = _exponential(value)
    return power * rest + (power - 1)


def _sigmoid_and_slope(value: IRValue) -> tuple[IRValue, IRValue]:
    decay = _exp(-_unary("fabs", value))
    upper = 1 / (1 + decay)
    lower = decay * upper
    return where(value < 0, lower, upper), lower * upper


def _tanh(value: IRValue) -> IRValue:
    grown = _expm1(2 * clip(value, -20.0, 20.0))
    return grown / (grown + 2)


xp = types.SimpleNamespace(
    clip=clip,
    exp=_exp,
    expm1=_expm1,
    isfinite=lambda value: _unary("fabs", value) < math.inf,
    rsqrt=lambda value: 1 / _unary("sqrt", value),
    sigmoid_and_slope=_sigmoid_and_slope,
    sqrt=lambda value: _unary("sqrt", value),
    square=lambda value: value * value,
    step=lambda condition, like: where(condition, like.constant(1), 0.0),
    stop_gradient=lambda value: value,
    tanh=_tanh,
    where=where,
)
