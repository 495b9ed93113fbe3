"""The moments of a batch norm's input over many calls, for `recalibrate` and `diagnose`.

Those tools put an accumulator among a layer's batch statistics. A layer that finds one adds its
input to it, and leaves its running statistics alone. Every array in it has the shape of the running
mean, so a `scan`, `vmap` or `shard_map` that carries the mean through a model can carry it too.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._common import sharding
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import to_moments
from jaxnorm._functions.merge import merge_shifted
from jaxnorm._layers import running
from jaxnorm._layers.settings import BatchSettings
from jaxnorm._maths.problem import ShiftedMoments

VARIABLE = "jaxnorm_accumulator"
"""Its name among a layer's variables."""

_call_numbers: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("call_numbers")


class LayerInfo(NamedTuple):
    """What the tools need to know of a layer, as floating arrays that are 0 until it is called.

    A linen submodule exists only during `apply`, so its attributes cannot be read from outside.
    """

    inverse_call_number: jax.Array
    """1 / n if its first call was the model's nth, so that merging can take the maximum."""
    frozen: jax.Array
    unbiased_variance: jax.Array
    counts_updates: jax.Array
    keeps_dtype: jax.Array
    """Whether `force_float32_reductions` is off."""
    epsilon: jax.Array


class Accumulator(NamedTuple):
    moments: ShiftedMoments
    batches: jax.Array
    """How many batches the moments cover."""
    nonfinite_batches: jax.Array
    """How many were left out because their moments were not finite."""
    layer: LayerInfo


@contextlib.contextmanager
def numbering_calls() -> Iterator[None]:
    """Numbers the layers' calls in one run of a model, as its variables do not keep that order."""
    token = _call_numbers.set(itertools.count(1))
    try:
        yield
    finally:
        _call_numbers.reset(token)


def empty(mean: jax.Array) -> Accumulator:
    centre = jnp.zeros_like(mean, promote(mean, jnp.float32))
    zero = centre.real
    moments = ShiftedMoments(centre, centre, prescale=zero + 1, scaled_var=zero, count=zero)
    return Accumulator(moments, zero, zero, LayerInfo._make(zero for _ in LayerInfo._fields))


def add(total: Accumulator, settings: BatchSettings, moments: ShiftedMoments) -> Accumulator:
    """The accumulator after one more call of the layer."""
    info = {
        "inverse_call_number": 1 / next(_call_numbers.get()),
        "frozen": settings.frozen,
        "unbiased_variance": settings.unbiased_variance,
        "counts_updates": settings.counts_updates,
        "keeps_dtype": not settings.force_float32_reductions,
        "epsilon": settings.epsilon,
    }
    return _add(total, jax.lax.stop_gradient(moments), info)


@jax.jit
def _add(total: Accumulator, moments: ShiftedMoments, info: dict[str, jax.Array]) -> Accumulator:
    moments = jax.tree.map(
        lambda old, new: running.stored_like(old, sharding.shard_like(old, new.reshape(old.shape))),
        total.moments,
        moments,
    )
    mean, var, count = to_moments(moments)
    finite = jnp.isfinite(mean) & jnp.isfinite(var)
    nothing = empty(mean)
    zero = nothing.batches
    layer = {name: zero + jnp.asarray(value).astype(zero.dtype) for name, value in info.items()}
    this_call = Accumulator(
        jax.tree.map(lambda new, blank: jnp.where(finite, new, blank), moments, nothing.moments),
        batches=(finite & (count > 0)).astype(zero.dtype),
        nonfinite_batches=(~finite).astype(zero.dtype),
        layer=LayerInfo(**layer),
    )
    return merge(total, this_call)


@jax.jit
def merge(first: Accumulator, second: Accumulator) -> Accumulator:
    """The accumulator of both sets of batches. The moments combine by Chan's formula."""
    with jax.numpy_dtype_promotion("standard"):
        parts = jax.tree.map(lambda *pair: jnp.stack(pair), first.moments, second.moments)
    return Accumulator(
        merge_shifted(parts),
        first.batches + second.batches,
        first.nonfinite_batches + second.nonfinite_batches,
        jax.tree.map(jnp.maximum, first.layer, second.layer),
    )
