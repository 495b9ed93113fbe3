"""The namespace that the shared formulas use on JAX arrays."""

import types

import jax
import jax.numpy as jnp
from jax import lax


def _square(value: jax.Array) -> jax.Array:
    return value.real**2 + value.imag**2 if jnp.iscomplexobj(value) else value * value


def _sigmoid_and_slope(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = lax.logistic(value)
    return gate, gate * lax.logistic(-value)  # 1 - gate would lose its digits.


xp = types.SimpleNamespace(
    clip=lambda value, low, high: jnp.where(value < low, low, jnp.where(value > high, high, value)),
    exp=jnp.exp,
    expm1=jnp.expm1,
    isfinite=jnp.isfinite,
    rsqrt=lax.rsqrt,
    sigmoid_and_slope=_sigmoid_and_slope,
    sqrt=jnp.sqrt,
    square=_square,
    step=lambda condition, like: condition.astype(like.dtype),
    tanh=jnp.tanh,
    where=jnp.where,
)
