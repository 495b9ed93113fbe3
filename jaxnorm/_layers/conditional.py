"""A scale and a bias for each example, from tables with a row for each class."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Geometry


def class_count(value: int) -> int:
    if checks.integer("num_classes", value) < 1:
        raise InputError(f"num_classes must be at least 1, but is {value}.")
    return value


def look_up(
    layout: Geometry,
    shape: Shape,
    classes: int,
    labels: ArrayLike,
    scale: jax.Array | None,
    bias: jax.Array | None,
) -> tuple[jax.Array | None, jax.Array | None]:
    """Each example's scale and bias, at the rank of x. Floating labels are soft: they mix rows."""
    given: jax.Array = checks.array("labels", labels)
    soft = jnp.issubdtype(given.dtype, jnp.floating)
    examples = given.shape[: given.ndim - soft]
    fits = examples == shape[: len(examples)] and len(examples) <= min(layout.features, default=0)
    if not fits or (soft and given.shape[-1:] != (classes,)) or given.dtype.kind in "bc":
        raise InputError(
            f"labels are {jax.typeof(given)}, but x of shape {shape} needs integers of shape "
            f"{shape[:1]}, or floating class weights of shape {(*shape[:1], classes)}."
        )
    if not soft and not isinstance(given, jax.core.Tracer):
        known = np.asarray(given)
        wrong = known[(known < 0) | (known >= classes)]
        if wrong.size:
            raise InputError(f"labels must be from 0 to {classes - 1}, but one is {wrong[0]}.")

    def rows(table: jax.Array, out_of_range: float) -> jax.Array:
        if soft:
            wide = promote(table, jnp.float32)
            found = jnp.tensordot(given.astype(wide), table.astype(wide), 1, precision="highest")
        else:
            found = (
                jnp.asarray(table)
                .at[given]
                .get(
                    mode="fill",
                    fill_value=out_of_range,
                    wrap_negative_indices=False,
                    out_sharding=_rows_sharding(given),
                )
            )
        spanned = (*range(len(examples)), *layout.features)
        return jnp.expand_dims(found, checks.other_axes(shape, spanned))

    # A traced label cannot be checked, so one out of range gets a bias of NaN, even in a layer with
    # no bias. A NaN in the scale would also reach the other examples' gradients.
    if bias is None and not soft:
        bias = jnp.zeros((classes, *[1] * len(layout.features)), jnp.float32)
    return None if scale is None else rows(scale, 0.0), None if bias is None else rows(bias, np.nan)


def _rows_sharding(labels: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(labels).sharding
    return sharding if sharding.mesh.explicit_axes else None
