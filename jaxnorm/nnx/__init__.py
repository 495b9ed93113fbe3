"""The layers for Flax NNX."""

from jaxnorm.nnx._batch import BatchNorm, ConditionalBatchNorm, ConvBatchNorm
from jaxnorm.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.nnx._weights import SpectralNorm, WeightNorm

__all__ = [
    "BatchNorm",
    "ConditionalBatchNorm",
    "ConvBatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "SpectralNorm",
    "WeightNorm",
]
