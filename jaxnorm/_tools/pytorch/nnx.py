"""PyTorch's norms and their weights, for NNX."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxnorm._common import checks
from jaxnorm._nnx import batch, convert, norms
from jaxnorm._tools.pytorch import state_dict
from jaxnorm._tools.pytorch.layers import equivalent, statistics_dtype
from jaxnorm._tools.pytorch.tensors import KEYS
from jaxnorm._tools.trees import Path

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_WRAPPERS = (nnx.WeightNorm, nnx.SpectralNorm)


def _describe(path: Path, layer: nnx.Module) -> state_dict.Norm:
    variables = {name: getattr(layer, name, None) for name in KEYS}
    return state_dict.Norm(
        path,
        {name: v.get_value() for name, v in variables.items() if isinstance(v, nnx.Variable)},
        bool(getattr(layer, "zero_centered_scale", False)),
        np.size(getattr(layer, "feature_axes", -1)),
        has_children=len(convert.modules(layer)) > 1,
    )


def load_torch(
    model: nnx.Module,
    state: Mapping[str, object],
    prefix: str = "",
    *,
    rename: state_dict.Rename = None,
    weights: state_dict.Weights = None,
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
        layers = convert.modules(model)
        found = [
            _describe(path, layer) for path, layer in layers.items() if isinstance(layer, _NORMS)
        ]
        wrappers = [path for path, layer in layers.items() if isinstance(layer, _WRAPPERS)]
        loaded = state_dict.read(found, wrappers, state, prefix, rename, weights)
    for norm, values in zip(found, loaded, strict=True):
        for name, value in values.items():
            getattr(layers[norm.path], name).set_value(value)


def from_torch(layer: object, **options: object) -> Any:
    """`jaxnorm.from_torch` for NNX: the channels-last layer, with its weights and in its mode.

    Example:
        >>> import torch
        >>> layer = from_torch(torch.nn.BatchNorm2d(8, momentum=0.25), activation="relu")
        >>> layer.momentum, layer.use_running_average
        (0.75, False)
    """
    with checks.error_context("from_torch"):
        name, features, options, state = equivalent(layer, options)
        kind = getattr(batch if name == "BatchNorm" else norms, name)
        ours = kind(math.prod(features), **{"rngs": nnx.Rngs(0)} | options)
        for _, variable in nnx.to_flat_state(nnx.state(ours, nnx.BatchStat)):
            variable.set_value(variable[...].astype(statistics_dtype(ours.param_dtype)))
        load_torch(ours, state, weights="gain")
    return ours
