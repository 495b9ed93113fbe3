"""Promotion that works in any of JAX's modes, and widening that XLA cannot undo."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._maths.problem import Arrays, Problem


def promote(*values: ArrayLike | DTypeLike | None) -> np.dtype:
    """The common floating dtype, whatever JAX's promotion mode. Integers count as float32."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(value for value in values if value is not None))
        return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.promote_types(dtype, "float32")


def widen(x: jax.Array) -> jax.Array:
    """x in float32 or wider, with exactly the digits that its own dtype holds.

    XLA may drop a cast to half precision that is followed by a cast back. The forward pass would
    then normalize a finer x than the one that is stored for the backward pass.
    """
    if x.dtype.itemsize >= 4:
        return x
    # With float16's own exponent, this would flush its subnormal numbers to 0.
    return lax.reduce_precision(x.astype("float32"), 8, jnp.finfo(x.dtype).nmant)


def widened(problem: Problem, arrays: Arrays) -> Arrays:
    """The arrays in the dtype that the problem is computed in."""
    floats = arrays._replace(x=widen(arrays.x), mask=None)
    wide = jax.tree.map(lambda array: array.astype(problem.compute_dtype), floats)
    return wide._replace(mask=arrays.mask)


def add_residual(x: jax.Array, residual: jax.Array | None) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return x if residual is None else x + residual
