"""Batch normalization's modes, and its running statistics."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._autodiff import sharding
from jaxnorm._functions import checks, geometry
from jaxnorm._functions.call import Geometry, Moments, promote
from jaxnorm._functions.checks import InputError, Shape
from jaxnorm._layers import common


class Running(NamedTuple):
    mean: Any
    var: Any


class Step(NamedTuple):
    y: jax.Array
    moments: Moments | None = None
    updated: Running | None = None


def batch_geometry(layer: Any, shape: Shape) -> Geometry:
    return geometry.batch(shape, layer.axis, "axis")


def check_settings(layer: Any, asks_for_running: bool | None) -> None:
    checks.scalar("momentum", layer.momentum, 1, "It is the weight of the old value, such as 0.99.")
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
    return Step(y, moments, _update(running, moments, layer.momentum, layer.unbiased_variance))


@functools.partial(jax.jit, static_argnums=3)
def _update(running: Running, batch: Moments, momentum: jax.Array, unbiased: bool) -> Running:
    """A moving average that no bad batch can poison."""
    mean, var, count = sharding.shard_like(running.mean, batch)
    if unbiased:
        var = var * (count / jnp.maximum(count - 1, 1))

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        wide = promote(old, new)
        weight = jnp.asarray(momentum).astype(wide)
        # A bad value is dropped before any product, or its gradient would be NaN.
        new = jnp.where(jnp.isfinite(new), new, 0).astype(wide)
        blended = weight * old.astype(wide) + (1 - weight) * new
        return blended.astype(wide if jnp.iscomplexobj(new) else old.dtype)

    blended = Running(blend(running.mean, mean), blend(running.var, var))
    sound = functools.reduce(jnp.logical_and, map(jnp.isfinite, (mean, var, *blended)))

    return Running(
        jnp.where(sound & (count > 0), blended.mean, running.mean.astype(blended.mean.dtype)),
        jnp.where(sound & (count > 1), blended.var, running.var),
    )
