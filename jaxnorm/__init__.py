"""Normalization layers for JAX and Flax."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxnorm._dispatch.choice import Choice
from jaxnorm._dispatch.report import which_implementation
from jaxnorm._functions.batch import batch_norm, batch_norm_inference, moments, normalize
from jaxnorm._functions.call import Moments
from jaxnorm._functions.group import group_norm, instance_norm, l2_normalize
from jaxnorm._functions.layer import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxnorm._linen.batch import BatchNorm, ConditionalBatchNorm, ConvBatchNorm
from jaxnorm._linen.norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm._linen.weights import SpectralNorm, WeightNorm

if TYPE_CHECKING:
    from jaxnorm import nnx as nnx
    from jaxnorm import testing as testing

__all__ = [
    "BatchNorm",
    "Choice",
    "ConditionalBatchNorm",
    "ConvBatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Moments",
    "RMSNorm",
    "SpectralNorm",
    "WeightNorm",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_inference",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "moments",
    "normalize",
    "rms_norm",
    "which_implementation",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the subpackages on first use, so that linen users do not pay for NNX."""
    if name in ("nnx", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
