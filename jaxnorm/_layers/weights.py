"""The arithmetic of weight and spectral normalization."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm._functions import checks
from jaxnorm._functions.call import Geometry, call, promote
from jaxnorm._functions.checks import InputError, Shape
from jaxnorm._layers import common


def feature_axes(layer: Any, shape: Shape) -> tuple[int, ...]:
    return (
        () if layer.feature_axes is None else checks.axes("feature_axes", layer.feature_axes, shape)
    )


def _unit_norm(layer: Any, x: jax.Array, features: tuple[int, ...], scale: Any, dtype: Any) -> Any:
    """x * scale / sqrt(sum(x^2) + epsilon), which is an RMS norm with rescaled constants."""
    reduced = checks.other_axes(x.shape, features)
    count = max(math.prod(x.shape[axis] for axis in reduced), 1)
    wide = promote(x, scale, jnp.float32)
    return call(
        Geometry("weight_norm", "mean_square", reduced, features),
        x=x,
        scale=jnp.asarray(1 if scale is None else scale).astype(wide) / math.sqrt(count),
        epsilon=checks.epsilon(layer.epsilon) / count,
        dtype=dtype,
        implementation=layer.implementation,
    ).y


def weight_norm(layer: Any, kernel: jax.Array, scale: Any) -> jax.Array:
    dtype = common.output_dtype(layer, kernel, scale)
    return _unit_norm(layer, kernel, feature_axes(layer, kernel.shape), scale, dtype)


def has_spectrum(layer: Any, kernel: jax.Array) -> bool:
    if kernel.ndim <= 1 or layer.n_steps < 1:
        return False
    if kernel.ndim > 2 and layer.error_on_non_matrix:
        raise InputError(
            f"Input is {kernel.ndim}D but error_on_non_matrix is True. Set it to False to treat "
            f"the parameter of shape {kernel.shape} as a matrix with its last axis as the columns."
        )
    return True


def spectral_norm(layer: Any, kernel: jax.Array, u: jax.Array) -> tuple[Any, Any, Any]:
    """The kernel over its largest singular value; then the next u and that value, to be stored."""
    wide = promote(kernel, u, jnp.float32)
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(wide)
    still, right = jax.lax.stop_gradient((matrix, u.astype(wide)))
    for _ in range(layer.n_steps):
        left = _unit_norm(layer, right @ still.T, (), None, wide)
        right = _unit_norm(layer, left @ still, (), None, wide)
    sigma = (left @ matrix @ right.T)[0, 0]
    normalized = (matrix / jnp.where(sigma != 0, sigma, 1)).reshape(kernel.shape)
    stored = wide if jnp.iscomplexobj(kernel) else u.dtype
    # Power iteration would never recover from a NaN.
    next_u = jnp.where(jnp.isfinite(sigma), right, u.astype(wide)).astype(stored)
    return normalized.astype(common.output_dtype(layer, kernel, u)), next_u, sigma.astype(stored)
