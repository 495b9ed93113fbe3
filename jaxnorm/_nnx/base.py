"""What the NNX modules have in common."""

import math
from contextlib import AbstractContextManager
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import PromoteDtypeFn
from jax.typing import DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._layers import geometries, norm
from jaxnorm._layers.geometries import Geometry
from jaxnorm._layers.running import is_narrow
from jaxnorm._layers.settings import ActivationLike, NormOptions
from jaxnorm._maths.problem import Implementation


def error_context(module: nnx.Module) -> AbstractContextManager[None]:
    return checks.error_context(type(module).__name__)


class Extras(nnx.Module):
    """Adds our keywords to the constructor of the Flax class that follows it among the bases."""

    dtype: DTypeLike | None
    promote_dtype: PromoteDtypeFn

    def __init__(
        self,
        num_features: int,
        *args: object,
        activation: ActivationLike = None,
        zero_centered_scale: bool = False,
        implementation: Implementation | None = None,
        **flax_arguments: object,
    ) -> None:
        super().__init__(num_features, *args, **flax_arguments)  # type: ignore[call-arg]
        if zero_centered_scale and (scale := getattr(self, "scale", None)) is not None:
            scale.set_value(norm.initial_offset(scale[...]))
        with error_context(self):
            norm.check_options(NormOptions(activation=activation, implementation=implementation))
        self.implementation = implementation
        self.activation = activation
        self.zero_centered_scale = zero_centered_scale


def read(module: Extras, x: jax.Array, *names: str) -> tuple[jax.Array, dict[str, jax.Array]]:
    """x, and the values of those of the named variables that the module has.

    A custom `promote_dtype` is applied. Flax's default is not, as it would round them all to
    `dtype` before any arithmetic.
    """
    variables = (getattr(module, name, None) for name in names)
    arrays: tuple[Any, ...] = (x, *(None if v is None else v[...] for v in variables))
    if module.promote_dtype is not dtypes.promote_dtype:
        arrays = module.promote_dtype(arrays, dtype=module.dtype)
    x, *values = arrays
    return x, {name: value for name, value in zip(names, values, strict=True) if value is not None}


def store(module: nnx.Module, statistics: dict[str, jax.Array]) -> None:
    """Updates the running statistics of these names."""
    for name, value in statistics.items():
        variable = getattr(module, name)
        value = jax.lax.stop_gradient(value).reshape(variable.shape)
        if is_narrow(variable[...]):
            variable.set_value(value)  # Assigning to `[...]` would round it to the old dtype.
        else:
            variable[...] = value


def unflatten(value: jax.Array, layout: Geometry, shape: Shape) -> jax.Array:
    """Reshapes a variable's last axis, where NNX keeps all its features, to x's feature axes."""
    features = geometries.feature_shape(layout, shape)
    if value.shape[-1] != math.prod(features):
        raise InputError(
            f"num_features={value.shape[-1]}, but x of shape {shape} has {math.prod(features)} "
            f"features along axes {layout.features}. Set num_features, or the axis of the features."
        )
    return value if len(features) == 1 else value.reshape((*value.shape[:-1], *features))
