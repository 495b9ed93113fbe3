"""What is left of a batch norm once its scaling is folded into a kernel: adding a shift."""

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._functions.batch import batch_norm_inference
from jaxnorm._layers import modes
from jaxnorm._layers.settings import BatchSettings

MISFIT = (
    "this layer was folded, but the variables hold no `shift` for it. Use the variables that fold "
    "returned, or a checkpoint of them. If folding the real values left this norm, as when its "
    "kernel would overflow, abstract variables cannot rebuild the model: pickle it instead."
)


def add_shift(
    settings: BatchSettings,
    x: ArrayLike,
    shift: jax.Array | np.ndarray,
    residual: ArrayLike | None,
    promotes_to: np.dtype | None,
) -> jax.Array:
    """`activation(x + shift + residual)`, in the dtype that the norm returned.

    `promotes_to` is the dtype of the norm's removed variables, which took part in promotion.
    """
    x = checks.array("x", x)
    return batch_norm_inference(
        x,
        np.zeros(shift.shape, np.float32),
        np.ones(shift.shape, np.float32),
        bias=shift,
        feature_axes=settings.axis,
        epsilon=0.0,
        residual=residual,
        activation=settings.activation,
        dtype=settings.output_dtype(x, residual, promotes_to),
        # Plain operations, so that XLA drops the constants and fuses the rest into its neighbours.
        implementation="autodiff",
    )


def require_evaluation(settings: BatchSettings, use_running_average: bool | None) -> None:
    if not modes.resolve(settings, use_running_average).uses_running_statistics:
        raise checks.InputError(
            "this batch norm was folded into the kernel before it, and cannot use the batch's "
            "statistics. Run it with use_running_average=True, and train the unfolded model."
        )
