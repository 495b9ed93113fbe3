"""What a batch norm sees, for recalibration and diagnosis.

A layer that finds a `tally` among its batch statistics adds its input to it, and leaves the others
alone. Every array of a tally has the shape of the running mean, so whatever `scan`, `vmap` or
`shard_map` carries that through a model carries the tally too.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._common import sharding
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import to_moments
from jaxnorm._functions.merge import merge_shifted
from jaxnorm._layers import running
from jaxnorm._maths.problem import ShiftedMoments

_calls: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("calls")


class Settings(NamedTuple):
    """A layer's attributes, which a linen model offers no other way to read. 0 until it runs."""

    precedence: Any
    """1 / n for the nth call that was traced, so the largest tells of the first."""
    frozen: Any
    unbiased: Any
    counts_updates: Any
    keeps_dtype: Any
    epsilon: Any


class Tally(NamedTuple):
    summary: ShiftedMoments
    batches: Any
    """How many calls the summary holds."""
    spoiled: Any
    """How many it leaves out, as their moments were not finite."""
    settings: Settings


@contextlib.contextmanager
def ranking() -> Iterator[None]:
    """Numbers the calls in one run of a model, whose variables are sorted by name at best."""
    token = _calls.set(itertools.count(1))
    try:
        yield
    finally:
        _calls.reset(token)


def empty(mean: Any) -> Tally:
    centre = jnp.zeros_like(mean, promote(mean, jnp.float32))
    zero = centre.real
    return Tally(
        ShiftedMoments(centre, centre, zero + 1, zero, zero), zero, zero, Settings(*[zero] * 6)
    )


def add(tally: Tally, layer: Any, summary: ShiftedMoments) -> Tally:
    """The tally after one more call of the layer."""
    settings = Settings(
        precedence=1 / next(_calls.get()),
        frozen=layer.frozen,
        unbiased=layer.unbiased_variance,
        counts_updates=running.counts_updates(layer),
        keeps_dtype=running.keeps_dtype(layer),
        epsilon=layer.epsilon,
    )
    return _add(tally, jax.lax.stop_gradient(summary), settings)


@jax.jit
def _add(tally: Tally, summary: ShiftedMoments, settings: Settings) -> Tally:
    summary = jax.tree.map(
        lambda old, new: running.stored_like(old, sharding.shard_like(old, new.reshape(old.shape))),
        tally.summary,
        summary,
    )
    mean, var, members = to_moments(summary)
    sound = jnp.isfinite(mean) & jnp.isfinite(var)
    nothing = empty(mean)
    zero = nothing.batches
    call = Tally(
        jax.tree.map(lambda new, blank: jnp.where(sound, new, blank), summary, nothing.summary),
        (sound & (members > 0)).astype(zero.dtype),
        (~sound).astype(zero.dtype),
        Settings(*(zero + jnp.asarray(value).astype(zero.dtype) for value in settings)),
    )
    return merge(tally, call)


@jax.jit
def merge(first: Tally, second: Tally) -> Tally:
    with jax.numpy_dtype_promotion("standard"):
        parts = jax.tree.map(lambda *pair: jnp.stack(pair), first.summary, second.summary)
    return Tally(
        merge_shifted(parts),
        first.batches + second.batches,
        first.spoiled + second.spoiled,
        jax.tree.map(jnp.maximum, first.settings, second.settings),
    )
