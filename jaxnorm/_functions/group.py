"""Group, instance and L2 normalization."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, AxisName, Groups
from jaxnorm._functions import geometry
from jaxnorm._functions.activation import ActivationLike
from jaxnorm._functions.call import Geometry, call
from jaxnorm._functions.keywords import advise_on_keywords
from jaxnorm._maths.problem import Implementation


@advise_on_keywords
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    feature_axis: int = -1,
    reduction_axes: Axes | None = None,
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
    """Normalizes each example over each group of adjacent channels.

    Args:
        num_groups: How many groups the channels fall into.
        feature_axis: The channel axis.
        reduction_axes: The axes that a statistic spans, the channel axis among them. By default,
            all but the first.

    The other arguments are those of `batch_norm`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(group_norm(jnp.array([[1.0, 3.0, 50.0, 10.0]]), num_groups=2))
        [[-1.  1.  1. -1.]]
    """
    with checks.error_context("group_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.group(x.shape, num_groups, feature_axis, reduction_axes),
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


@advise_on_keywords
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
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
    """Normalizes each channel of each example over the remaining axes.

    The first axis is the batch. The keywords are those of `batch_norm`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(instance_norm(jnp.array([[[1.0, 50.0], [3.0, 10.0]]])))
        [[[-1.  1.]
          [ 1. -1.]]]
    """
    with checks.error_context("instance_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.instance(x.shape, feature_axes),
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


@advise_on_keywords
def l2_normalize(
    x: ArrayLike,
    axis: Axes = -1,
    *,
    epsilon: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x / max(norm, epsilon)`, with the Euclidean norm over `axis`.

    With the default epsilon a zero vector gives 0, with gradient 0. The keywords are those of
    `batch_norm`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(l2_normalize(jnp.array([3e30, 4e30])))
        [0.6 0.8]
    """
    with checks.error_context("l2_normalize"):
        x = checks.array("x", x)
        results = call(
            Geometry("l2_normalize", "norm", checks.axes("axis", axis, x.shape), ()),
            x=x,
            epsilon=epsilon,
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            dtype=dtype,
            implementation=implementation,
        )
    return results.y
