"""The activations that can be fused, each with its derivative.

`xp` is a back end's namespace of element-wise functions. At a kink the derivative is the one that
`jax.nn` takes, and a NaN stays a NaN.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715

_PullBack: TypeAlias = Callable[[Any], Any]
"""From dy to dz."""


def _relu(xp: Any, z: Any, _: float) -> tuple[Any, _PullBack]:
    # A closed gate selects 0. A product with 0 would turn an infinite dy into NaN.
    return xp.where(z <= 0, 0.0, z), lambda dy: xp.where(z > 0, dy, 0.0)


def _relu6(xp: Any, z: Any, _: float) -> tuple[Any, _PullBack]:
    value = xp.where(z <= 0, 0.0, xp.where(z >= 6, 6.0, z))
    return value, lambda dy: xp.where((z > 0) & (z < 6), dy, 0.0)


def _leaky_relu(xp: Any, z: Any, slope: float) -> tuple[Any, _PullBack]:
    return xp.where(z >= 0, z, slope * z), lambda dy: xp.where(z >= 0, dy, slope * dy)


def _elu(xp: Any, z: Any, alpha: float) -> tuple[Any, _PullBack]:
    negative = xp.where(z > 0, 0.0, z)
    value = xp.where(z > 0, z, alpha * xp.expm1(negative))
    return value, lambda dy: dy * xp.where(z > 0, 1.0, alpha * xp.exp(negative))


def _sigmoid(xp: Any, z: Any, _: float) -> tuple[Any, _PullBack]:
    value, slope = xp.sigmoid_and_slope(z)
    return value, lambda dy: dy * slope


def _tanh(xp: Any, z: Any, _: float) -> tuple[Any, _PullBack]:
    # tanh(z) = 2 sigmoid(2 z) - 1. The usual 1 - tanh(z)^2 loses its digits as tanh nears 1.
    return xp.tanh(z), lambda dy: dy * (4 * xp.sigmoid_and_slope(2 * z)[1])


def _silu(xp: Any, z: Any, _: float) -> tuple[Any, _PullBack]:
    gate, slope = xp.sigmoid_and_slope(z)
    # Huge padding can make z infinite, which must not be multiplied by a gate or slope of 0.
    near = xp.clip(z, -1e3, 1e3)
    return xp.where(z > 1e3, z, near * gate), lambda dy: dy * (gate + near * slope)


def _gelu(xp: Any, z: Any, _: float) -> tuple[Any, _PullBack]:
    """The tanh form, which is the default of `jax.nn.gelu`, as z * sigmoid(a z + b z^3)."""
    # The gate is exactly 0 or 1 long before 30. Further out the cube would overflow, and an
    # infinite z times a gate of 0 would be NaN.
    near = xp.clip(z, -30.0, 30.0)
    square = near * near
    gate, slope = xp.sigmoid_and_slope(near * (_GELU_LINEAR + _GELU_CUBIC * square))

    def pull_back(dy: Any) -> Any:
        return dy * (gate + near * (_GELU_LINEAR + 3 * _GELU_CUBIC * square) * slope)

    return xp.where(z > 30, z, near * gate), pull_back


FORMULAS: dict[str, Callable[[Any, Any, float], tuple[Any, _PullBack]]] = {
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
    """An activation by name, with its slope or alpha if it has one."""

    name: str
    parameter: float = 0.0

    def __call__(self, xp: Any, z: Any) -> tuple[Any, _PullBack]:
        """Returns the value at z, and the function that multiplies dy by the derivative there."""
        return FORMULAS[self.name](xp, z, self.parameter)
