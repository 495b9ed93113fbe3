"""Checks the arrays of a call, and brings them to the rank of x."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._common.elementwise import xp
from jaxnorm._maths import formulas
from jaxnorm._maths.namespace import Operand
from jaxnorm._maths.problem import Arrays, GivenStatistics


def to_arrays(
    features: tuple[int, ...], given: dict[str, jax.Array], compute: np.dtype, zero_centered: bool
) -> Arrays:
    """`features` are the axes that the parameters and given statistics span."""
    shape = given["x"].shape
    mask = given.get("mask")
    arrays: dict[str, Operand] = {
        name: array.astype(promote(array)) for name, array in given.items() if name != "mask"
    }
    for name, array in arrays.items():
        if name in ("residual", "pre_residual"):
            arrays[name] = _broadcast_to(given["x"], checks.per_element("residual", array, shape))
        elif name != "x":
            arrays[name] = checks.per_feature(name, array, shape, features)
    if mask is not None:
        arrays["mask"] = checks.per_element("mask", _as_flags(mask), shape)
        if "residual" in arrays:
            arrays["residual"] = _stop_padding_gradient(arrays["residual"], arrays["mask"])
    if zero_centered and "scale" in arrays:
        arrays["scale"] = arrays["scale"].astype(compute) + 1
    if "mean" not in arrays:
        return Arrays(**arrays)
    mean = arrays.pop("mean").astype(compute)
    name = "std" if "std" in arrays else "var"
    second = arrays.pop(name).real.astype(jnp.finfo(compute).dtype)
    mean, second = jnp.broadcast_arrays(mean, second)
    return Arrays(**arrays, given=GivenStatistics(mean, **{name: second}))


def _as_flags(mask: jax.Array) -> jax.Array:
    """True is any byte but 0 to NumPy, while XLA's `select` reads only the lowest bit."""
    return mask.astype(bool).astype(jnp.uint8) != 0


def _stop_padding_gradient(residual: jax.Array, mask: jax.Array) -> jax.Array:
    """The same values, with no gradient for those that the formulas will count as 0."""
    live = formulas.live_residual(xp, mask, residual)
    return jnp.where(live, residual, jax.lax.stop_gradient(residual))


def _broadcast_to(x: jax.Array, array: jax.Array) -> jax.Array:
    """Broadcasts with x's sharding, so that each device sums its part of the gradient first."""
    return array if array.shape == x.shape else array + jnp.zeros_like(x, array.dtype)


def split(array: jax.Array, axis: int, groups: int) -> jax.Array:
    """Splits an axis in two, the first of which counts the groups."""
    size = array.shape[axis]
    parts = (1, 1) if size == 1 else (groups, size // groups)
    return array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])
