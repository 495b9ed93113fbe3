"""The options that `intercept` and `convert` set on every batch norm of a model."""

import warnings
from collections.abc import Collection, Mapping

from jax.typing import DTypeLike

from jaxnorm._common.checks import AxisName, Groups, InputError, InputTypeError
from jaxnorm._layers import batch
from jaxnorm._layers.settings import BatchKeywords, BatchSettings


class Overrides(BatchKeywords, total=False):
    """Those of BatchNorm's arguments that leave the meaning of its parameters as it is."""

    epsilon: float
    dtype: DTypeLike | None
    axis_name: AxisName
    axis_index_groups: Groups


def checked(options: Mapping[str, object]) -> dict[str, object]:
    """The options, with tuples for lists, as they become part of JAX's cache keys."""
    if unknown := sorted(options.keys() - Overrides.__annotations__.keys()):
        raise InputTypeError(
            f"{unknown[0]} cannot be set for a whole model. The options are "
            f"{', '.join(Overrides.__annotations__)}. For the running statistics in any mode, pass "
            "frozen=True, and for the batch's, track_running_stats=False."
        )
    static = {name: _tuples(value) for name, value in options.items()}
    for name, value in static.items():
        try:
            hash(value)
        except TypeError:
            raise InputTypeError(
                f"{name} must be a plain Python value, but is a {type(value).__name__}. To vary it "
                "under jit, give it to the layer itself."
            ) from None
    return static


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def check_layer(layer: object, has_statistics: bool) -> BatchSettings:
    """Raises if a layer's options, once overridden, contradict each other or its variables."""
    settings = BatchSettings.of(layer)
    batch.check_settings(settings, None)
    if settings.track_running_stats and not has_statistics:
        raise InputError(
            "track_running_stats=True, but a batch norm has no running statistics. Build it so."
        )
    return settings


def warn_of_nothing(tool: str, has_options: bool, other_api: str, stacklevel: int) -> None:
    what = "no batch norm took the options" if has_options else "no layer was replaced"
    warnings.warn(
        f"{tool}: {what}. It serves Flax's own norms, and subclasses with no __call__ of their "
        f"own. For {other_api}. For a norm that is written in jax.numpy, or comes from another "
        "library, use jaxnorm.fuse.",
        stacklevel=stacklevel + 1,
    )


def warn_of_missed(tool: str, names: Collection[str], stacklevel: int) -> None:
    warnings.warn(
        f"{tool}: the options do not reach {', '.join(sorted(names)[:3])}"
        f"{f' and {len(names) - 3} more' if len(names) > 3 else ''}, as a subclass of Flax's "
        "BatchNorm with a __call__ or options of its own is left alone. Derive it from jaxnorm's.",
        stacklevel=stacklevel + 1,
    )
