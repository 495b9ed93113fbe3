"""Statistics across devices: one collective in each direction."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._common import sharding
from jaxnorm._common.elementwise import xp
from jaxnorm._common.pivot import pivot_and_range
from jaxnorm._maths import moments
from jaxnorm._maths.problem import Devices, Problem, ShiftedMoments, Sums


def varying_axes(devices: Devices, data: object) -> Devices | None:
    """Leaves out the axes along which `shard_map` knows every device to hold the same data."""
    names = tuple(
        name
        for name in devices.names
        if not sharding.varying(lax.axis_index(name)) - sharding.varying(data)
    )
    return devices._replace(names=names) if names else None


def pool(problem: Problem, local: ShiftedMoments, epsilon: jax.Array) -> ShiftedMoments:
    """The moments of all devices' data together.

    Gathering takes one collective. Sums would take two, as the deviations have to be measured from
    a common pivot.
    """
    assert problem.devices is not None
    leaves, tree = jax.tree.flatten(local)
    dtype = problem.compute_dtype
    gathered = _all_gather(jnp.stack([leaf.astype(dtype) for leaf in leaves]), problem.devices)
    parts = [
        part if jnp.iscomplexobj(leaf) else part.real
        for part, leaf in zip(jnp.unstack(gathered, axis=1), leaves, strict=True)
    ]
    merged = merge(problem, jax.tree.unflatten(tree, parts), epsilon)
    return jax.tree.map(lambda leaf: leaf[0], merged)


def merge(problem: Problem, parts: ShiftedMoments, epsilon: jax.Array) -> ShiftedMoments:
    """Merges moments along their leading axis, weighted by count, as in Chan's algorithm."""

    def total(value: jax.Array) -> jax.Array:
        return value.sum(0, keepdims=True)

    pivots, prescales, counts = lax.stop_gradient((parts.pivot, parts.prescale, parts.count))
    count = total(counts)
    share = counts / jnp.where(count > 0, count, 1)
    magnitude = jnp.sqrt(lax.stop_gradient(parts.scaled_var)) * prescales
    pivot = shift = None
    if problem.centered:
        pivot, _ = pivot_and_range(pivots, (0,), counts > 0, share)
        offsets = jnp.where(counts > 0, (pivots - pivot) + parts.shift, 0)
        shift = total(share.astype(offsets.dtype) * offsets)
        offsets = offsets - shift
        magnitude = jnp.maximum(magnitude, abs(lax.stop_gradient(offsets)))
    prescale = moments.choose_prescale(
        xp, problem, magnitude.max(0, keepdims=True, initial=0), lax.stop_gradient(epsilon)
    )
    var = parts.scaled_var * (prescales / prescale) * (prescales / prescale)
    if problem.centered:
        var += xp.square(offsets / prescale.astype(offsets.dtype))
    return ShiftedMoments(pivot, shift, prescale, total(share * var), count)


def merge_and_pool(
    problem: Problem, parts: ShiftedMoments, epsilon: jax.Array, over: Devices | None
) -> ShiftedMoments:
    """Merges moments along their leading axis, and then across devices."""
    # Recomputing is cheap, and saves a dozen arrays as large as the parts.
    merged = jax.checkpoint(functools.partial(merge, problem))(parts, epsilon)
    over = over and varying_axes(over, merged)
    return pool(dataclasses.replace(problem, devices=over), merged, epsilon) if over else merged


def sum_across(sums: Sums, devices: Devices) -> Sums:
    """The backward pass's sums over all devices."""
    leaves, tree = jax.tree.flatten(sums)
    local = jnp.stack(leaves)
    if devices.groups is None:
        total = lax.psum(local, devices.names)
    else:
        total = _all_gather(local, devices).sum(0)  # `psum` takes no groups under `shard_map`.
    return jax.tree.unflatten(tree, jnp.unstack(sharding.vary_together((total, local))[0]))


def _all_gather(value: jax.Array, devices: Devices) -> jax.Array:
    if devices.groups is not None:
        return lax.all_gather(value, devices.names, axis_index_groups=devices.groups)
    # Unlike `all_gather`, a sum is known to be the same on every device, under every transform.
    count = lax.axis_size(devices.names)
    mine = jnp.arange(count, dtype=jnp.int32) == lax.axis_index(devices.names)
    return lax.psum(
        jnp.where(mine.reshape(count, *[1] * value.ndim), value[None], 0), devices.names
    )
