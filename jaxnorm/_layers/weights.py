"""The arithmetic of weight and spectral normalization."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Geometry, call
from jaxnorm._layers import norm as common


def feature_axes(layer: Any, shape: Shape) -> tuple[int, ...]:
    return (
        () if layer.feature_axes is None else checks.axes("feature_axes", layer.feature_axes, shape)
    )


def _unit_norm(
    layer: Any, x: jax.Array, features: tuple[int, ...], scale: Any, dtype: Any, epsilon: ArrayLike
) -> jax.Array:
    """x * scale / sqrt(sum(x^2) + epsilon), which is an RMS norm with rescaled constants."""
    reduced = checks.other_axes(x.shape, features)
    count = max(math.prod(x.shape[axis] for axis in reduced), 1)
    wide = promote(x, scale, jnp.float32)
    return call(
        Geometry("weight_norm", "mean_square", reduced, features),
        x=x,
        scale=jnp.asarray(1 if scale is None else scale).astype(wide) / math.sqrt(count),
        epsilon=checks.epsilon(epsilon) / count,
        dtype=dtype,
        implementation=layer.implementation,
    ).y


def weight_norm(layer: Any, kernel: jax.Array, scale: Any) -> jax.Array:
    dtype = common.output_dtype(layer, kernel, scale)
    return _unit_norm(layer, kernel, feature_axes(layer, kernel.shape), scale, dtype, layer.epsilon)


def has_spectrum(layer: Any, kernel: jax.Array) -> bool:
    if kernel.ndim <= 1 or layer.n_steps < 1:
        return False
    if kernel.ndim > 2 and layer.error_on_non_matrix:
        raise InputError(
            f"Input is {kernel.ndim}D but error_on_non_matrix is True. Set it to False to treat "
            f"the parameter of shape {kernel.shape} as a matrix with its last axis as the columns."
        )
    return True


def spectral_norm(
    layer: Any, kernel: jax.Array, u: jax.Array, *, is_bias: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The kernel over its largest singular value; then the next u and that value, to be stored.

    A bias can have two axes, as in attention. As in Flax, one that has been zero gets a u of zeros
    and is left alone from then on. Otherwise its first small update would be blown up to norm 1.
    """
    wide = promote(kernel, u, jnp.float32)
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(wide)
    magnitude = _magnitude(jax.lax.stop_gradient(matrix))
    scaled = matrix / magnitude
    restart = np.zeros(u.shape) if is_bias else np.random.default_rng(0).standard_normal(u.shape)
    left, right = _power_iteration(
        layer, *jax.lax.stop_gradient((scaled, u.astype(wide))), restart.astype(wide)
    )
    sigma = (left @ scaled @ right.conj().T)[0, 0]
    found = sigma != 0
    normalized = jnp.where(found, scaled / jnp.where(found, sigma, 1), matrix).reshape(kernel.shape)
    # A zero or non-finite kernel has no direction to remember.
    next_u = jnp.where(jnp.isfinite(sigma) & (found | is_bias), right, u.astype(wide))
    stored = wide if jnp.iscomplexobj(kernel) else u.dtype
    return (
        normalized.astype(common.output_dtype(layer, kernel, u)),
        next_u.astype(stored),
        (sigma * magnitude).astype(stored),
    )


def _magnitude(matrix: jax.Array) -> jax.Array:
    """The largest absolute entry, kept where its reciprocal is a normal number. 1 for all zeros."""
    largest, tiny = jnp.abs(matrix).max(initial=0), jnp.finfo(matrix.dtype).tiny
    return jnp.where(largest > 0, jnp.clip(largest, tiny, 1 / tiny), 1).astype(matrix.dtype)


def _power_iteration(
    layer: Any, matrix: jax.Array, u: jax.Array, restart: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """Unit vectors near the first singular ones, of a matrix whose largest entry is about 1.

    The iteration never leaves a u that the matrix maps to 0, or a NaN. Where the squared length of
    u's image is not above epsilon, it starts again from `restart`.
    """

    def unit(rows: jax.Array) -> jax.Array:
        return _unit_norm(layer, rows, (0,), None, matrix.dtype, 0.0)

    adjoint = matrix.conj().T
    # Both images come from one pass over the matrix.
    images = unit(jnp.concatenate([u, jnp.zeros_like(u) + restart])) @ adjoint
    squared_length = jnp.sum(jnp.abs(images[:1]) ** 2)
    epsilon = jnp.asarray(checks.epsilon(layer.epsilon)).astype(squared_length.dtype)
    left = unit(jnp.where(squared_length > epsilon, images[:1], images[1:]))
    right = unit(left @ matrix)
    for _ in range(layer.n_steps - 1):
        left = unit(right @ adjoint)
        right = unit(left @ matrix)
    return left, right
