"""The norms that a class of unknown code may turn out to be."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxnorm._common.checks import Axes, Shape

_ACTIVATIONS = (None, "relu", "relu6", "silu")


class Form(NamedTuple):
    """One of our layers, with channels last."""

    class_name: str
    features: Shape
    geometry: dict[str, Any]
    """The keywords that say which axes it reduces."""
    zero_centered_scale: bool = False
    activation: str | None = None
    epsilon: float = 1.0
    fixed_parameters: bool = False
    trains: bool = False
    """Whether it is a batch norm that uses the batch's statistics in training."""

    def options(self) -> dict[str, object]:
        names = ("zero_centered_scale", "activation", "epsilon", "fixed_parameters")
        given = {name: value for name in names if (value := getattr(self, name))}
        return self.geometry | given | {"epsilon": self.epsilon}

    def apply(self, x: Any, state: Mapping[str, Any], training: bool) -> Any:
        """Its output for float64 tensors, by PyTorch's functions, which need no compiling."""
        functional, first = sys.modules["torch"].nn.functional, x.movedim(-1, 1)
        epsilon = max(self.epsilon, sys.float_info.min)  # PyTorch's batch norm refuses 0.
        if self.class_name in ("LayerNorm", "RMSNorm"):
            function = (
                functional.rms_norm if self.class_name == "RMSNorm" else functional.layer_norm
            )
            rank = np.size(self.geometry["reduction_axes"])
            y = function(x, x.shape[-rank:], eps=epsilon)
        elif self.class_name == "BatchNorm":
            statistics = state.get("running_mean"), state.get("running_var")
            if uses_batch := self.trains and (training or "running_mean" not in state):
                statistics = None, None
            y = functional.batch_norm(first, *statistics, training=uses_batch, eps=epsilon)
            y = y.movedim(1, -1)
        else:
            groups = self.geometry.get("num_groups", x.shape[-1])
            y = functional.group_norm(first, groups, eps=epsilon).movedim(1, -1)
        y = y * (state.get("weight", 1) + int(self.zero_centered_scale)) + state.get("bias", 0)
        return y if self.activation is None else getattr(functional, self.activation)(y)


def trailing_axes(features: Shape) -> Axes:
    return -1 if len(features) == 1 else tuple(range(-len(features), 0))


def candidates(
    features: Shape, roles: Mapping[str, str], rank: int, groups: int | None, is_batch_norm: bool
) -> Iterator[Form]:
    """The forms with such weights, for an input of this rank. The most common come first."""
    axes, bases = trailing_axes(features), []
    if is_batch_norm:
        bases.append(Form("BatchNorm", features, {}, trains=True))
    if "running_mean" in roles:
        bases.append(Form("BatchNorm", features, {}))
    elif not is_batch_norm:
        # A QK-norm may have a scale for each head, and reduce only the last axis.
        for reduced in dict.fromkeys((axes, -1)):
            geometry = {"reduction_axes": reduced, "feature_axes": axes}
            bases.append(Form("LayerNorm", features, geometry))
            if "bias" not in roles:
                bases.append(Form("RMSNorm", features, geometry))
        if len(features) == 1 and rank > 2:
            bases.append(Form("InstanceNorm", features, {}))
            if groups and features[0] % groups == 0:
                bases.append(Form("GroupNorm", features, {"num_groups": groups}))
    offsets = (False, True) if "weight" in roles else (False,)
    for activation, offset, base in itertools.product(_ACTIVATIONS, offsets, bases):
        yield base._replace(zero_centered_scale=offset, activation=activation)
