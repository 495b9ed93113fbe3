"""Checks of arguments. Each error gives the rule, what was received and the likely fix."""

import contextlib
import math
import numbers
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnorm._maths.problem import Devices, Implementation

type Axes = int | Sequence[int]
type AxisName = Hashable | Sequence[Hashable]
type Groups = Sequence[Sequence[int]] | None
type Shape = tuple[int, ...]

default_implementation = jax.make_user_context(None)
"""What `use_implementation` has set. As a user context it is part of JAX's cache keys."""


class InputError(ValueError):
    """An argument that no normalization could accept."""

    def __init__(self, complaint: str) -> None:
        super().__init__(complaint)
        self.complaint = complaint


class InputTypeError(InputError, TypeError):
    """An argument of the wrong type or dtype."""


@contextlib.contextmanager
def error_context(layer: str) -> Iterator[None]:
    """Names the layer in an `InputError`. The outermost name wins, as the user wrote that one."""
    try:
        yield
    except InputError as error:
        error.args = (f"{layer}: {error.complaint}",)
        raise


def array(name: str, value: object) -> Any:
    """A numeric array, without moving a NumPy one to the device yet."""
    if isinstance(value, jax.Array | np.ndarray):
        if jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool:
            return value
        raise InputTypeError(f"{name} must be numeric, but its dtype is {value.dtype}.")
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        complaint = f"{name} must be an array, but is {type(value).__name__}."
        if isinstance(value, tuple) and len(value) == 2:
            complaint += (
                " batch_norm, and apply with mutable, return a pair: unpack it and pass the first."
            )
        raise InputTypeError(complaint) from error


def integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} must be a Python integer, but is {value!r}.")
    return operator.index(value)


def axes(name: str, value: Axes, shape: Shape) -> tuple[int, ...]:
    """Distinct axes of x, sorted and counted from the front."""
    rank = len(shape)
    if value is None:
        raise InputTypeError(
            f"{name} must be an integer or several, but is None. For all axes of x of shape "
            f"{shape}, pass {tuple(range(rank))}."
        )
    listed = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    given = [integer(f"each of {name}", axis) for axis in listed]
    if not all(-rank <= axis < rank for axis in given):
        fix = f"Use axes from {-rank} to {rank - 1}." if rank else "Give x a feature axis."
        raise InputError(f"{name}={value} is out of range for x of shape {shape}. {fix}")
    found = sorted({axis % rank for axis in given})
    if len(found) < len(given):
        raise InputError(f"{name}={value} repeats an axis of x of shape {shape}. List each once.")
    return tuple(found)


def other_axes(shape: Shape, taken: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(range(len(shape))) - set(taken)))


def scalar(name: str, value: object, high: float, advice: str) -> Any:
    """A real number in [0, high]. A traced one can be checked for its shape only."""
    if not isinstance(value, float):
        try:
            checked = array(name, value)
        except InputTypeError as error:
            raise InputTypeError(f"{error.complaint} {advice}") from None
        if checked.shape != () or jnp.iscomplexobj(checked):
            raise InputError(
                f"{name} must be one real number, but is {jax.typeof(checked)}. {advice}"
            )
        if isinstance(value, jax.core.Tracer):
            return value
        value = float(np.asarray(value))
    if not (0 <= value <= high and math.isfinite(value)):
        rule = "finite and not negative" if high == math.inf else f"from 0 to {high}"
        raise InputError(f"{name} must be {rule}, but is {value}. {advice}")
    return value


def _is_shape(value: object) -> TypeGuard[Sequence[int]]:
    return isinstance(value, tuple | list) and all(type(size) is int for size in value)


def epsilon(value: object) -> Any:
    return scalar("epsilon", value, math.inf, "A usual value is 1e-5.")


def not_width(epsilon: object) -> None:
    """Most linen layers take the epsilon first, where PyTorch and NNX take the width."""
    if _is_shape(epsilon) or (type(epsilon) is int and epsilon > 1):
        raise InputTypeError(
            f"epsilon must be one real number, but {epsilon} looks like a width. A linen layer "
            "reads that from x: leave it out. If it is the epsilon, write it as a float."
        )


def not_normalized_shape(scale: object, shape: Shape) -> None:
    """PyTorch's layer_norm takes the trailing shape where ours takes the scale."""
    if _is_shape(scale) and tuple(scale) == shape[-len(scale) :]:
        raise InputError(
            f"scale={scale} looks like a normalized_shape. Leave it out, and to reduce more than "
            "the last axis, pass reduction_axes and feature_axes."
        )


def output_dtype(value: DTypeLike | None) -> np.dtype | None:
    if value is None:
        return None
    try:
        if jnp.issubdtype(value, jnp.inexact):
            return jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        pass
    raise InputTypeError(f"dtype must be a floating dtype such as jnp.float32, but is {value!r}.")


def implementation(value: Implementation | None) -> Implementation | None:
    """The named implementation, or else the one that `use_implementation` has set."""
    if value is None:
        return default_implementation.value
    if value not in get_args(Implementation.__value__):
        names = ", ".join(map(repr, get_args(Implementation.__value__)))
        raise InputError(f"implementation must be None or one of {names}, but is {value!r}.")
    return value


def devices(axis_name: AxisName, groups: Groups) -> Devices | None:
    if axis_name is None:
        return None
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    for name in names:
        try:
            jax.lax.axis_size(name)
        except NameError:
            raise InputError(
                f"axis_name={name!r} is not bound by an enclosing pmap, shard_map or vmap. Under "
                "jit the statistics already span all devices, so leave axis_name=None."
            ) from None
    if groups is not None:
        groups = tuple(tuple(map(int, group)) for group in groups)
        count = jax.lax.axis_size(names)
        if sorted(index for group in groups for index in group) != list(range(count)):
            raise InputError(
                f"axis_index_groups={groups} must list each of the {count} indices of "
                f"axis_name={axis_name!r} once."
            )
    return Devices(names, groups) if names else None


def _broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def per_feature(name: str, value: jax.Array, shape: Shape, features: Shape) -> jax.Array:
    """A parameter or a statistic, at the rank of x."""
    expected = tuple(shape[axis] for axis in features)
    if value.shape == expected:
        return jnp.expand_dims(value, other_axes(shape, features))
    if value.ndim in (0, len(shape)) and _broadcasts(value.shape, shape):
        return at_rank(value, len(shape))
    raise InputError(
        f"{name} has shape {value.shape}, but x of shape {shape} with features along {features} "
        f"needs {expected}, or a shape of rank {len(shape)} that broadcasts to x. "
        + (where_it_fits(value.shape, shape) or f"Give {name} the shape {expected}.")
    )


def where_it_fits(features: Shape, shape: Shape) -> str:
    """Advice for features that match other axes of x, as with channels first; or nothing."""
    for start in reversed(range(len(shape))):
        if shape[start : start + len(features)] == features:
            found = tuple(range(start, start + len(features)))
            where = f"axis {start}" if len(found) == 1 else f"axes {found}"
            return f"It would fit {where}: if the features are there, name that as their axis."
    return ""


def per_element(name: str, value: jax.Array, shape: Shape) -> jax.Array:
    """A mask or a residual, at the rank of x."""
    if _broadcasts(value.shape, shape):
        return at_rank(value, len(shape))
    missing = len(shape) - value.ndim
    leading = missing > 0 and _broadcasts((*value.shape, *[1] * missing), shape)
    fix = f"Pass {name}[...{', None' * missing}]." if leading else "Give it x's shape."
    raise InputError(
        f"{name} of shape {value.shape} does not broadcast to x of shape {shape}. {fix}"
    )


def at_rank(value: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(value, range(rank - value.ndim))


def broadcastable(**values: object) -> tuple[dict[str, Any], Shape]:
    """The arrays at a common rank, and the shape that they broadcast to."""
    arrays = {name: array(name, value) for name, value in values.items()}
    shapes = {name: value.shape for name, value in arrays.items()}
    try:
        shape = jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        raise InputError(f"the shapes must broadcast together, but are {shapes}.") from None
    return {name: at_rank(value, len(shape)) for name, value in arrays.items()}, shape
