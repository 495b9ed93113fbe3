"""The slots of a layer under weight or spectral norm.

PyTorch has two forms of each, a hook and a parametrization, with different keys.
"""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxnorm._common.checks import Shape
from jaxnorm._tools.pytorch.slots import Convert, Layer, Misfit, Slot
from jaxnorm._tools.pytorch.tensors import kernel_layout
from jaxnorm._tools.trees import Leaf, Path

# The two forms' names for each part of a parameter, where {} is the parameter's name.
_NAMES = {
    "direction": ("{}_v", "parametrizations.{}.original1"),
    "scale": ("{}_g", "parametrizations.{}.original0"),
    "original": ("{}_orig", "parametrizations.{}.original"),
    "u": ("{}_u", "parametrizations.{}.0._u"),
    "v": ("{}_v", "parametrizations.{}.0._v"),
}
ENDINGS = ("weight_g", "weight_v", "weight_u", ".original0", ".original1", "._u", "._v")
"""A state with such a key holds a weight or spectral norm."""

_PARAMETERS = {"kernel": "weight", "embedding": "weight", "bias": "bias"}


class Parameter(NamedTuple):
    """A parameter of the wrapped layer."""

    inner: Path
    """Its path inside that layer."""
    paths: dict[str, Path]
    """The path of its "value", and of the "scale", or "u" and "sigma", that the wrapper adds."""
    feature_axes: tuple[int, ...] | None = None
    """Those of its weight norm, if they are known."""
    transposed: bool = True
    """False for the kernel of a `ConvTranspose` without `transpose_kernel`."""
    spectrum_of_inputs: bool = False
    """True for the kernel of a `ConvTranspose` whose spectral norm has the default axis."""


def layers(path: Path, parameters: list[Parameter], arrays: Mapping[Path, Leaf]) -> list[Layer]:
    """Each layer inside the wrapper at this path that has a normalized parameter."""
    groups = collections.defaultdict(list)
    for parameter in parameters:
        groups[parameter.inner[:-1]].append(parameter)
    return [
        Layer(
            (*path, *inner),
            {at: slot for member in group for at, slot in _slots(member, arrays).items()},
            # Each call computes v afresh from u.
            tuple(name for member in group for name in _names(member, "v") if "u" in member.paths),
            has_children=len(groups) > 1,
            is_wrapper=True,
        )
        for inner, group in groups.items()
        if any(len(member.paths) > 1 for member in group)
    ]


def _names(parameter: Parameter, part: str | None) -> tuple[str, ...]:
    name = _PARAMETERS.get(ours := str(parameter.inner[-1]), ours)
    return (name,) if part is None else tuple(form.format(name) for form in _NAMES[part])


def _slots(parameter: Parameter, arrays: Mapping[Path, Leaf]) -> dict[Path, Slot]:
    paths = parameter.paths
    part = "direction" if "scale" in paths else "original" if "u" in paths else None
    recipes: dict[str, tuple[tuple[str, ...], Convert]] = {
        "value": (_names(parameter, part), functools.partial(_value, parameter)),
        "scale": (_names(parameter, "scale"), functools.partial(_scale, parameter)),
        "u": (_names(parameter, "u"), _u),
        "sigma": ((), _u),  # Only a record of the last update, which PyTorch does not keep.
    }
    return {
        paths[role]: Slot(arrays[paths[role]], *recipe, initial=1 if role == "sigma" else None)
        for role, recipe in recipes.items()
        if role in paths
    }


def _value(parameter: Parameter, value: np.ndarray, shape: Shape) -> np.ndarray:
    if parameter.inner[-1] != "kernel" or value.ndim < 2:
        return value
    kernel = kernel_layout(value)
    swapped = kernel.ndim > 2 and kernel.shape != shape == kernel.swapaxes(-1, -2).shape
    if swapped or not parameter.transposed:
        raise Misfit("is a transposed convolution's. Build that with transpose_kernel=True")
    # For any other kernel, the length of u shows whether the axis is right.
    if parameter.spectrum_of_inputs and kernel.shape[-1] == kernel.shape[-2]:
        raise Misfit(
            "is a transposed convolution's, whose spectral norm PyTorch takes along the outputs. "
            "Give jaxnorm's SpectralNorm feature_axis=-2 for a transposed convolution, or "
            f"feature_axis={kernel.ndim - 1} if PyTorch was given dim=0"
        )
    return kernel


def _scale(parameter: Parameter, value: np.ndarray, shape: Shape) -> np.ndarray:
    """PyTorch's g has the kernel's rank, and a length of 1 along the axes of its norm."""
    if parameter.inner[-1] == "kernel" and value.ndim > 1:
        value = kernel_layout(value)
    theirs = tuple(axis - value.ndim for axis, size in enumerate(value.shape) if size > 1)
    same_axes = parameter.feature_axes is None or all(
        axis in parameter.feature_axes or axis + value.ndim in parameter.feature_axes
        for axis in theirs
    )
    if value.size != np.prod(shape) or not same_axes:
        raise Misfit(f"needs a WeightNorm with feature_axes={theirs or None}")
    return value.reshape(shape)


def _u(value: np.ndarray, shape: Shape) -> np.ndarray:
    if value.size != np.prod(shape):
        raise Misfit(
            f"has {value.size} elements, but the layer's u has {np.prod(shape)}. Set the "
            "feature_axis of SpectralNorm to the kernel's axis of that length, which is -2 for a "
            "transposed convolution"
        )
    return value.reshape(shape)
