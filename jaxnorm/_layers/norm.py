"""From a layer's attributes to a call. Linen and NNX name their attributes alike."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions import geometry
from jaxnorm._functions.call import Geometry, Results, call


def layer_geometry(layer: Any, shape: Shape) -> Geometry:
    return geometry.layer("layer_norm", "variance", shape, layer.reduction_axes, layer.feature_axes)


def rms_geometry(layer: Any, shape: Shape) -> Geometry:
    return geometry.layer(
        "rms_norm", "mean_square", shape, layer.reduction_axes, layer.feature_axes
    )


def instance_geometry(layer: Any, shape: Shape) -> Geometry:
    return geometry.instance(shape, layer.feature_axes)


def feature_shape(layout: Geometry, shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in layout.features)


def initial_offset(scale: jax.Array) -> jax.Array:
    """What a zero-centred layer stores of its initializer's result.

    All ones, Flax's default, stands for the identity, whose offset is 0. The values decide this,
    as an initializer can be wrapped in any number of ways.
    """
    return scale - jnp.all(scale == 1).astype(scale.dtype)


def is_bound(axis_name: checks.AxisName) -> bool:
    """Whether an enclosing pmap, shard_map or vmap has this axis."""
    try:
        return checks.devices(axis_name, None) is not None
    except checks.InputError:
        return False


def output_dtype(layer: Any, *arrays: Any) -> Any:
    return promote(*arrays) if layer.dtype is None else layer.dtype


def normalize(
    layer: Any, layout: Geometry, *, pooled: bool = True, initializing: bool = False, **arrays: Any
) -> Results:
    """Calls the core with a layer's settings. `arrays` may override them."""
    axis_name = layer.axis_name if pooled else None
    is_local = axis_name is None or layout.virtual_batches is not None
    if not initializing and is_local and "y" in layout.outputs and "mean" not in arrays:
        _warn_of_single_value(layer, layout, arrays["x"].shape)
    settings = {
        "epsilon": layer.epsilon,
        "axis_index_groups": layer.axis_index_groups,
        "activation": layer.activation,
        "zero_centered_scale": layer.zero_centered_scale,
        "implementation": layer.implementation,
        "dtype": output_dtype(layer, *map(arrays.get, ("x", "scale", "bias", "residual"))),
    }
    return call(layout, axis_name=axis_name, **(settings | arrays))


def _warn_of_single_value(layer: Any, layout: Geometry, shape: Shape) -> None:
    parts = layout.groups or layout.virtual_batches or 1
    count = math.prod(shape[axis] for axis in layout.reduced) // parts
    if layout.denominator == "variance" and count == 1:
        advice = (
            "Pass use_running_average=True to evaluate one example, or train on larger batches."
            if layout.layer == "batch_norm"
            else "Check that x has all its axes, and that the layer reduces the ones you mean."
        )
        warnings.warn(
            f"{type(layer).__name__}: each statistic of x of shape {shape} covers a single value, "
            f"so all of x normalizes to 0. {advice}",
            stacklevel=2,
        )
