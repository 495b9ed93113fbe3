"""The layers for Flax NNX."""

import sys

from jaxnorm._nnx.batch import BatchNorm, ConditionalBatchNorm, ConvBatchNorm
from jaxnorm._nnx.convert import convert
from jaxnorm._nnx.norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm._nnx.stream import RunningNorm
from jaxnorm._nnx.weights import SpectralNorm, WeightNorm
from jaxnorm._tools.fold.nnx import FoldedBatchNorm, fold
from jaxnorm._tools.fuse.nnx import fuse
from jaxnorm._tools.mask.nnx import norm_mask
from jaxnorm._tools.pytorch.nnx import from_torch, load_torch
from jaxnorm._tools.statistics.nnx import diagnose, recalibrate

__all__ = [
    "BatchNorm",
    "ConditionalBatchNorm",
    "ConvBatchNorm",
    "FoldedBatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "RunningNorm",
    "SpectralNorm",
    "WeightNorm",
    "convert",
    "diagnose",
    "fold",
    "from_torch",
    "fuse",
    "load_torch",
    "norm_mask",
    "recalibrate",
]

# Pickles from release 0.1.0 name the classes by the modules that held them then.
sys.modules.update(
    (f"{__name__}.{old}", sys.modules[__name__])
    for old in ("_batch", "_fold", "_norms", "_weights")
)
