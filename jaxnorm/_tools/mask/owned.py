"""What counts as a norm's parameter, in linen and in NNX."""

import warnings
from types import ModuleType

import jax

_KINDS = ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm", "WeightNorm")


def norm_classes(library: ModuleType) -> tuple[type, ...]:
    """Flax's norms that have parameters. Ours derive from them."""
    return tuple(getattr(library, kind) for kind in _KINDS)


def is_own(name: object) -> bool:
    """Whether a parameter that a norm holds is its own. `ConvBatchNorm` holds a kernel too."""
    return name != "kernel"


def warn_if_empty(mask: object) -> None:
    if not any(jax.tree.leaves(mask)):
        warnings.warn(
            "norm_mask: no parameter belongs to a norm. It knows Flax's norms, jaxnorm's and their "
            "subclasses, but not one that is written in jax.numpy.",
            stacklevel=3,
        )
