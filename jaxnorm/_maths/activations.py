"""The activations that can be fused, each with its derivative.

At a kink the derivative is the one that `jax.nn` takes, and a NaN stays a NaN.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxnorm._maths import programs
from jaxnorm._maths.namespace import Namespace, Operand

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715

type _ValueAndPullBack = tuple[Operand, Callable[[Operand], Operand]]
"""The value at z, and the function from dy to dz, as `jax.vjp` returns them."""


def _relu(xp: Namespace, z: Operand, _: float) -> _ValueAndPullBack:
    # Select 0 where z is negative: multiplying by 0 would turn an infinite dy into NaN.
    return xp.where(z <= 0, 0.0, z), lambda dy: xp.where(z > 0, dy, 0.0)


def _relu6(xp: Namespace, z: Operand, _: float) -> _ValueAndPullBack:
    value = xp.where(z <= 0, 0.0, xp.where(z >= 6, 6.0, z))
    return value, lambda dy: xp.where((z > 0) & (z < 6), dy, 0.0)


def _leaky_relu(xp: Namespace, z: Operand, slope: float) -> _ValueAndPullBack:
    return xp.where(z >= 0, z, slope * z), lambda dy: xp.where(z >= 0, dy, slope * dy)


def _elu(xp: Namespace, z: Operand, alpha: float) -> _ValueAndPullBack:
    negative = xp.where(z > 0, 0.0, z)
    value = xp.where(z > 0, z, alpha * xp.expm1(negative))
    return value, lambda dy: dy * xp.where(z > 0, 1.0, alpha * xp.exp(negative))


def _sigmoid(xp: Namespace, z: Operand, _: float) -> _ValueAndPullBack:
    value, slope = xp.sigmoid_and_slope(z)
    return value, lambda dy: dy * slope


def _tanh(xp: Namespace, z: Operand, _: float) -> _ValueAndPullBack:
    # tanh(z) = 2 sigmoid(2 z) - 1. The usual 1 - tanh(z)^2 loses its digits as tanh nears 1.
    return xp.tanh(z), lambda dy: dy * (4 * xp.sigmoid_and_slope(2 * z)[1])


def _silu(xp: Namespace, z: Operand, _: float) -> _ValueAndPullBack:
    gate, slope = xp.sigmoid_and_slope(z)
    # Huge padding can make z infinite, which must not be multiplied by a gate or slope of 0.
    near = xp.clip(z, -1e3, 1e3)
    return xp.where(z > 1e3, z, near * gate), lambda dy: dy * (gate + near * slope)


def _gelu(xp: Namespace, z: Operand, _: float) -> _ValueAndPullBack:
    """The tanh form, which is the default of `jax.nn.gelu`, as z * sigmoid(a z + b z^3)."""
    # The gate is exactly 0 or 1 long before 30. Further out the cube would overflow, and an
    # infinite z times a gate of 0 would be NaN.
    near = xp.clip(z, -30.0, 30.0)
    square = near * near
    gate, slope = xp.sigmoid_and_slope(near * (_GELU_LINEAR + _GELU_CUBIC * square))

    def pull_back(dy: Operand) -> Operand:
        return dy * (gate + near * (_GELU_LINEAR + 3 * _GELU_CUBIC * square) * slope)

    return xp.where(z > 30, z, near * gate), pull_back


FORMULAS: dict[str, Callable[[Namespace, Operand, float], _ValueAndPullBack]] = {
    "relu": _relu,
    "relu6": _relu6,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": _silu,
    "gelu": _gelu,
}
DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "elu": 1.0}


class Activation(NamedTuple):
    """An activation by name, with its slope or alpha if it has one, or else as a program."""

    name: str
    parameter: float = 0.0
    program: programs.Program = ()

    def __call__(self, xp: Namespace, z: Operand) -> _ValueAndPullBack:
        if self.program:
            return programs.run(xp, self.program, z, FORMULAS)
        return FORMULAS[self.name](xp, z, self.parameter)
