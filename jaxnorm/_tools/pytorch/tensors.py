"""PyTorch's tensors as arrays, and its kernels in Flax's layouts."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError

KEYS = {
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
    "count": "num_batches_tracked",
}
"""PyTorch's name for each of a norm's variables."""


def to_numpy(name: str, tensor: Any) -> np.ndarray:
    """A copy of a tensor or an array. A view would follow PyTorch's updates in place."""
    if not hasattr(tensor, "detach"):
        return np.array(checks.array(name, tensor))
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device, and has no values. Load them first.")
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


def kernel_layout(weight: np.ndarray) -> np.ndarray:
    """From `(out, in, *window)` to `(*window, in, out)`."""
    return np.moveaxis(weight, (0, 1), (-1, -2))


def conv_kernel_from_torch(weight: object) -> jax.Array:
    """A PyTorch convolution's weight, `(out, in, *window)`, as Flax's, `(*window, in, out)`.

    It works for any number of groups. A `ConvTranspose` weight comes out right for Flax's layer
    with `transpose_kernel=True`.

    Example:
        >>> conv_kernel_from_torch(np.ones((64, 3, 7, 5), "float32")).shape
        (7, 5, 3, 64)
    """
    with checks.error_context("conv_kernel_from_torch"):
        array = to_numpy("weight", weight)
        if array.ndim < 3:
            raise InputError(
                f"weight must have shape (out, in, *window), but has {array.shape}. For a Linear "
                "layer's, use dense_kernel_from_torch."
            )
    return jnp.asarray(kernel_layout(array))


def dense_kernel_from_torch(weight: object, *, flattened: Sequence[int] | None = None) -> jax.Array:
    """A PyTorch `Linear` weight, (out, in), as Flax's kernel, (in, out).

    Args:
        weight: A tensor or an array.
        flattened: If the layer follows a flatten, the shape that PyTorch flattened, as
            `(channels, *spatial)`. The rows are reordered for a flatten of `(*spatial, channels)`.

    Example:
        >>> print(dense_kernel_from_torch(np.array([[0.0, 1, 2, 3]]), flattened=(2, 2)).ravel())
        [0. 2. 1. 3.]
    """
    with checks.error_context("dense_kernel_from_torch"):
        array = to_numpy("weight", weight)
        if array.ndim != 2:
            raise InputError(
                f"weight must have shape (out, in), but has {array.shape}. For a convolution's, "
                "use conv_kernel_from_torch."
            )
        outputs, inputs = array.shape
        sizes = np.ravel(inputs if flattened is None else flattened)
        shape = [checks.integer("each of flattened", size) for size in sizes]
        if math.prod(shape) != inputs or min(shape) < 0:
            raise InputError(
                f"flattened={flattened} does not hold the {inputs} inputs of a weight of shape "
                f"{array.shape}. Give (channels, *spatial), without the batch axis."
            )
    last = np.moveaxis(array.reshape(outputs, *shape), 1, -1)
    return jnp.asarray(last.reshape(outputs, inputs).T)
