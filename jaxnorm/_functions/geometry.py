"""Which axes each normalization reduces, and along which its parameters lie."""

import jax

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, InputError, Shape
from jaxnorm._functions.call import Geometry
from jaxnorm._maths.problem import Denominator


def batch(shape: Shape, feature_axes: Axes, name: str = "feature_axes") -> Geometry:
    features = checks.axes(name, feature_axes, shape)
    reduced = checks.other_axes(shape, features)
    return Geometry("batch_norm", "variance", reduced, features, outputs=("y", "moments"))


def virtual_batches(layout: Geometry, x: jax.Array, size: int) -> Geometry:
    """Gives each run of `size` examples its own statistics."""
    shape = x.shape
    if 0 in layout.features:
        raise InputError(
            f"virtual_batch_size={size} splits the first axis, but x of shape {shape} has its "
            "features there. Put the batch axis first."
        )
    if shape[0] % size:
        raise InputError(
            f"virtual_batch_size={size} does not divide the {shape[0]} examples in x of shape "
            f"{shape}. Use a size that does, or pad the batch and pass a mask."
        )
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes and size != shape[0]:
        local = sharding.shard_shape(shape)[0]
        if local % size:
            raise InputError(
                f"virtual_batch_size={size} does not divide the {local} examples that each device "
                f"holds of x of type {jax.typeof(x)}. Use a size that does, or fewer shards."
            )
    return layout if shape[0] == 0 else layout._replace(virtual_batches=shape[0] // size)


def inference(shape: Shape, feature_axes: Axes) -> Geometry:
    return batch(shape, feature_axes)._replace(layer="batch_norm_inference", outputs=("y",))


def layer(
    name: str, denominator: Denominator, shape: Shape, reduction_axes: Axes, feature_axes: Axes
) -> Geometry:
    reduced = checks.axes("reduction_axes", reduction_axes, shape)
    return Geometry(name, denominator, reduced, checks.axes("feature_axes", feature_axes, shape))


def instance(shape: Shape, feature_axes: Axes) -> Geometry:
    features = checks.axes("feature_axes", feature_axes, shape)
    if 0 in features:
        raise InputError(
            "The channel axes cannot include the leading dimension as this is assumed to be the "
            f"batch axis. x has shape {shape} and feature_axes={feature_axes}: pass x[None] for "
            "one example."
        )
    return Geometry("instance_norm", "variance", checks.other_axes(shape, (0, *features)), features)


def group(
    shape: Shape,
    count: int | None,
    feature_axis: int,
    reduction_axes: Axes | None,
    size: int | None = None,
) -> Geometry:
    (channel,) = checks.axes("feature_axis", checks.integer("feature_axis", feature_axis), shape)
    count = group_count(shape[channel], count, size, f" (axis {channel} of x of shape {shape})")
    if reduction_axes is None:
        reduction_axes = sorted({*range(1, len(shape)), channel})
    reduced = checks.axes("reduction_axes", reduction_axes, shape)
    if channel not in reduced:
        raise InputError(
            f"reduction_axes={reduction_axes} must include the channel axis, which is axis "
            f"{channel} of x of shape {shape}. Add it, or set feature_axis."
        )
    return Geometry("group_norm", "variance", reduced, (channel,), groups=count)


def group_count(channels: int, count: int | None, size: int | None, where: str = "") -> int:
    """The number of groups, given that or their size."""
    if (count is None) == (size is None):
        raise InputError(
            f"exactly one of num_groups and group_size must be set, but they are {count} and "
            f"{size}. To use group_size, pass num_groups=None."
        )
    name, value = ("num_groups", count) if size is None else ("group_size", size)
    value = checks.integer(name, value)
    if value <= 0 or channels % value:
        divisors = [k for k in range(1, min(channels, 64) + 1) if channels % k == 0]
        raise InputError(
            f"{name}={value} does not divide the {channels} channels{where}. Use one of "
            f"{divisors}, or set feature_axis if the channels are on another axis."
        )
    return value if size is None else channels // value
