"""Turns the collected moments into new running statistics."""

import functools
import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._functions.call import to_moments
from jaxnorm._layers import running
from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._tools.statistics.collect import Accumulators, Stored
from jaxnorm._tools.trees import name


def new_statistics(stored: Stored, found: Accumulators) -> Stored:
    """The new batch statistics of each layer that is not frozen."""
    unfrozen = {path: total for path, total in found.items() if not total.layer.frozen.any()}
    if not unfrozen:
        warnings.warn("Every batch norm is frozen, so nothing is recalibrated.", stacklevel=3)
    _warn(
        unfrozen,
        lambda total: total.nonfinite_batches.any(),
        "Some batches were not finite at {}, and are left out of the channels concerned. "
        "`diagnose` lists those for one batch.",
    )
    _warn(
        unfrozen,
        lambda total: not (total.batches.any() or total.nonfinite_batches.any()),
        "Every batch was empty or masked out at {}, so the statistics there are kept.",
    )
    _warn(
        dict(list(unfrozen.items())[:-1]),
        lambda total: (total.moments.count < 1.5 * total.batches).any(),
        "Most batches gave {} one value per channel, which normalizes to 0, so the statistics of "
        "any layers that follow are wrong. Pass an iterable of larger batches.",
    )
    _warn(
        {path: total for path, total in unfrozen.items() if running.is_narrow(stored[path]["var"])},
        lambda total: total.layer.keeps_dtype.any(),
        "force_float32_reductions=False rounds the statistics at {} to less than float32, and a "
        "channel that overflows keeps its old ones. Leave it True to store them in float32.",
    )
    return {path: _for_layer(stored[path], total) for path, total in unfrozen.items()}


def _warn(found: Accumulators, applies: Callable[[Accumulator], object], message: str) -> None:
    if names := [name(path) for path, total in found.items() if applies(total)]:
        warnings.warn(message.format(", ".join(names)), stacklevel=4)


def _for_layer(old: Mapping[str, jax.Array], total: Accumulator) -> dict[str, jax.Array]:
    before = {"mean": old["mean"], "var": old["var"]}
    if total.layer.counts_updates.any():
        before["count"] = old.get("count", jnp.zeros_like(old["mean"].real, jnp.float32))
    kept = ("mean", "var") if total.layer.keeps_dtype.any() else ()
    wide = {key: value if key in kept else running.widened(value) for key, value in before.items()}
    after = _from_moments(wide, total, bool(total.layer.unbiased_variance.any()))
    return {key: _placed_like(before[key], value) for key, value in after.items()}


@functools.partial(jax.jit, static_argnums=2)
def _from_moments(
    old: dict[str, jax.Array], total: Accumulator, unbiased: bool
) -> dict[str, jax.Array]:
    mean, var, elements = to_moments(total.moments)
    new = {
        "mean": mean,
        "var": running.unbiased(var, elements) if unbiased else var,
        "count": total.batches,
    }
    new = {key: running.stored_like(old[key], new[key]) for key in old}
    finite = jnp.isfinite(new["mean"]) & jnp.isfinite(new["var"])
    fewest_elements = {"mean": 1, "var": 2, "count": 2}
    return {
        key: jnp.where(
            finite & (elements >= fewest_elements[key]), value, old[key].astype(value.dtype)
        )
        for key, value in new.items()
    }


def _placed_like(old: object, new: jax.Array) -> jax.Array:
    """Puts a statistic on the old one's devices, whichever devices the batches were on."""
    if isinstance(old, jax.Array) and old.committed:
        return jax.device_put(new, old.sharding)
    return jnp.asarray(np.asarray(new))
