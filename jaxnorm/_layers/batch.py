"""Batch normalization's modes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._functions import geometry, renormalization
from jaxnorm._functions.call import Geometry, Moments
from jaxnorm._layers import accumulator as tallies
from jaxnorm._layers import norm as common
from jaxnorm._layers import running as averages
from jaxnorm._layers.running import Running


class Step(NamedTuple):
    y: jax.Array
    moments: Moments | None = None
    updated: dict[str, Any] | None = None
    """New values for the layer's statistics, by name."""


def batch_geometry(layer: Any, shape: Shape) -> Geometry:
    return geometry.batch(shape, layer.axis, "axis")


def check_settings(layer: Any, asks_for_running: bool | None, limits: Any = None) -> None:
    if layer.momentum is not None:
        advice = "It is the weight of the old value, such as 0.99, or None to weigh all alike."
        checks.scalar("momentum", layer.momentum, 1, advice)
    size = layer.virtual_batch_size
    if size is not None and checks.integer("virtual_batch_size", size) < 1:
        raise InputError(f"virtual_batch_size must be at least 1, or None, but is {size}.")
    requests = {
        "frozen=True": layer.frozen,
        "use_running_average=True": asks_for_running,
        "renorm_limits": _limits(layer, limits),
    }
    for name, asked in requests.items():
        if asked and not layer.track_running_stats:
            raise InputError(
                f"{name} asks for running statistics, but with track_running_stats=False there "
                "are none. Track them, or use the batch's."
            )


def _limits(layer: Any, given: Any) -> renormalization.Limits | None:
    limits = layer.renorm_limits if given is None else given
    return None if limits is None else renormalization.checked_limits(limits)


def parameters(layer: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """The arrays, with no gradient into a fixed scale or bias.

    It takes them as they are stored, so that labels which mix them still get their gradient.
    """
    fixed = ("scale", "bias") if layer.fixed_parameters else ()
    return arrays | {name: jax.lax.stop_gradient(arrays[name]) for name in fixed}


def step(
    layer: Any,
    layout: Geometry,
    running: Running | None,
    *,
    use_running: bool,
    update: bool,
    initializing: bool = False,
    limits: renormalization.Limits | None = None,
    count: Any = None,
    tally: tallies.Tally | None = None,
    **arrays: Any,
) -> Step:
    """Normalizes by the running statistics or by the batch's, which may then update them."""
    shape = arrays["x"].shape
    if running is not None and use_running:
        return Step(_evaluate(layer, layout, running, arrays))
    features = common.feature_shape(layout, shape)
    limits = _limits(layer, limits)
    if running is not None and jnp.shape(running.mean) != features and (update or limits):
        raise InputError(
            f"the running statistics have shape {jnp.shape(running.mean)}, but x of shape "
            f"{shape} has features of shape {features}. Check `axis`."
        )
    if running is not None and tally is not None:
        y, summary = _observe(layer, layout, running, arrays)
        return Step(y, None, {"tally": tallies.add(tally, layer, summary)} if update else None)

    size = layer.virtual_batch_size
    # `init` is often given a single example.
    if size is not None and not (initializing and shape[0] % size):
        layout = geometry.virtual_batches(layout, arrays["x"], size)
    if running is not None and limits is not None:
        arrays["correction"] = renormalization.Correction(*running, *limits)
    y, _, moments, _ = common.normalize(
        layer, layout, pooled=not initializing, initializing=initializing, **arrays
    )
    if running is None or initializing or not update:
        return Step(y, moments)
    if averages.counts_updates(layer):
        count = _checked_count(count, features)
    running = averages.for_update(layer, running)
    updated = averages.update(running, count, moments, layer.momentum, layer.unbiased_variance)
    return Step(y, moments, updated)


def _evaluate(layer: Any, layout: Geometry, running: Running, arrays: dict[str, Any]) -> jax.Array:
    layout = geometry.inference(arrays["x"].shape, layout.features)
    return common.normalize(layer, layout, pooled=False, **running._asdict(), **arrays).y


def _observe(
    layer: Any, layout: Geometry, running: Running, arrays: dict[str, Any]
) -> tuple[jax.Array, Any]:
    """Measures x, and hands on the nearest thing to what evaluation will: plain batch norm."""
    # A model that was trained on many devices may be measured on one.
    pooled = common.is_bound(layer.axis_name)
    # As in `init`, a single example is no mistake: it still counts in the tally.
    normalize = functools.partial(
        common.normalize, layer, pooled=pooled, initializing=True, axis_index_groups=None
    )
    if not layer.frozen:
        results = normalize(layout, **arrays)
        return results.y, results.shifted_moments
    only = {"x": arrays["x"], "mask": arrays["mask"], "activation": None}
    results = normalize(layout._replace(outputs=("moments",)), **only)
    return _evaluate(layer, layout, running, arrays), results.shifted_moments


def _checked_count(count: Any, shape: Shape) -> Any:
    if count is None or jnp.shape(count) != shape:
        found = "there is none" if count is None else f"it has shape {jnp.shape(count)}"
        raise InputError(
            "debias=True and momentum=None need a batch statistic `count` beside `mean`, but "
            f"{found}. Add jnp.full({shape}, float(steps)), where steps is how many batches the "
            "statistics have seen (0 starts afresh), or let `recalibrate` set all three."
        )
    return averages.widened(jnp.asarray(count))
