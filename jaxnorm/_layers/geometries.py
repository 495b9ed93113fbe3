"""Each layer's `Geometry`: the axes that it reduces, and those along which its parameters lie."""

from jaxnorm._common.checks import Axes, Shape
from jaxnorm._functions import geometry
from jaxnorm._functions.call import Geometry as Geometry
from jaxnorm._functions.geometry import group as group
from jaxnorm._functions.geometry import group_count as group_count
from jaxnorm._functions.geometry import instance as instance


def batch(shape: Shape, axis: Axes) -> Geometry:
    return geometry.batch(shape, axis, "axis")


def layer(shape: Shape, reduction_axes: Axes, feature_axes: Axes) -> Geometry:
    return geometry.layer("layer_norm", "variance", shape, reduction_axes, feature_axes)


def rms(shape: Shape, reduction_axes: Axes, feature_axes: Axes) -> Geometry:
    return geometry.layer("rms_norm", "mean_square", shape, reduction_axes, feature_axes)


def feature_shape(layout: Geometry, shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in layout.features)
