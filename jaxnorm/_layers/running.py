"""Running statistics, as moving averages that skip non-finite and empty batches."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnorm._common import sharding
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Moments
from jaxnorm._layers.settings import BatchSettings


class Running(NamedTuple):
    mean: jax.Array
    var: jax.Array


def is_narrow(statistic: jax.Array) -> bool:
    return statistic.dtype.itemsize < 4


def widened(statistic: jax.Array) -> jax.Array:
    """In float32 or wider. A narrower average stalls once its steps are under half an ulp."""
    return statistic.astype(jnp.float32) if is_narrow(statistic) else statistic


def for_update(settings: BatchSettings, running: Running) -> Running:
    """The statistics, cast to the dtypes in which their update will be stored."""
    running = Running(*map(jnp.asarray, running))
    if settings.force_float32_reductions:
        return Running(*map(widened, running))
    if narrow := [statistic.dtype for statistic in running if is_narrow(statistic)]:
        warnings.warn(
            f"{settings.class_name}: force_float32_reductions=False keeps the running statistics "
            f"in {narrow[0]}, where small updates round away and they can stall far from the "
            "data's. Leave force_float32_reductions=True to store them in float32.",
            stacklevel=2,
        )
    return running


def unbiased(var: jax.Array, count: jax.Array) -> jax.Array:
    """Bessel's correction."""
    return var * (count / jnp.maximum(count - 1, 1))


def stored_like(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new` in the dtype of `old`, unless it is complex and `old` could not hold it."""
    return new.astype(promote(old, new) if jnp.iscomplexobj(new) else old.dtype)


@functools.partial(jax.jit, static_argnums=4)
def update(
    running: Running,
    updates: jax.Array | None,
    batch: Moments,
    momentum: float | None,
    unbiased_variance: bool,
) -> dict[str, jax.Array]:
    """The variables after one more batch.

    `updates` is the variable `count`, if the layer has one. The initial values then get no weight.
    """
    mean, var, elements = sharding.shard_like(running.mean, batch)
    if unbiased_variance:
        var = unbiased(var, elements)

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        wide = promote(old, new)
        weight = _old_weight(momentum, updates, jnp.finfo(wide).dtype).astype(wide)
        # Zero a non-finite value before multiplying, or the gradient would be NaN.
        new = jnp.where(jnp.isfinite(new), new, 0).astype(wide)
        return stored_like(old, weight * old.astype(wide) + (1 - weight) * new)

    blended = Running(blend(running.mean, mean), blend(running.var, var))
    finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, (mean, var, *blended)))
    has_mean, has_var = finite & (elements > 0), finite & (elements > 1)
    updated = {
        "mean": jnp.where(has_mean, blended.mean, running.mean.astype(blended.mean.dtype)),
        "var": jnp.where(has_var, blended.var, running.var),
    }
    if updates is None:
        return updated
    # A batch of one element leaves the variance as it is, and counting it gives that old variance
    # more weight. So it is counted only once the variance has come from data.
    counted = has_var | (has_mean & (updates > 0))
    return updated | {"count": updates + counted.astype(updates.dtype)}


def _old_weight(momentum: float | None, updates: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    """The weight of the running value, which averages `updates` batches so far.

    Adam's bias correction divides a moving average that starts at 0 by 1 - m^n after n batches.
    That is the same as giving batch n the weight (1 - m) / (1 - m^n). As m goes to 1 this becomes
    1 / n, the cumulative average.
    """
    decay = jnp.asarray(1.0 if momentum is None else momentum).astype(dtype)
    if updates is None:
        return decay
    batches = jax.lax.stop_gradient(updates).astype(dtype) + 1
    inside = (decay > 0) & (decay < 1)
    rate = jnp.log(jnp.where(inside, decay, 0.5))
    debiased = 1 - jnp.expm1(rate) / jnp.expm1(batches * rate)
    return jnp.where(batches > 1, jnp.where(inside, debiased, decay * (1 - 1 / batches)), 0)
