"""Turns the layers' tallies into running statistics."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._functions.call import to_moments
from jaxnorm._layers import running
from jaxnorm._layers.accumulator import Tally
from jaxnorm._tools.statistics.collect import Stored, Tallies
from jaxnorm._tools.trees import name


def settle(stored: Stored, found: Tallies) -> Stored:
    """The new batch statistics of each layer that is not frozen."""
    free = {path: tally for path, tally in found.items() if not tally.settings.frozen.any()}
    if not free:
        warnings.warn("Every batch norm is frozen, so nothing is recalibrated.", stacklevel=3)
    _warn(
        free,
        lambda tally: tally.spoiled.any(),
        "Some batches were not finite at {}, and are left out of the channels concerned. "
        "`diagnose` lists those for one batch.",
    )
    _warn(
        free,
        lambda tally: not (tally.batches.any() or tally.spoiled.any()),
        "Every batch was empty or masked out at {}, so the statistics there are kept.",
    )
    _warn(
        dict(list(free.items())[:-1]),
        lambda tally: (tally.summary.count < 1.5 * tally.batches).any(),
        "Most batches gave {} one value per channel, which normalizes to 0, so the statistics of "
        "any layers that follow are wrong. Pass an iterable of larger batches.",
    )
    _warn(
        {path: tally for path, tally in free.items() if running.is_narrow(stored[path]["var"])},
        lambda tally: tally.settings.keeps_dtype.any(),
        "force_float32_reductions=False rounds the statistics at {} to less than float32, and a "
        "channel that overflows keeps its old ones. Leave it True to store them in float32.",
    )
    return {path: _settle(stored[path], tally) for path, tally in free.items()}


def _warn(found: Tallies, applies: Callable[[Tally], Any], message: str) -> None:
    if names := [name(path) for path, tally in found.items() if applies(tally)]:
        warnings.warn(message.format(", ".join(names)), stacklevel=4)


def _settle(old: Mapping[str, Any], tally: Tally) -> dict[str, Any]:
    before = {"mean": old["mean"], "var": old["var"]}
    if tally.settings.counts_updates.any():
        before["count"] = old.get("count", jnp.zeros_like(old["mean"].real, jnp.float32))
    kept = ("mean", "var") if tally.settings.keeps_dtype.any() else ()
    wide = {key: value if key in kept else running.widened(value) for key, value in before.items()}
    after = _replace(wide, tally, bool(tally.settings.unbiased.any()))
    return {key: _placed_like(before[key], value) for key, value in after.items()}


@functools.partial(jax.jit, static_argnums=2)
def _replace(old: dict[str, Any], tally: Tally, unbiased: bool) -> dict[str, jax.Array]:
    mean, var, members = to_moments(tally.summary)
    new = {
        "mean": mean,
        "var": running.corrected(var, members) if unbiased else var,
        "count": tally.batches,
    }
    new = {key: running.stored_like(old[key], new[key]) for key in old}
    sound = jnp.isfinite(new["mean"]) & jnp.isfinite(new["var"])
    fewest = {"mean": 1, "var": 2, "count": 2}
    return {
        key: jnp.where(sound & (members >= fewest[key]), value, old[key].astype(value.dtype))
        for key, value in new.items()
    }


def _placed_like(old: Any, new: jax.Array) -> jax.Array:
    """Where the batches lay must not decide where the model lies."""
    if isinstance(old, jax.Array) and old.committed:
        return jax.device_put(new, old.sharding)
    return jnp.asarray(np.asarray(new))
