"""The activations that can be fused, each with its derivative.

`xp` is a back end's namespace of element-wise functions. At a kink the derivative is the one that
`jax.nn` takes, and a NaN stays a NaN.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def _relu(xp: Any, z: Any, _: float) -> tuple[Any, Any]:
    return xp.where(z <= 0, 0.0, z), xp.step(z > 0, z)


def _relu6(xp: Any, z: Any, _: float) -> tuple[Any, Any]:
    return xp.where(z <= 0, 0.0, xp.where(z >= 6, 6.0, z)), xp.step((z > 0) & (z < 6), z)


def _leaky_relu(xp: Any, z: Any, slope: float) -> tuple[Any, Any]:
    derivative = xp.where(z < 0, slope, xp.step(z >= 0, z))
    return z * derivative, derivative


def _elu(xp: Any, z: Any, alpha: float) -> tuple[Any, Any]:
    negative = xp.where(z > 0, 0.0, z)
    value = xp.where(z > 0, z, alpha * xp.expm1(negative))
    return value, xp.where(z > 0, 1.0, alpha * xp.exp(negative))


def _sigmoid(xp: Any, z: Any, _: float) -> tuple[Any, Any]:
    return xp.sigmoid_and_slope(z)


def _tanh(xp: Any, z: Any, _: float) -> tuple[Any, Any]:
    value = xp.tanh(z)
    return value, (1 - value) * (1 + value)


def _silu(xp: Any, z: Any, _: float) -> tuple[Any, Any]:
    gate, slope = xp.sigmoid_and_slope(z)
    # A huge masked value may have made z infinite, and must not make a gradient NaN.
    return z * gate, gate + xp.clip(z, -1e3, 1e3) * slope


def _gelu(xp: Any, z: Any, _: float) -> tuple[Any, Any]:
    """The tanh form, which is the default of `jax.nn.gelu`, as z * sigmoid(a z + b z^3)."""
    # The gate is saturated long before 30; further out the cube would overflow.
    near = xp.clip(z, -30.0, 30.0)
    square = near * near
    gate, slope = xp.sigmoid_and_slope(near * (_GELU_LINEAR + _GELU_CUBIC * square))
    inner = _GELU_LINEAR + 3 * _GELU_CUBIC * square
    return z * gate, gate + near * inner * slope


FORMULAS: dict[str, Callable[[Any, Any, float], tuple[Any, Any]]] = {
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

    def __call__(self, xp: Any, z: Any) -> tuple[Any, Any]:
        """Returns the value and the derivative at z."""
        return FORMULAS[self.name](xp, z, self.parameter)
