"""Putting our layers in the place of Flax's."""

import functools
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import normalization
from flax.typing import PathParts

from jaxnorm._common import checks
from jaxnorm._layers import overrides
from jaxnorm._maths.problem import Implementation
from jaxnorm._nnx import batch, norms, weights

_OURS: dict[object, type[nnx.Module]] = {
    getattr(normalization, ours.__name__).__call__: ours
    for ours in (
        batch.BatchNorm,
        norms.LayerNorm,
        norms.RMSNorm,
        norms.GroupNorm,
        norms.InstanceNorm,
        weights.WeightNorm,
        weights.SpectralNorm,
    )
}
"""Our class, by the `__call__` of the Flax class that it replaces."""


def modules(model: Any) -> dict[PathParts, nnx.Module]:
    """Each module of the model once, by its path."""
    found = dict(nnx.iter_modules(model, graph=True))
    if not found:
        raise checks.InputTypeError(
            f"the model must be an nnx.Module or hold some, but is a {type(model).__name__}. The "
            "functions for linen are in jaxnorm, not jaxnorm.nnx."
        )
    return found


def copy[Model](model: Model) -> Model:
    """Copies the modules and variables, but not the arrays. What was shared stays shared."""
    modules(model)  # Raises for anything but an NNX model.
    return nnx.clone(model, graph=True)


@functools.cache
def _added_attributes(ours: type) -> dict[str, object]:
    """The attributes that our constructor sets and Flax's does not, with their defaults."""
    theirs = getattr(normalization, ours.__name__)
    argument = nnx.Module() if ours in (weights.WeightNorm, weights.SpectralNorm) else 32
    mine, known = (vars(kind(argument, rngs=nnx.Rngs(0))) for kind in (ours, theirs))
    return {name: value for name, value in mine.items() if name not in known}


@functools.cache
def _class_for(kind: type, ours: type) -> type:
    """Our class, or for a user's subclass of Flax's, a class that derives from both."""
    if issubclass(ours, kind):
        return ours

    def reduce(layer: nnx.Module) -> tuple[object, ...]:
        return _blank, (kind, ours), layer.__getstate__()

    return type(kind.__name__, (kind, ours), {"__module__": kind.__module__, "__reduce__": reduce})


def _blank(kind: type, ours: type) -> object:
    """For pickle, which cannot find the derived class by its name. Pickles name this function."""
    return object.__new__(_class_for(kind, ours))


def change_class(layer: nnx.Module, kind: type, **attributes: object) -> None:
    """Changes the layer's class in place, so that every reference to it sees the change."""
    object.__setattr__(layer, "__class__", kind)
    for name, value in attributes.items():
        setattr(layer, name, value)


def make_ours(layer: nnx.Module, implementation: Implementation | None = None) -> bool:
    """Turns one of Flax's norms into ours, in place, and says whether it was one."""
    ours = _OURS.get(type(layer).__call__)
    # If a subclass has an attribute named like one of our options, it has another meaning.
    if ours is None or any(hasattr(layer, name) for name in _added_attributes(ours)):
        return False
    attributes = _added_attributes(ours) | {"implementation": implementation}
    change_class(layer, _class_for(layer.__class__, ours), **attributes)
    return True


def converted[Model](model: Model, implementation: Implementation | None = None) -> Model:
    """`convert`, with no options and no warning."""
    model = copy(model)
    for layer in modules(model).values():
        make_ours(layer, implementation)
    return model


def _override(layer: batch.BatchNorm, options: dict[str, object]) -> None:
    for name, value in options.items():
        setattr(layer, name, value)
    settings = overrides.check_layer(layer, hasattr(layer, "mean"))
    if settings.counts_updates and not hasattr(layer, "count"):
        # The mean's shape, as a stack of layers has more axes than the features'.
        layer.count = nnx.BatchStat(jnp.zeros(layer.mean.shape, jnp.float32))


def convert[Model](
    model: Model,
    *,
    implementation: Implementation | None = None,
    **options: Unpack[overrides.Overrides],
) -> Model:
    """A copy of the model with jaxnorm's layers in the place of Flax's seven norms.

    Values, modes, metadata and the sharing of layers and variables are kept, and no array is
    copied. The model may be a bare layer. A subclass is left alone if it has a `__call__` of its
    own, or an attribute named like one of our options. If there is nothing to convert, it warns.

    Args:
        model: An NNX module. It is not changed.
        implementation: As in `jaxnorm.batch_norm`, for every converted layer.
        **options: As in `jaxnorm.intercept`, for every batch norm, Flax's or ours. With `debias` or
            `momentum=None`, a layer that has no `count` gets one of 0.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
        >>> import jaxnorm
        >>> isinstance(convert(model).layers[1], jaxnorm.nnx.LayerNorm)
        True
    """
    with checks.error_context("convert"):
        checks.implementation(implementation)
        static, model = overrides.checked(options), converted(model, implementation)
        layers = modules(model)
        kinds = (batch.BatchNorm,) if static else tuple(_OURS.values())
        reached = {path: layer for path, layer in layers.items() if isinstance(layer, kinds)}
        for layer in reached.values():
            if static and isinstance(layer, batch.BatchNorm):
                _override(layer, static)
    missed = [
        "/".join(map(str, path)) or "the model"
        for path, layer in layers.items()
        if static and isinstance(layer, nnx.BatchNorm) and path not in reached
    ]
    if missed:
        overrides.warn_of_missed("convert", missed, stacklevel=2)
    elif not reached:
        overrides.warn_of_nothing("convert", bool(static), "linen, use intercept", stacklevel=2)
    return model
