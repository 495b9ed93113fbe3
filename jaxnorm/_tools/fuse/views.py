"""Moves arrays between the shapes that a program gives them and the shape that a norm takes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import sharding
from jaxnorm._tools.fuse.layouts import Layout


def reshape(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Under an explicit mesh, a sharded axis stays so if a new axis starts where it does."""
    shape, placed = tuple(shape), jax.typeof(array).sharding
    if array.shape == shape or not any(placed.spec):
        return array.reshape(shape)
    shards = np.floor_divide(array.shape, placed.shard_shape(array.shape))
    spec: list[Any] = [None] * len(shape)
    for old, names in enumerate(placed.spec):
        for new, size in enumerate(shape):
            starts_there = math.prod(shape[:new]) == math.prod(array.shape[:old])
            if names and starts_there and size > 1 and size % shards[old] == 0:
                spec[new] = names
    return jax.lax.reshape(array, shape, out_sharding=placed.update(spec=jax.P(*spec)))


def view(source: jax.Array, runs: Layout) -> jax.Array:
    """The source with an axis for each run, of length 1 where the run only repeats it."""
    source, moving = jnp.asarray(source), [run for run in runs if run.stride]
    ordered = sorted(moving, key=lambda run: -run.stride)
    if ordered != moving:
        source = reshape(source, [run.size for run in ordered])
        source = source.transpose([ordered.index(run) for run in moving])
    return reshape(source, [run.size if run.stride else 1 for run in runs])


def like(array: jax.Array, aval: Any) -> jax.Array:
    """The array with the shape, dtype and sharding of the value that it stands for."""
    array = reshape(array, aval.shape).astype(aval.dtype)
    if jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    missing = tuple(sorted(aval.manual_axis_type.varying - sharding.varying(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array
