"""The layers for Flax NNX."""

from jaxnorm.nnx._batch import BatchNorm, ConditionalBatchNorm, ConvBatchNorm
from jaxnorm.nnx._convert import convert
from jaxnorm.nnx._fold import FoldedBatchNorm, fold
from jaxnorm.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.nnx._pytorch import from_torch, load_torch
from jaxnorm.nnx._statistics import diagnose, recalibrate
from jaxnorm.nnx._weights import SpectralNorm, WeightNorm

__all__ = [
    "BatchNorm",
    "ConditionalBatchNorm",
    "ConvBatchNorm",
    "FoldedBatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "SpectralNorm",
    "WeightNorm",
    "convert",
    "diagnose",
    "fold",
    "from_torch",
    "load_torch",
    "recalibrate",
]
