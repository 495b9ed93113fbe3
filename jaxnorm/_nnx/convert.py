"""Putting our layers in the place of Flax's."""

import functools
from typing import Any, TypeVar

from flax import nnx
from flax.nnx.nn import normalization

from jaxnorm._common import checks
from jaxnorm._maths.problem import Implementation
from jaxnorm._nnx import batch as _batch
from jaxnorm._nnx import norms as _norms
from jaxnorm._nnx import weights as _weights

Model = TypeVar("Model")

_OURS: dict[Any, Any] = {
    getattr(normalization, ours.__name__).__call__: ours
    for ours in (
        _batch.BatchNorm,
        _norms.LayerNorm,
        _norms.RMSNorm,
        _norms.GroupNorm,
        _norms.InstanceNorm,
        _weights.WeightNorm,
        _weights.SpectralNorm,
    )
}


def modules(model: Any) -> dict[tuple[Any, ...], Any]:
    """Each module of the model once, by its path."""
    found = dict(nnx.iter_modules(model, graph=True))
    if not found:
        raise checks.InputTypeError(
            f"the model must be an nnx.Module or hold some, but is a {type(model).__name__}. The "
            "functions for linen are in jaxnorm, not jaxnorm.nnx."
        )
    return found


def copy(model: Model) -> Model:
    """New modules and variables, shared as the old ones are, around the same arrays."""
    modules(model)
    return nnx.clone(model, graph=True)


@functools.cache
def _added_attributes(ours: Any) -> dict[str, Any]:
    """What our constructor sets by default, and Flax's does not."""
    theirs = getattr(normalization, ours.__name__)
    argument = nnx.Module() if ours in (_weights.WeightNorm, _weights.SpectralNorm) else 32
    mine, known = (vars(kind(argument, rngs=nnx.Rngs(0))) for kind in (ours, theirs))
    return {name: value for name, value in mine.items() if name not in known}


@functools.cache
def _class_for(kind: type, ours: type) -> type:
    """Ours, under whatever a user's subclass adds."""
    if issubclass(ours, kind):
        return ours
    return type(kind.__name__, (kind, ours), {"__module__": kind.__module__})


def become(layer: Any, kind: type, **attributes: Any) -> None:
    """The object stays, so that every reference to it, in any container, sees the change."""
    object.__setattr__(layer, "__class__", kind)
    for name, value in attributes.items():
        setattr(layer, name, value)


def make_ours(layer: Any) -> bool:
    """Turns one of Flax's norms into ours, in place, and says whether it was one."""
    ours = _OURS.get(type(layer).__call__)
    # A subclass's own `activation`, say, means something else.
    if ours is None or any(hasattr(layer, name) for name in _added_attributes(ours)):
        return False
    become(layer, _class_for(layer.__class__, ours), **_added_attributes(ours))
    if ours is _weights.WeightNorm and layer.scales is not None:
        layer.scales = {
            path: scale if isinstance(scale, nnx.Variable) else nnx.Param(scale)
            for path, scale in layer.scales.items()
        }
    return True


def convert(model: Model, *, implementation: Implementation | None = None) -> Model:
    """A copy of the model with jaxnorm's layers in the place of Flax's seven norms.

    Values, modes, metadata and the sharing of layers and variables are kept, and no array is
    copied. The model may be a bare layer. A subclass is left alone if it has a `__call__` of its
    own, or an attribute named like one of our options.

    Args:
        model: An NNX module. It is not changed.
        implementation: As in `jaxnorm.batch_norm`, for every converted layer.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
        >>> import jaxnorm
        >>> isinstance(convert(model).layers[1], jaxnorm.nnx.LayerNorm)
        True
    """
    with checks.error_context("convert"):
        checks.implementation(implementation)
        model = copy(model)
    for layer in modules(model).values():
        if make_ours(layer):
            layer.implementation = implementation
    return model
