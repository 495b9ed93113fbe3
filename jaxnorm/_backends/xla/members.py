"""A pivot that costs no sweep: the median of three members of each statistic.

One outlier cannot move it. If two of the three are outliers it lies at most sqrt(n / 2) standard
deviations from the mean, which the digits that float32 has beyond half precision make up for.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._common.dtypes import widen

_PLACES = (23, 47, 79)
"""Where the members lie along each axis, in percent: apart, and away from the borders."""


def can_find(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, partitioned: bool
) -> bool:
    """Whether all statistics have members in the same places, which no collective has to find."""
    if not axes or not isinstance(x.size, int) or x.size == 0:
        return False
    if not _varies(mask, axes):
        return True
    kept = tuple(axis for axis in range(-x.ndim, 0) if axis not in axes)
    return not _varies(mask, kept) and not partitioned


def median(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    """The median of three members of x, in float32."""
    a, b, c = widen(_gather(x, axes, _places(x.shape, axes, mask)))
    return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))


def _varies(mask: jax.Array | None, axes: tuple[int, ...]) -> bool:
    return mask is not None and any(mask.shape[axis] != 1 for axis in axes)


def _places(shape: tuple[int, ...], axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    """The indices of three members of every statistic: one row each, and one column an axis."""
    fixed = [
        [shape[axis] * _PLACES[(member + turn) % 3] // 100 for turn, axis in enumerate(axes)]
        for member in range(3)
    ]
    places = jnp.array(fixed, "int32")
    if mask is None or not _varies(mask, axes):
        return places
    # The first element that the mask keeps from each place on, or else from the start.
    starts = jnp.array([[mask.size * place // 100] for place in _PLACES], "int32")
    later = jnp.arange(mask.size, dtype="int32")[None] >= starts
    found = lax.argmax(jnp.where(mask.reshape(1, -1), later.astype("int8") + 1, 0), 1, "int32")
    indices = jnp.unravel_index(found, mask.shape)
    columns = (
        places[:, turn] if mask.shape[axis] == 1 else indices[axis].astype("int32")
        for turn, axis in enumerate(axes)
    )
    return jnp.stack(list(columns), 1)


def _gather(x: jax.Array, axes: tuple[int, ...], places: jax.Array) -> jax.Array:
    """The elements at those places, along a new first axis.

    One gather costs one small collective where an axis is sharded. Slices would cost one each.
    """
    axes = tuple(axis % x.ndim for axis in axes)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), axes)

    def gather(x: jax.Array, places: jax.Array) -> jax.Array:
        return lax.gather(x, places, numbers, sizes, mode="promise_in_bounds")

    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return gather(x, places)
    kept = (None if axis in axes else name for axis, name in enumerate(sharding.spec))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(
            gather, axes=sharding.mesh.explicit_axes, out_sharding=jax.P(None, *kept)
        )(x, places)
