"""One normalization of activations with a layer's settings."""

import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._functions import activation
from jaxnorm._functions.call import Geometry, Results, call
from jaxnorm._functions.renormalization import Correction
from jaxnorm._layers.running import Running
from jaxnorm._layers.settings import NormOptions, NormSettings


class Inputs(NamedTuple):
    """The arrays of one call."""

    x: jax.Array
    scale: jax.Array | None = None
    bias: jax.Array | None = None
    residual: ArrayLike | None = None
    mask: ArrayLike | None = None
    output_dtype: DTypeLike | None = None
    """Set where other arrays than these, such as a kernel, take part in dtype promotion."""


def check_options(options: NormOptions) -> None:
    """For a constructor, which can report a mistake before the first call."""
    activation.parse(options.activation)
    checks.implementation(options.implementation)


def initial_offset(scale: jax.Array) -> jax.Array:
    """What a zero-centred layer stores, given the result of its `scale_init`.

    All ones, Flax's default, means the identity and becomes zeros. Anything else is the offset
    already. This looks at the values because an initializer may be wrapped, as for partitioning.
    """
    return scale - jnp.all(scale == 1).astype(scale.dtype)


def is_bound(axis_name: checks.AxisName) -> bool:
    """Whether an enclosing pmap, shard_map or vmap has this axis."""
    try:
        return checks.devices(axis_name, None) is not None
    except checks.InputError:
        return False


def normalize(
    settings: NormSettings,
    layout: Geometry,
    inputs: Inputs,
    *,
    running: Running | None = None,
    correction: Correction | None = None,
    across_devices: bool = True,
    warn: bool = True,
) -> Results:
    """Normalizes x by its own statistics, or by the `running` ones.

    `across_devices=False` ignores the layer's `axis_name`, and `warn=False` allows statistics of a
    single value.
    """
    x, scale, bias, residual, mask, dtype = inputs
    axis_name = settings.axis_name if across_devices else None
    is_local = axis_name is None or layout.virtual_batches is not None
    if warn and is_local and running is None:
        _warn_of_single_value(settings.class_name, layout, x.shape)
    mean, var = running or (None, None)
    return call(
        layout,
        x=x,
        mean=mean,
        var=var,
        scale=scale,
        bias=bias,
        residual=residual,
        mask=mask,
        correction=correction,
        epsilon=settings.epsilon,
        axis_name=axis_name,
        axis_index_groups=settings.axis_index_groups,
        activation=settings.activation,
        zero_centered_scale=settings.zero_centered_scale,
        dtype=settings.output_dtype(x, scale, bias, residual) if dtype is None else dtype,
        implementation=settings.implementation,
    )


def _warn_of_single_value(class_name: str, layout: Geometry, shape: Shape) -> None:
    parts = layout.groups or layout.virtual_batches or 1
    count = math.prod(shape[axis] for axis in layout.reduced) // parts
    if layout.denominator == "variance" and count == 1:
        advice = (
            "Pass use_running_average=True to evaluate one example, or train on larger batches."
            if layout.layer == "batch_norm"
            else "Check that x has all its axes, and that the layer reduces the ones you mean."
        )
        warnings.warn(
            f"{class_name}: each statistic of x of shape {shape} covers a single value, "
            f"so all of x normalizes to 0. {advice}",
            stacklevel=2,
        )
