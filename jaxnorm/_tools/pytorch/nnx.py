"""PyTorch's norms and their weights, for NNX."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxnorm._common import checks
from jaxnorm._nnx import batch as _batch
from jaxnorm._nnx import convert as _convert
from jaxnorm._nnx import norms as _norms
from jaxnorm._tools.pytorch import layers as pytorch
from jaxnorm._tools.pytorch import state_dict

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_WRAPPERS = (nnx.WeightNorm, nnx.SpectralNorm)


def _slot(path: Any, layer: Any) -> state_dict.Slot:
    variables = {name: getattr(layer, name, None) for name in pytorch.KEYS}
    return state_dict.Slot(
        path,
        {name: v.get_value() for name, v in variables.items() if isinstance(v, nnx.Variable)},
        bool(getattr(layer, "zero_centered_scale", False)),
        np.size(getattr(layer, "feature_axes", -1)),
        has_children=len(_convert.modules(layer)) > 1,
    )


def load_torch(
    model: nnx.Module,
    state: Mapping[str, Any],
    prefix: str = "",
    *,
    rename: state_dict.Rename = None,
    weights: state_dict.Weights = None,
) -> None:
    """Fills every norm of the model, ours or Flax's, from a PyTorch state dict, in place.

    The arguments are those of `jaxnorm.load_torch`, but each layer knows whether its scale is
    zero-centred. The model may be a bare layer, or abstract. After an error it is unchanged.

    Example:
        >>> layer = _norms.RMSNorm(2, rngs=nnx.Rngs(0))
        >>> load_torch(layer, {"final.weight": np.array([2.0, 3.0])}, "final")
        >>> print(layer.scale[...])
        [2. 3.]
    """
    with checks.error_context("load_torch"):
        layers = _convert.modules(model)
        slots = [_slot(path, layer) for path, layer in layers.items() if isinstance(layer, _NORMS)]
        wrappers = [path for path, layer in layers.items() if isinstance(layer, _WRAPPERS)]
        loaded = state_dict.read(slots, wrappers, state, prefix, rename, weights)
    for slot, values in zip(slots, loaded, strict=True):
        for name, value in values.items():
            getattr(layers[slot.path], name).set_value(value)


def from_torch(layer: Any, **options: Any) -> Any:
    """`jaxnorm.from_torch` for NNX: the channels-last layer, with its weights and in its mode.

    Example:
        >>> import torch
        >>> layer = from_torch(torch.nn.BatchNorm2d(8, momentum=0.25), activation="relu")
        >>> layer.momentum, layer.use_running_average
        (0.75, False)
    """
    with checks.error_context("from_torch"):
        name, features, options, state = pytorch.equivalent(layer, options)
        kind = getattr(_batch if name == "BatchNorm" else _norms, name)
        ours = kind(math.prod(features), **{"rngs": nnx.Rngs(0)} | options)
        for _, variable in nnx.to_flat_state(nnx.state(ours, nnx.BatchStat)):
            variable.set_value(variable[...].astype(pytorch.statistics_dtype(ours)))
        load_torch(ours, state, weights="gain")
    return ours
