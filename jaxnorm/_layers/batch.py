"""Batch normalization's modes, and its running statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._functions import checks, geometry
from jaxnorm._functions.call import Geometry, Moments
from jaxnorm._functions.checks import InputError, Shape
from jaxnorm._layers import common
from jaxnorm._layers import running as averages
from jaxnorm._layers.running import Running


class Step(NamedTuple):
    y: jax.Array
    moments: Moments | None = None
    updated: dict[str, Any] | None = None
    """New values for the layer's statistics, by name."""


def batch_geometry(layer: Any, shape: Shape) -> Geometry:
    return geometry.batch(shape, layer.axis, "axis")


def check_settings(layer: Any, asks_for_running: bool | None) -> None:
    if layer.momentum is not None:
        advice = "It is the weight of the old value, such as 0.99, or None to weigh all alike."
        checks.scalar("momentum", layer.momentum, 1, advice)
    if not layer.track_running_stats and (layer.frozen or asks_for_running):
        asked = "frozen=True" if layer.frozen else "use_running_average=True"
        raise InputError(
            f"{asked} asks for running statistics, but with track_running_stats=False there are "
            "none. Track them, or use the batch's."
        )


def parameters(layer: Any, scale: Any, bias: Any) -> tuple[Any, Any]:
    return jax.lax.stop_gradient((scale, bias)) if layer.fixed_parameters else (scale, bias)


def step(
    layer: Any,
    layout: Geometry,
    running: Running | None,
    *,
    use_running: bool,
    update: bool,
    initializing: bool = False,
    count: Any = None,
    **arrays: Any,
) -> Step:
    """Normalizes by the running statistics or by the batch's, which may then update them."""
    arrays["scale"], arrays["bias"] = parameters(layer, arrays["scale"], arrays["bias"])
    if running is not None and use_running:
        layout = geometry.inference(arrays["x"].shape, layout.features)
        return Step(common.normalize(layer, layout, pooled=False, **running._asdict(), **arrays).y)
    y, _, moments = common.normalize(
        layer, layout, pooled=not initializing, initializing=initializing, **arrays
    )
    if running is None or initializing or not update:
        return Step(y, moments)
    if jnp.shape(running.mean) != moments.mean.shape:
        raise InputError(
            f"the running statistics have shape {jnp.shape(running.mean)}, but x of shape "
            f"{arrays['x'].shape} has features of shape {moments.mean.shape}. Check `axis`."
        )
    if averages.counts_updates(layer):
        count = _checked_count(count, moments.mean.shape)
    updated = averages.update(running, count, moments, layer.momentum, layer.unbiased_variance)
    return Step(y, moments, updated)


def _checked_count(count: Any, shape: Shape) -> Any:
    if count is None or jnp.shape(count) != shape:
        found = "there is none" if count is None else f"it has shape {jnp.shape(count)}"
        raise InputError(
            "debias=True and momentum=None need a batch statistic `count` beside `mean`, but "
            f"{found}. Add jnp.full({shape}, float(steps)), where steps is how many batches the "
            "statistics have seen (0 starts afresh), or let `recalibrate` set all three."
        )
    return jnp.asarray(count)
