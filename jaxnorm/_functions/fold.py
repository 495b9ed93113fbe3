"""Folding a batch norm into the kernel before it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, InputError
from jaxnorm._common.dtypes import promote


def fold_batch_norm(
    kernel: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    kernel_bias: ArrayLike | None = None,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-5,
    zero_centered_scale: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The kernel and bias of one layer that equals a layer followed by `batch_norm_inference`.

        factor = scale / sqrt(var + epsilon)
        kernel * factor,  (kernel_bias - mean) * factor + bias

    Args:
        kernel: Of a convolution or a dense layer.
        mean: The norm's running mean, with an entry for each output feature.
        var: Its running variance.
        scale: Its scale.
        bias: Its bias.
        kernel_bias: The bias of the convolution or dense layer.
        feature_axes: The kernel's axes of output features.
        epsilon: The norm's.
        zero_centered_scale: Multiply by `1 + scale`.

    Returns:
        The kernel, rounded once to its own dtype, and the bias, in float32 or wider.

    Example:
        >>> print(*fold_batch_norm(jnp.array([[6.0]]), jnp.ones(1), jnp.full(1, 4), epsilon=0))
        [[3.]] [-0.5]
    """
    optional = {"scale": scale, "bias": bias, "kernel_bias": kernel_bias}
    given = {"mean": mean, "var": var} | {k: v for k, v in optional.items() if v is not None}
    with checks.error_context("fold_batch_norm"):
        weights, epsilon = jnp.asarray(checks.array("kernel", kernel)), checks.epsilon(epsilon)
        axes = checks.axes("feature_axes", feature_axes, weights.shape)
        features = tuple(weights.shape[axis] for axis in axes)
        arrays = {name: checks.array(name, value) for name, value in given.items()}
        for name, value in arrays.items():
            if value.shape != features:
                raise InputError(
                    f"{name} has shape {value.shape}, but the kernel of shape {weights.shape} has "
                    f"{features} output features along axes {axes}. Check feature_axes."
                )
    dtype = promote(weights, *arrays.values(), jnp.float32)
    wide = {name: jnp.asarray(value, dtype) for name, value in arrays.items()}
    factor = jax.lax.rsqrt(wide["var"] + jnp.asarray(epsilon).astype(dtype))
    if scale is not None:
        factor *= wide["scale"] + int(zero_centered_scale)
    folded = weights.astype(dtype) * jnp.expand_dims(factor, checks.other_axes(weights.shape, axes))
    shift = (wide.get("kernel_bias", 0) - wide["mean"]) * factor + wide.get("bias", 0)
    return folded if jnp.iscomplexobj(folded) else folded.astype(promote(weights)), shift
