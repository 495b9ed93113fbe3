"""A scale and a bias for each example, from tables with a row for each class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Geometry


def class_count(value: Any) -> int:
    if checks.integer("num_classes", value) < 1:
        raise InputError(f"num_classes must be at least 1, but is {value}.")
    return value


def look_up(
    layout: Geometry, shape: Shape, classes: int, labels: Any, scale: Any, bias: Any
) -> dict[str, Any]:
    """The `scale` and `bias` arguments for x of this shape."""
    labels = checks.array("labels", labels)
    mixed = jnp.issubdtype(labels.dtype, jnp.floating)
    examples = labels.shape[: labels.ndim - mixed]
    fits = examples == shape[: len(examples)] and len(examples) <= min(layout.features, default=0)
    if not fits or (mixed and labels.shape[-1:] != (classes,)) or labels.dtype.kind in "bc":
        raise InputError(
            f"labels are {jax.typeof(labels)}, but x of shape {shape} needs integers of shape "
            f"{shape[:1]}, or floating class weights of shape {(*shape[:1], classes)}."
        )
    if not mixed and not isinstance(labels, jax.core.Tracer):
        known = np.asarray(labels)
        wrong = known[(known < 0) | (known >= classes)]
        if wrong.size:
            raise InputError(f"labels must be from 0 to {classes - 1}, but one is {wrong[0]}.")

    def rows(table: Any, otherwise: float) -> jax.Array:
        if mixed:
            wide = promote(table, jnp.float32)
            found = jnp.tensordot(labels.astype(wide), table.astype(wide), 1, precision="highest")
        else:
            found = (
                jnp.asarray(table)
                .at[labels]
                .get(
                    mode="fill",
                    fill_value=otherwise,
                    wrap_negative_indices=False,
                    out_sharding=_rows_sharding(labels),
                )
            )
        spanned = (*range(len(examples)), *layout.features)
        return jnp.expand_dims(found, checks.other_axes(shape, spanned))

    if bias is None and not mixed:
        bias = jnp.zeros((classes, *[1] * len(layout.features)), jnp.float32)
    # A traced label out of range shows as NaN in its own example. In the scale, that NaN would
    # spread to the other examples' gradients.
    return {
        "scale": None if scale is None else rows(scale, 0.0),
        "bias": None if bias is None else rows(bias, np.nan),
    }


def _rows_sharding(labels: Any) -> Any:
    sharding = jax.typeof(labels).sharding
    return sharding if sharding.mesh.explicit_axes else None
