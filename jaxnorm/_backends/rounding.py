"""Half-precision values that XLA has really rounded.

XLA may drop a cast to half precision that is followed by a cast back. The forward pass would then
normalize a finer x than the one that is stored for the backward pass.
"""

import jax
import jax.numpy as jnp
from jax import lax


def widen(x: jax.Array) -> jax.Array:
    """x in float32 or wider, with exactly the digits that its own dtype holds."""
    if x.dtype.itemsize >= 4:
        return x
    # With float16's own exponent, this would flush its subnormal numbers to 0.
    return lax.reduce_precision(x.astype("float32"), 8, jnp.finfo(x.dtype).nmant)


def add_skip(x: jax.Array, skip: jax.Array | None) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return x if skip is None else x + skip
