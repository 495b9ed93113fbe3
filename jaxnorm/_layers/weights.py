"""The arithmetic of weight and spectral normalization."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Geometry, call
from jaxnorm._layers.settings import Settings
from jaxnorm._maths.problem import Implementation


@dataclasses.dataclass(kw_only=True)
class _WrapperSettings(Settings):
    implementation: Implementation | None


@dataclasses.dataclass(kw_only=True)
class WeightSettings(_WrapperSettings):
    feature_axes: Axes | None


@dataclasses.dataclass(kw_only=True)
class SpectralSettings(_WrapperSettings):
    n_steps: int
    error_on_non_matrix: bool
    feature_axis: int


def feature_axes(settings: WeightSettings, shape: Shape) -> tuple[int, ...]:
    axes = settings.feature_axes
    return () if axes is None else checks.axes("feature_axes", axes, shape)


def _unit_norm(
    settings: _WrapperSettings,
    x: jax.Array,
    features: tuple[int, ...],
    scale: jax.Array | None,
    dtype: DTypeLike,
    epsilon: ArrayLike,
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
        implementation=settings.implementation,
    ).y


def weight_norm(settings: WeightSettings, kernel: jax.Array, scale: jax.Array | None) -> jax.Array:
    dtype = settings.output_dtype(kernel, scale)
    return _unit_norm(
        settings, kernel, feature_axes(settings, kernel.shape), scale, dtype, settings.epsilon
    )


def times_norm(settings: WeightSettings, kernel: jax.Array, scale: jax.Array) -> jax.Array:
    """The scale times what `weight_norm` divides by. From ones, the kernel starts unchanged."""
    reduced = checks.other_axes(kernel.shape, feature_axes(settings, kernel.shape))
    squares = (abs(kernel.astype(promote(kernel, jnp.float32))) ** 2).sum(reduced)
    norm = jnp.sqrt(squares + jnp.asarray(checks.epsilon(settings.epsilon), squares.dtype))
    return scale * norm.astype(scale.dtype)


def has_spectrum(settings: SpectralSettings, kernel: jax.Array) -> bool:
    if kernel.ndim <= 1 or settings.n_steps < 1:
        return False
    if kernel.ndim > 2 and settings.error_on_non_matrix:
        raise InputError(
            f"Input is {kernel.ndim}D but error_on_non_matrix is True. Set it to False to treat "
            f"the parameter of shape {kernel.shape} as a matrix with its last axis as the columns."
        )
    return True


def column_axis(settings: SpectralSettings, shape: Shape) -> int:
    """The axis of the kernel that u runs along."""
    return checks.axes(
        "feature_axis", checks.integer("feature_axis", settings.feature_axis), shape
    )[0]


def first_u(
    settings: SpectralSettings, kernel: jax.Array, u: jax.Array, steps: int, *, is_bias: bool
) -> jax.Array:
    """A random u after `steps` of power iteration."""
    if checks.integer("init_steps", steps) < 0:
        raise InputError(f"init_steps must not be negative, but is {steps}. PyTorch takes 15.")
    if steps == 0:
        return u
    longer = dataclasses.replace(settings, n_steps=steps)
    return spectral_norm(longer, kernel, u, is_bias=is_bias)[1]


def spectral_norm(
    settings: SpectralSettings, kernel: jax.Array, u: jax.Array, *, is_bias: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The kernel divided by its largest singular value sigma, the next u, and sigma.

    A bias can have two axes, as in attention. As in Flax, a bias that is ever all zeros gets a u of
    zeros, and is never normalized again. Otherwise its first small update would grow to norm 1.
    """
    wide, axis = promote(kernel, u, jnp.float32), column_axis(settings, kernel.shape)
    kernel = jnp.moveaxis(kernel, axis, -1)
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(wide)
    magnitude = _magnitude(jax.lax.stop_gradient(matrix))
    scaled = matrix / magnitude
    restart = np.zeros(u.shape) if is_bias else np.random.default_rng(0).standard_normal(u.shape)
    left, right = _power_iteration(
        settings, *jax.lax.stop_gradient((scaled, u.astype(wide))), restart.astype(wide)
    )
    sigma = (left @ scaled @ right.conj().T)[0, 0]
    nonzero = sigma != 0
    normalized = jnp.where(nonzero, scaled / jnp.where(nonzero, sigma, 1), matrix)
    # A zero or non-finite kernel has no singular vector, so it keeps the old u.
    next_u = jnp.where(jnp.isfinite(sigma) & (nonzero | is_bias), right, u.astype(wide))
    stored = wide if jnp.iscomplexobj(kernel) else u.dtype
    normalized = jnp.moveaxis(normalized.reshape(kernel.shape), -1, axis)
    return (
        normalized.astype(settings.output_dtype(kernel, u)),
        next_u.astype(stored),
        (sigma * magnitude).astype(stored),
    )


def _magnitude(matrix: jax.Array) -> jax.Array:
    """The largest absolute entry, clipped so that its reciprocal is normal. 1 for all zeros."""
    largest, tiny = jnp.abs(matrix).max(initial=0), jnp.finfo(matrix.dtype).tiny
    return jnp.where(largest > 0, jnp.clip(largest, tiny, 1 / tiny), 1).astype(matrix.dtype)


def _power_iteration(
    settings: SpectralSettings, matrix: jax.Array, u: jax.Array, restart: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """Estimates the leading singular vectors of a matrix whose largest entry is about 1.

    Power iteration cannot recover from a u that is NaN or that the matrix maps to 0. So where the
    squared length of u's image is not above epsilon, it starts again from `restart`.
    """

    def unit_length(rows: jax.Array) -> jax.Array:
        return _unit_norm(settings, rows, (0,), None, matrix.dtype, 0.0)

    adjoint = matrix.conj().T
    # One pass over the matrix gives the images of both u and `restart`.
    images = unit_length(jnp.concatenate([u, jnp.zeros_like(u) + restart])) @ adjoint
    squared_length = jnp.sum(jnp.abs(images[:1]) ** 2)
    epsilon = jnp.asarray(checks.epsilon(settings.epsilon)).astype(squared_length.dtype)
    left = unit_length(jnp.where(squared_length > epsilon, images[:1], images[1:]))
    right = unit_length(left @ matrix)
    for _ in range(settings.n_steps - 1):
        left = unit_length(right @ adjoint)
        right = unit_length(left @ matrix)
    return left, right
