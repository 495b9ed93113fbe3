"""A pivot for data of any magnitude, from its minimum, maximum and mean."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._common.elementwise import xp
from jaxnorm._maths import formulas


def pivot_and_range(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A value near the weighted mean of x, and max - min. Both are 0 where there is no member."""
    if jnp.iscomplexobj(x):
        real, width = pivot_and_range(x.real, axes, mask, weights)
        imaginary, height = pivot_and_range(x.imag, axes, mask, weights)
        return lax.complex(real, imaginary), width + height
    low = x.min(axes, keepdims=True, where=mask, initial=jnp.inf)
    high = x.max(axes, keepdims=True, where=mask, initial=-jnp.inf)
    mean = formulas.keep(xp, mask, x * weights).sum(axes, keepdims=True)
    # Clipping makes the pivot of constant data exact.
    filled = low <= high
    return jnp.where(filled, xp.clip(mean, low, high), 0.0), jnp.where(filled, high - low, 0.0)
