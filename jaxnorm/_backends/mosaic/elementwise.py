"""The namespace that the shared formulas use in a kernel, from what Mosaic GPU can lower."""

import math
import types

import jax
import jax.numpy as jnp

from jaxnorm._backends import elementwise


def _expm1(value: jax.Array) -> jax.Array:
    """Accurate up to 0, which is as far as elu needs it."""
    half = jnp.tanh(value / 2)
    return 2 * half / (1 - half)


def _sigmoid_and_slope(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One exponential and one division: with two of each, arithmetic would outlast the loads."""
    decay = jnp.exp(-abs(value))
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return jnp.where(value < 0, smaller, larger), smaller * larger


xp = types.SimpleNamespace(
    **vars(elementwise.xp)
    | {
        "expm1": _expm1,
        "isfinite": lambda value: abs(value) < math.inf,
        "sigmoid_and_slope": _sigmoid_and_slope,
        "step": lambda condition, like: jnp.where(condition, jnp.ones_like(like), 0.0),
    }
)
