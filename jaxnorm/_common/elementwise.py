"""The namespace that the shared formulas use on JAX arrays."""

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


def _accurate(function: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """A TPU's default is off by up to 1,800 units in the last place. Elsewhere this is the same."""
    return functools.partial(function, accuracy=lax.AccuracyMode.HIGHEST)


def sigmoid_and_slope(
    exp: Callable[[jax.Array], jax.Array], value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One exponential and one division, and no `1 - sigmoid`, which would lose its digits."""
    negative = value < 0
    decay = exp(jnp.where(negative, value, -value))
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return jnp.where(negative, smaller, larger), smaller * larger


xp = types.SimpleNamespace(
    clip=lambda value, low, high: jnp.where(value < low, low, jnp.where(value > high, high, value)),
    dot=_dot,
    exp=_accurate(lax.exp),
    expm1=_accurate(lax.expm1),
    isfinite=jnp.isfinite,
    rsqrt=lax.rsqrt,
    sigmoid_and_slope=functools.partial(sigmoid_and_slope, _accurate(lax.exp)),
    sqrt=jnp.sqrt,
    square=lambda value: _dot(value, value),
    step=lambda condition, like: condition.astype(like.dtype),
    stop_gradient=lax.stop_gradient,
    tanh=_accurate(lax.tanh),
    where=jnp.where,
)
