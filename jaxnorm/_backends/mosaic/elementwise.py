"""`xp` for the shared formulas, built from the operations that Mosaic GPU can lower."""

import functools
import math
import types

import jax
import jax.numpy as jnp

from jaxnorm._common import elementwise
from jaxnorm._maths import special


def _expm1(value: jax.Array) -> jax.Array:
    """Accurate for values up to 0.5. The formulas pass no larger ones."""
    half = jnp.tanh(value / 2)
    return 2 * half / (1 - half)


xp: types.SimpleNamespace = types.SimpleNamespace(
    **vars(elementwise.xp)
    | {
        "erf": lambda value: special.erf(xp, value),
        "erfc": lambda value: special.erfc(xp, value),
        "exp": jnp.exp,
        "expm1": _expm1,
        "isfinite": lambda value: abs(value) < math.inf,
        "log": jnp.log,
        "log1p": lambda value: special.log1p(xp, value),
        "sigmoid_and_slope": functools.partial(elementwise.sigmoid_and_slope, jnp.exp),
        "step": lambda condition, like: jnp.where(condition, jnp.ones_like(like), 0.0),
        "stop_gradient": lambda value: value,
        "tanh": jnp.tanh,
        "unbounded_exp": jnp.exp,
    }
)
