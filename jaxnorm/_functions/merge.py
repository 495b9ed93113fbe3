"""The moments of several parts of the data, taken together."""

import jax
import jax.numpy as jnp

from jaxnorm._common import checks, pooling
from jaxnorm._common.checks import InputError, InputTypeError
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.call import Moments, to_moments
from jaxnorm._maths.problem import Problem, ShiftedMoments


def merge_moments(*parts: Moments, axis: int | None = None) -> Moments:
    """The `Moments` of the parts' data joined, weighted by count.

    The variance includes the spread of the parts' means. A part with a count of 0 is ignored, so
    zeros can start the carry of a `scan`. Means and variances are differentiable.

    Args:
        *parts: Results of `moments`, `batch_norm` or this function. Their arrays broadcast.
        axis: An axis of the arrays that lists further parts, as the first does in the stacked
            results of `scan` or `vmap`. It is dropped.

    Example:
        >>> import jaxnorm
        >>> low, high = (jaxnorm.moments(jnp.array(x), 0) for x in ([0.0, 1.0], [10.0, 11.0]))
        >>> print(*merge_moments(low, high))
        5.5 25.25 4.0
    """
    with checks.error_context("merge_moments"):
        arrays, shape = checks.broadcastable(**_fields(parts))
        if axis is not None:
            if not -len(shape) <= checks.integer("axis", axis) < len(shape):
                raise InputError(f"axis={axis} is out of range for moments of shape {shape}.")
            axis %= len(shape)
    values = list(arrays.values())
    return _merge([Moments(*values[start : start + 3]) for start in range(0, len(values), 3)], axis)


def _fields(parts: tuple[Moments, ...]) -> dict[str, jax.Array]:
    if not parts or not all(isinstance(part, Moments) for part in parts):
        raise InputTypeError(
            f"each part must be a Moments(mean, var, count), but they are "
            f"{[type(part).__name__ for part in parts]}. For a list, write merge_moments(*parts)."
        )
    return {
        f"parts[{index}].{name}": value
        for index, part in enumerate(parts)
        for name, value in part._asdict().items()
    }


@jax.jit(static_argnums=1)
def _merge(parts: list[Moments], axis: int | None) -> Moments:
    dtype = promote(jnp.float32, *jax.tree.leaves(parts))
    # Adding it broadcasts to the common sharding as well as the common shape.
    zero = sum(jnp.zeros_like(leaf, dtype) for leaf in jax.tree.leaves(parts))

    def joined(values: tuple[jax.Array, ...]) -> jax.Array:
        full = [value.astype(dtype) + zero for value in values]
        if axis is None:
            return jnp.stack(full)
        return jnp.concatenate([jnp.moveaxis(value, axis, 0) for value in full])

    mean, var, count = map(joined, zip(*parts, strict=True))
    var, count = var.real, count.real
    mean, var = jnp.where(count > 0, mean, 0), jnp.where(count > 0, var, 0)
    pivot = jax.lax.stop_gradient(mean)
    return to_moments(
        merge_shifted(ShiftedMoments(pivot, mean - pivot, jnp.ones_like(var), var, count))
    )


def merge_shifted(parts: ShiftedMoments) -> ShiftedMoments:
    """Merges along the leading axis, and drops it. Unlike in `Moments`, no mean is rounded."""
    problem = Problem("merge_moments", (), "variance", parts.pivot.dtype, None)
    merged = pooling.merge(problem, parts, jnp.zeros((), parts.scaled_var.dtype))
    return jax.tree.map(lambda array: array[0], merged)
