"""Running statistics, as averages that leave out non-finite and empty batches."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._common import sharding
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Moments


class Running(NamedTuple):
    mean: Any
    var: Any


def counts_updates(layer: Any) -> bool:
    """Whether the layer has a `count` beside its mean and variance."""
    return bool(layer.track_running_stats and (layer.momentum is None or layer.debias))


def keeps_dtype(layer: object) -> bool:
    """Whether the user asked for statistics in their stored dtype, however narrow. Linen only."""
    return not getattr(layer, "force_float32_reductions", True)


def is_narrow(statistic: jax.Array) -> bool:
    return statistic.dtype.itemsize < 4


def widened(statistic: jax.Array) -> jax.Array:
    """In float32 or wider. A narrower average stalls once its steps are under half an ulp."""
    return statistic.astype(jnp.float32) if is_narrow(statistic) else statistic


def for_update(layer: object, running: Running) -> Running:
    """The statistics, in the dtypes that an update is to store."""
    running = Running(*map(jnp.asarray, running))
    if not keeps_dtype(layer):
        return Running(*map(widened, running))
    if narrow := [statistic.dtype for statistic in running if is_narrow(statistic)]:
        warnings.warn(
            f"{type(layer).__name__}: force_float32_reductions=False keeps the running statistics "
            f"in {narrow[0]}, where small updates round away and they can stall far from the "
            "data's. Leave force_float32_reductions=True to store them in float32.",
            stacklevel=2,
        )
    return running


def corrected(var: Any, members: Any) -> jax.Array:
    """The unbiased variance, from the biased one."""
    return var * (members / jnp.maximum(members - 1, 1))


def stored_like(old: Any, new: jax.Array) -> jax.Array:
    """`new` in the dtype of `old`, which only a complex value may widen."""
    return new.astype(promote(old, new) if jnp.iscomplexobj(new) else old.dtype)


@functools.partial(jax.jit, static_argnums=4)
def update(
    running: Running, count: Any, batch: Moments, momentum: Any, unbiased: bool
) -> dict[str, jax.Array]:
    """The variables after one more batch. With a `count`, their initial values get no weight."""
    mean, var, members = sharding.shard_like(running.mean, batch)
    if unbiased:
        var = corrected(var, members)

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        wide = promote(old, new)
        weight = _weight(momentum, count, jnp.finfo(wide).dtype).astype(wide)
        # A bad value is dropped before any product, or its gradient would be NaN.
        new = jnp.where(jnp.isfinite(new), new, 0).astype(wide)
        return stored_like(old, weight * old.astype(wide) + (1 - weight) * new)

    blended = Running(blend(running.mean, mean), blend(running.var, var))
    sound = functools.reduce(jnp.logical_and, map(jnp.isfinite, (mean, var, *blended)))
    has_mean, has_var = sound & (members > 0), sound & (members > 1)
    updated = {
        "mean": jnp.where(has_mean, blended.mean, running.mean.astype(blended.mean.dtype)),
        "var": jnp.where(has_var, blended.var, running.var),
    }
    if count is None:
        return updated
    # A batch that keeps the variance votes for it, so none counts while that is the initial 1.
    counted = has_var | (has_mean & (count > 0))
    return updated | {"count": count + counted.astype(count.dtype)}


def _weight(momentum: Any, count: Any, dtype: Any) -> jax.Array:
    """The weight of the old value, which holds `count` batches.

    Dividing a moving average from 0 by 1 - m^n after n batches is the same as giving batch n the
    share (1 - m) / (1 - m^n). As m goes to 1 that is 1 / n, the cumulative average.
    """
    momentum = jnp.asarray(1.0 if momentum is None else momentum).astype(dtype)
    if count is None:
        return momentum
    batches = jax.lax.stop_gradient(count).astype(dtype) + 1
    inside = (momentum > 0) & (momentum < 1)
    rate = jnp.log(jnp.where(inside, momentum, 0.5))
    debiased = 1 - jnp.expm1(rate) / jnp.expm1(batches * rate)
    return jnp.where(batches > 1, jnp.where(inside, debiased, momentum * (1 - 1 / batches)), 0)
