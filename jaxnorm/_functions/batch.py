"""Normalization over the batch, and with given statistics."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, AxisName, Groups
from jaxnorm._functions import geometry
from jaxnorm._functions.activation import ActivationLike
from jaxnorm._functions.call import Geometry, Moments, call
from jaxnorm._functions.keywords import advise_on_keywords
from jaxnorm._maths.problem import Implementation


@advise_on_keywords
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, Moments]:
    """Normalizes each feature by its mean and variance over all other axes.

        y = activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)

    Every array argument and every floating result is differentiable, in both modes and to any
    order. The other functions take the keywords below in the same sense.

    Args:
        x: The input. Half precision is computed in float32, and integers count as float32.
        scale: Of the features' shape, or of x's rank and any shape that broadcasts to x.
        bias: Likewise.
        feature_axes: The axes along which `scale` and `bias` lie.
        epsilon: Added to the variance. It may be traced.
        mask: Which elements count in the statistics; it broadcasts to x. A finite masked element
            still gets an output, and a non-finite one normalizes to 0.
        axis_name: Axes of `pmap`, `shard_map` or `vmap` to pool the statistics over, by count.
        axis_index_groups: Groups of indices along `axis_name` that pool separately.
        residual: Added before the activation. Where it is masked and not finite, it counts as 0.
        activation: "relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "silu" (or "swish") or
            "gelu", the same function from `jax.nn`, or a pair such as `("leaky_relu", 0.2)`. Or
            any function of an array. An element-wise one is fused too, unless it reaches a module.
        zero_centered_scale: Multiply by `1 + scale`, added in float32.
        dtype: The dtype of y, which is rounded once. By default, that of x.
        implementation: "xla", "numba" (CPU kernels), "mosaic" (GPU kernels) or "autodiff" (plain
            operations with no custom rule). By default, the fastest that is proven to apply:
            `which_implementation` tells.

    Returns:
        y, and the batch's `Moments`.

    Example:
        >>> y, (mean, var, count) = batch_norm(jnp.array([[1.0], [3.0]]), epsilon=0.0)
        >>> print(y.ravel(), mean, var, count)
        [-1.  1.] [2.] [1.] [2.]
    """
    with checks.error_context("batch_norm"):
        x = checks.array("x", x)
        results = call(
            geometry.batch(x.shape, feature_axes),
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
    return results.y, results.moments


@advise_on_keywords
def batch_norm_inference(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`batch_norm` with a given mean and variance, shaped as `scale` may be.

    With no statistics to take, `mask` only makes non-finite masked elements count as 0.

    Example:
        >>> print(batch_norm_inference(jnp.array([[7.0]]), jnp.ones(1), jnp.full(1, 4), epsilon=0))
        [[3.]]
    """
    with checks.error_context("batch_norm_inference"):
        x = checks.array("x", x)
        results = call(
            geometry.inference(x.shape, feature_axes),
            x=x,
            mean=checks.array("mean", mean),
            var=checks.array("var", var),
            scale=scale,
            bias=bias,
            epsilon=epsilon,
            mask=mask,
            residual=residual,
            activation=activation,
            zero_centered_scale=zero_centered_scale,
            dtype=dtype,
            implementation=implementation,
        )
    return results.y


@advise_on_keywords
def normalize(
    x: ArrayLike,
    mean: ArrayLike,
    std: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`(x - mean) / std * scale + bias`, for any five shapes that broadcast together.

    The keywords are those of `batch_norm`.

    Example:
        >>> print(normalize(jnp.array([1.0, 5.0]), 1.0, jnp.array([[2.0], [4.0]])))
        [[0. 2.]
         [0. 1.]]
    """
    with checks.error_context("normalize"):
        optional = {"scale": scale, "bias": bias}
        arrays, shape = checks.broadcastable(
            x=x, mean=mean, std=std, **{k: v for k, v in optional.items() if v is not None}
        )
        results = call(
            Geometry("normalize", "std", (), tuple(range(len(shape)))),
            x=jnp.broadcast_to(arrays.pop("x"), shape),
            epsilon=0.0,
            mask=mask,
            residual=residual,
            activation=activation,
            zero_centered_scale=zero_centered_scale,
            dtype=dtype,
            implementation=implementation,
            **arrays,
        )
    return results.y


@advise_on_keywords
def moments(
    x: ArrayLike,
    axes: Axes,
    *,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    implementation: Implementation | None = None,
) -> Moments:
    """The mean, the biased variance and the count of x over `axes`, which are dropped.

    The variance is accurate however large the mean. The keywords are those of `batch_norm`.

    Example:
        >>> print(*moments(jnp.array([40000.0, 40001.0, 40002.0, 40003.0]), 0))
        40001.5 1.25 4.0
    """
    with checks.error_context("moments"):
        x = checks.array("x", x)
        reduced = checks.axes("axes", axes, x.shape)
        results = call(
            Geometry("moments", "variance", reduced, (), outputs=("moments",)),
            x=x,
            epsilon=1.0,  # Any positive value: it only scales what the backward pass sums.
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            implementation=implementation,
        )
    return results.moments
