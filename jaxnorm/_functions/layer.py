"""Layer and RMS normalization, alone and fused with the addition before them."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._functions import checks, geometry
from jaxnorm._functions.activation import ActivationLike
from jaxnorm._functions.call import call
from jaxnorm._functions.checks import Axes, AxisName, Groups
from jaxnorm._maths.problem import Implementation


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes x by its mean and variance over `reduction_axes`.

        y = activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)

    `feature_axes` is independent of `reduction_axes`. The other keywords are those of `batch_norm`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(layer_norm(jnp.array([40000.0, 40001.0, 40002.0, 40003.0])))
        [-1.342 -0.447  0.447  1.342]
    """
    with checks.blame("layer_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.layer("layer_norm", "variance", x.shape, reduction_axes, feature_axes),
            x=x,
            scale=scale,
            bias=bias,
            epsilon=epsilon,
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            residual=residual,
            activation=activation,
            zero_centered_scale=zero_centered_scale,
            dtype=dtype,
            implementation=implementation,
        )
    return results.y


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """As `layer_norm`, without centring: x is divided by `sqrt(mean(x**2) + epsilon)`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(rms_norm(jnp.array([1.0, 7.0])))
        [0.2 1.4]
    """
    with checks.blame("rms_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.layer("rms_norm", "mean_square", x.shape, reduction_axes, feature_axes),
            x=x,
            scale=scale,
            bias=bias,
            epsilon=epsilon,
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            residual=residual,
            activation=activation,
            zero_centered_scale=zero_centered_scale,
            dtype=dtype,
            implementation=implementation,
        )
    return results.y


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(layer_norm(x + residual), x + residual)` in one pass, as in a pre-norm transformer.

    Example:
        >>> y, total = add_layer_norm(jnp.array([0.0, 6.0]), jnp.ones(2))
        >>> with jnp.printoptions(precision=3):
        ...     print(y, total)
        [-1.  1.] [1. 7.]
    """
    with checks.blame("add_layer_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.layer("add_layer_norm", "variance", x.shape, reduction_axes, feature_axes),
            x=x,
            skip=checks.array("residual", residual),
            scale=scale,
            bias=bias,
            epsilon=epsilon,
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            activation=activation,
            zero_centered_scale=zero_centered_scale,
            dtype=dtype,
            implementation=implementation,
        )
    return results.y, results.total


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass, as in a pre-norm transformer.

    Example:
        >>> y, total = add_rms_norm(jnp.array([0.0, 6.0]), jnp.ones(2))
        >>> with jnp.printoptions(precision=3):
        ...     print(y, total)
        [0.2 1.4] [1. 7.]
    """
    with checks.blame("add_rms_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.layer("add_rms_norm", "mean_square", x.shape, reduction_axes, feature_axes),
            x=x,
            skip=checks.array("residual", residual),
            scale=scale,
            bias=bias,
            epsilon=epsilon,
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            activation=activation,
            zero_centered_scale=zero_centered_scale,
            dtype=dtype,
            implementation=implementation,
        )
    return results.y, results.total
