"""One call of a batch norm, in any mode."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._functions import geometry, renormalization
from jaxnorm._functions.call import Geometry, Moments
from jaxnorm._layers import accumulator, geometries, norm
from jaxnorm._layers import running as averages
from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._layers.modes import Mode
from jaxnorm._layers.norm import Inputs
from jaxnorm._layers.running import Running
from jaxnorm._layers.settings import BatchSettings, Limits
from jaxnorm._maths.problem import ShiftedMoments


class Request(NamedTuple):
    """What one call asks for."""

    mode: Mode
    update_stats: bool
    renorm_limits: Limits | None
    """These override the layer's."""
    initializing: bool = False


class State(NamedTuple):
    """The values of a layer's batch statistics, where it has them."""

    running: Running | None = None
    update_count: jax.Array | None = None
    accumulator: Accumulator | None = None


class Step(NamedTuple):
    """The output of a call, and what the layer is to sow and to store."""

    y: jax.Array
    moments: Moments | None = None
    updated: dict[str, jax.Array] | None = None
    """New values for the variables `mean`, `var` and `count`."""
    accumulator: Accumulator | None = None


def check_settings(
    settings: BatchSettings, use_running_average: bool | None, limits: Limits | None = None
) -> None:
    if settings.momentum is not None:
        advice = "It is the weight of the old value, such as 0.99, or None to weigh all alike."
        checks.scalar("momentum", settings.momentum, 1, advice)
    size = settings.virtual_batch_size
    if size is not None and checks.integer("virtual_batch_size", size) < 1:
        raise InputError(f"virtual_batch_size must be at least 1, or None, but is {size}.")
    requests = {
        "frozen=True": settings.frozen,
        "use_running_average=True": use_running_average,
        "renorm_limits": _limits(settings, limits),
    }
    for name, asked in requests.items():
        if asked and not settings.track_running_stats:
            raise InputError(
                f"{name} asks for running statistics, but with track_running_stats=False there "
                "are none. Track them, or use the batch's."
            )


def checked_limits(limits: Limits | None) -> Limits | None:
    return None if limits is None else renormalization.checked_limits(limits)


def _limits(settings: BatchSettings, override: Limits | None) -> Limits | None:
    return checked_limits(settings.renorm_limits if override is None else override)


def parameters(
    settings: BatchSettings, scale: jax.Array | None, bias: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    """The scale and the bias, with their gradients stopped if `fixed_parameters` is set.

    Call it before a conditional layer's look-up, so that soft labels still get their gradient.
    """
    return jax.lax.stop_gradient((scale, bias)) if settings.fixed_parameters else (scale, bias)


def step(
    settings: BatchSettings, layout: Geometry, inputs: Inputs, state: State, request: Request
) -> Step:
    """Normalizes by the running statistics, or by the batch's, which may then update them."""
    running = state.running
    if running is not None and request.mode.uses_running_statistics:
        return Step(_evaluate(settings, layout, inputs, running))
    shape, limits = inputs.x.shape, _limits(settings, request.renorm_limits)
    features = geometries.feature_shape(layout, shape)
    needs_running = request.update_stats or limits is not None
    if running is not None and needs_running and jnp.shape(running.mean) != features:
        raise InputError(
            f"the running statistics have shape {jnp.shape(running.mean)}, but x of shape "
            f"{shape} has features of shape {features}. Check `axis`."
        )
    if request.mode is Mode.COLLECTING:
        assert running is not None and state.accumulator is not None
        y, shifted = _measure(settings, layout, inputs, running)
        if not request.update_stats:
            return Step(y)
        return Step(y, accumulator=accumulator.add(state.accumulator, settings, shifted))

    size, initializing = settings.virtual_batch_size, request.initializing
    # `init` is often given a single example, which no virtual batch divides.
    if size is not None and not (initializing and shape[0] % size):
        layout = geometry.virtual_batches(layout, inputs.x, size)
    correction = None
    if running is not None and limits is not None:
        correction = renormalization.Correction(*running, *limits)
    y, _, moments, _ = norm.normalize(
        settings,
        layout,
        inputs,
        correction=correction,
        across_devices=not initializing,
        warn=not initializing,
    )
    if running is None or initializing or not request.update_stats:
        return Step(y, moments)
    count = _checked_count(state.update_count, features) if settings.counts_updates else None
    running = averages.for_update(settings, running)
    updated = averages.update(
        running, count, moments, settings.momentum, settings.unbiased_variance
    )
    return Step(y, moments, updated)


def _evaluate(
    settings: BatchSettings, layout: Geometry, inputs: Inputs, running: Running
) -> jax.Array:
    layout = geometry.inference(inputs.x.shape, layout.features)
    return norm.normalize(settings, layout, inputs, running=running, across_devices=False).y


def _measure(
    settings: BatchSettings, layout: Geometry, inputs: Inputs, running: Running
) -> tuple[jax.Array, ShiftedMoments]:
    """The output for the next layer, and the moments of x.

    The output should be close to what evaluation will give after recalibration. So it is plain
    batch norm over the whole batch, without virtual batches, renormalization or device groups.
    """
    # A model that was trained on many devices may be measured on one.
    axis_name = settings.axis_name if norm.is_bound(settings.axis_name) else None
    settings = dataclasses.replace(settings, axis_name=axis_name, axis_index_groups=None)
    # A batch of one example is no mistake here, as it is merged with the others.
    if not settings.frozen:
        results = norm.normalize(settings, layout, inputs, warn=False)
        return results.y, results.shifted_moments
    results = norm.normalize(
        dataclasses.replace(settings, activation=None),
        layout._replace(outputs=("moments",)),
        Inputs(inputs.x, mask=inputs.mask),
        warn=False,
    )
    return _evaluate(settings, layout, inputs, running), results.shifted_moments


def _checked_count(count: jax.Array | None, shape: Shape) -> jax.Array:
    if count is None or jnp.shape(count) != shape:
        found = "there is none" if count is None else f"it has shape {jnp.shape(count)}"
        raise InputError(
            "debias=True and momentum=None need a batch statistic `count` beside `mean`, but "
            f"{found}. Add jnp.full({shape}, float(steps)), where steps is how many batches the "
            "statistics have seen (0 starts afresh), or let `recalibrate` set all three."
        )
    return averages.widened(jnp.asarray(count))
