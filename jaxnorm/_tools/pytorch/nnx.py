"""PyTorch's norms and their weights, for NNX."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxnorm._common import checks
from jaxnorm._nnx import batch, convert, norms
from jaxnorm._nnx.weights import wrapped_parameters
from jaxnorm._tools import trees
from jaxnorm._tools.pytorch import slots, state_dict, wrappers
from jaxnorm._tools.pytorch.layers import equivalent, statistics_dtype
from jaxnorm._tools.pytorch.tensors import KEYS
from jaxnorm._tools.trees import Path

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_WRAPPERS = (nnx.WeightNorm, nnx.SpectralNorm)


def _norm(
    path: Path, layer: nnx.Module, weights: slots.Weights, variables: dict[Path, nnx.Variable]
) -> slots.Layer:
    """Describes a norm, and adds what it has to `variables`."""
    attributes = {(*path, name): getattr(layer, name, None) for name in KEYS}
    own = {at: value for at, value in attributes.items() if isinstance(value, nnx.Variable)}
    variables |= own
    return slots.norm(
        path,
        {at: variable.get_value() for at, variable in own.items()},
        weights,
        zero_centered_scale=bool(getattr(layer, "zero_centered_scale", False)),
        has_children=len(convert.modules(layer)) > 1,
        feature_rank=np.size(getattr(layer, "feature_axes", -1)),
    )


def _wrapped(
    path: Path, wrapper: nnx.WeightNorm | nnx.SpectralNorm, variables: dict[Path, nnx.Variable]
) -> list[slots.Layer]:
    """Describes the layers inside a wrapper, and adds what they have to `variables`."""
    added, axes, has_default_axis = {}, None, False
    if isinstance(wrapper, nnx.SpectralNorm):
        added, has_default_axis = wrapper.batch_stats, getattr(wrapper, "feature_axis", -1) == -1
    elif wrapper.scales is not None:
        added = {(*inner, "scale"): scale for inner, scale in wrapper.scales.items()}
        axes = tuple(np.ravel(wrapper.feature_axes).tolist())
    inside, parameters = convert.modules(wrapper.layer_instance), []
    for inner, variable in wrapped_parameters(wrapper).items():
        own = {"value": variable} | {at[-1]: added[at] for at in added if at[:-1] == inner}
        paths = {role: (*path, *inner, role) for role in own}
        variables |= {paths[role]: own[role] for role in own}
        owner = inside.get(inner[:-1])
        transposed = getattr(owner, "transpose_kernel", True)
        of_inputs = has_default_axis and isinstance(owner, nnx.ConvTranspose)
        parameters.append(wrappers.Parameter(inner, paths, axes, transposed, of_inputs))
    return wrappers.layers(path, parameters, trees.arrays_in(variables))


def load_torch(
    model: nnx.Module,
    state: Mapping[str, object],
    prefix: str = "",
    *,
    rename: state_dict.Rename = None,
    weights: slots.Weights = None,
    stack_axis: int = 0,
) -> None:
    """Fills every norm of the model, ours or Flax's, from a PyTorch state dict, in place.

    The arguments are those of `jaxnorm.load_torch`, but each layer knows whether its scale is
    zero-centred. The model may be a bare layer, or abstract. After an error it is unchanged.

    Example:
        >>> layer = norms.RMSNorm(2, rngs=nnx.Rngs(0))
        >>> load_torch(layer, {"final.weight": np.array([2.0, 3.0])}, "final")
        >>> print(layer.scale[...])
        [2. 3.]
    """
    with checks.error_context("load_torch"):
        variables: dict[Path, nnx.Variable] = {}
        found = []
        for path, layer in convert.modules(model).items():
            if isinstance(layer, _NORMS):
                found.append(_norm(path, layer, weights, variables))
            elif isinstance(layer, _WRAPPERS):
                found += _wrapped(path, layer, variables)
        loaded = state_dict.read(found, state, prefix, rename, stack_axis)
    for path, value in loaded.items():
        variables[path].set_value(value)


def from_torch(layer: object, **options: object) -> Any:
    """`jaxnorm.from_torch` for NNX: the channels-last layer, with its weights and in its mode.

    Example:
        >>> import torch
        >>> layer = from_torch(torch.nn.BatchNorm2d(8, momentum=0.25), activation="relu")
        >>> layer.momentum, layer.use_running_average
        (0.75, False)
    """
    with checks.error_context("from_torch"):
        name, features, options, state, weights = equivalent(layer, options)
        kind = getattr(batch if name == "BatchNorm" else norms, name)
        ours = kind(math.prod(features), **{"rngs": nnx.Rngs(0)} | options)
        for _, variable in nnx.to_flat_state(nnx.state(ours, nnx.BatchStat)):
            variable.set_value(variable[...].astype(statistics_dtype(ours.param_dtype)))
        load_torch(ours, state, weights=weights)
    return ours
