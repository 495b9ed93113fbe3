"""`xp` for the shared formulas, built from the operations that Mosaic GPU can lower."""

import functools
import math
import types

import jax
import jax.numpy as jnp

from jaxnorm._common import elementwise


def _expm1(value: jax.Array) -> jax.Array:
    """Accurate for values up to 0, the only ones that elu passes."""
    half = jnp.tanh(value / 2)
    return 2 * half / (1 - half)


xp = types.SimpleNamespace(
    **vars(elementwise.xp)
    | {
        "exp": jnp.exp,
        "expm1": _expm1,
        "isfinite": lambda value: abs(value) < math.inf,
        "sigmoid_and_slope": functools.partial(elementwise.sigmoid_and_slope, jnp.exp),
        "step": lambda condition, like: jnp.where(condition, jnp.ones_like(like), 0.0),
        "stop_gradient": lambda value: value,
        "tanh": jnp.tanh,
    }
)
