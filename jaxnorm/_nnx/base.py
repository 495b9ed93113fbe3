"""What the NNX modules have in common."""

import math
from contextlib import AbstractContextManager
from typing import Any

from flax import nnx
from flax.nnx.nn import dtypes

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._functions import activation as activations
from jaxnorm._functions.call import Geometry
from jaxnorm._layers import norm as common
from jaxnorm._maths.problem import Implementation


def error_context(module: nnx.Module) -> AbstractContextManager[None]:
    return checks.error_context(type(module).__name__)


class Extras(nnx.Module):
    """Adds our keywords to the constructor of the Flax class that follows it among the bases."""

    def __init__(
        self,
        num_features: int,
        *args: Any,
        activation: activations.ActivationLike = None,
        zero_centered_scale: bool = False,
        implementation: Implementation | None = None,
        **flax_arguments: Any,
    ) -> None:
        super().__init__(num_features, *args, **flax_arguments)  # type: ignore[call-arg]
        if zero_centered_scale and (scale := getattr(self, "scale", None)) is not None:
            scale.set_value(common.initial_offset(scale[...]))
        with error_context(self):
            activations.parse(activation)
            self.implementation = checks.implementation(implementation)
        self.activation = activation
        self.zero_centered_scale = zero_centered_scale


def read(module: Any, x: Any, *names: str) -> dict[str, Any]:
    """x and the named variables' values, after a `promote_dtype` of the user's own.

    Flax's default would round them all to `dtype` before any arithmetic.
    """
    variables = (getattr(module, name, None) for name in names)
    values = (x, *(None if variable is None else variable[...] for variable in variables))
    if module.promote_dtype is not dtypes.promote_dtype:
        values = module.promote_dtype(values, dtype=module.dtype)
    return dict(zip(("x", *names), values, strict=True))


def unflatten(value: Any, layout: Geometry, shape: Shape) -> Any:
    """NNX keeps all of a variable's features on its last axis, however many x spreads them over."""
    if value is None:
        return None
    features = common.feature_shape(layout, shape)
    if value.shape[-1] != math.prod(features):
        raise InputError(
            f"num_features={value.shape[-1]}, but x of shape {shape} has {math.prod(features)} "
            f"features along axes {layout.features}. Set num_features, or the axis of the features."
        )
    return value if len(features) == 1 else value.reshape(*value.shape[:-1], *features)
