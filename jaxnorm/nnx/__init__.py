"""The layers for Flax NNX."""

import jax

try:
    import flax.nnx  # noqa: F401
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"jaxnorm.nnx needs Flax's NNX, which fails to import with jax {jax.__version__}. Install "
        "jaxnorm with its nnx extra, jaxnorm[nnx], which picks a jax that NNX supports. In a "
        'clone: pip install ".[nnx]". The linen layers and the functions work without it.'
    ) from error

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
