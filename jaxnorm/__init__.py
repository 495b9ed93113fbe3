"""Normalization layers for JAX and Flax."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxnorm._backends.numba import load_kernels
from jaxnorm._dispatch.choice import Choice
from jaxnorm._dispatch.report import which_implementation
from jaxnorm._functions.batch import batch_norm, batch_norm_inference, moments, normalize
from jaxnorm._functions.call import Moments
from jaxnorm._functions.fold import fold_batch_norm
from jaxnorm._functions.group import group_norm, instance_norm, l2_normalize
from jaxnorm._functions.implementation import use_implementation
from jaxnorm._functions.layer import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxnorm._functions.merge import merge_moments
from jaxnorm._linen.batch import BatchNorm, ConditionalBatchNorm, ConvBatchNorm
from jaxnorm._linen.intercept import intercept
from jaxnorm._linen.norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm._linen.stream import RunningNorm
from jaxnorm._linen.weights import SpectralNorm, WeightNorm
from jaxnorm._tools.fold.linen import fold
from jaxnorm._tools.fuse.core import fuse
from jaxnorm._tools.mask.linen import norm_mask
from jaxnorm._tools.pytorch.linen import from_torch, load_torch
from jaxnorm._tools.pytorch.tensors import conv_kernel_from_torch, dense_kernel_from_torch
from jaxnorm._tools.statistics.diagnosis import Diagnosis
from jaxnorm._tools.statistics.linen import diagnose, recalibrate

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxnorm import nnx as nnx
    from jaxnorm import testing as testing
else:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> ModuleType:
        """Imports the subpackages on first use, so that linen users do not pay for NNX."""
        if name in ("nnx", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "BatchNorm",
    "Choice",
    "ConditionalBatchNorm",
    "ConvBatchNorm",
    "Diagnosis",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Moments",
    "RMSNorm",
    "RunningNorm",
    "SpectralNorm",
    "WeightNorm",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_inference",
    "conv_kernel_from_torch",
    "dense_kernel_from_torch",
    "diagnose",
    "fold",
    "fold_batch_norm",
    "from_torch",
    "fuse",
    "group_norm",
    "instance_norm",
    "intercept",
    "l2_normalize",
    "layer_norm",
    "load_kernels",
    "load_torch",
    "merge_moments",
    "moments",
    "norm_mask",
    "normalize",
    "recalibrate",
    "rms_norm",
    "use_implementation",
    "which_implementation",
]
