"""The namespace that the shared formulas use on JAX arrays."""

import copy
import functools
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """The product of real numbers, or the inner product of complex ones."""
    if jnp.iscomplexobj(left):
        return left.real * right.real + left.imag * right.imag
    return left * right


def sigmoid_and_slope(
    exp: Callable[[jax.Array], jax.Array], value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One exponential and one division, and no `1 - sigmoid`, which would lose its digits."""
    negative = value < 0
    decay = exp(jnp.where(negative, value, -value))
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return jnp.where(negative, smaller, larger), smaller * larger


default_xp = types.SimpleNamespace(
    clip=lambda value, low, high: jnp.where(value < low, low, jnp.where(value > high, high, value)),
    dot=_dot,
    exp=lax.exp,
    expm1=lax.expm1,
    isfinite=jnp.isfinite,
    rsqrt=lax.rsqrt,
    scaled_difference=lambda value, shift, factor: (value - shift) * factor,
    sigmoid_and_slope=functools.partial(sigmoid_and_slope, lax.exp),
    sqrt=jnp.sqrt,
    square=lambda value: _dot(value, value),
    step=lambda condition, like: condition.astype(like.dtype),
    stop_gradient=lax.stop_gradient,
    tanh=lax.tanh,
    where=jnp.where,
)
"""For programs that are known to run on a CPU. TFLite cannot convert a request for accuracy."""

xp = copy.copy(default_xp)
"""Asks for the accurate functions, as a TPU's default ones are off by up to 1,800 ulp."""
xp.exp, xp.expm1, xp.tanh = (
    functools.partial(function, accuracy=lax.AccuracyMode.HIGHEST)
    for function in (lax.exp, lax.expm1, lax.tanh)
)
xp.sigmoid_and_slope = functools.partial(sigmoid_and_slope, xp.exp)
