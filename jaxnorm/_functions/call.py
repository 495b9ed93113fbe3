"""Turns the arguments of any public function into a `Problem`, and its results back."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._autodiff.solve import solve
from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._common.elementwise import xp
from jaxnorm._common.pooling import merge_and_pool
from jaxnorm._functions import activation as activations
from jaxnorm._functions import renormalization
from jaxnorm._maths import formulas
from jaxnorm._maths.activations import Activation
from jaxnorm._maths.moments import SMALLEST_USUAL_EPSILON
from jaxnorm._maths.namespace import Operand
from jaxnorm._maths.problem import (
    Arrays,
    Denominator,
    Devices,
    GivenStatistics,
    Implementation,
    Problem,
    ShiftedMoments,
)


class Moments(NamedTuple):
    """Statistics with the reduced axes dropped, in float32 or wider."""

    mean: jax.Array
    var: jax.Array
    """The biased variance: squared deviations over `count`."""
    count: jax.Array  # type: ignore[assignment]
    """How many elements each statistic covers. With none, the mean and variance are 0."""


class Geometry(NamedTuple):
    """What distinguishes one normalization from another."""

    layer: str
    denominator: Denominator
    reduced: tuple[int, ...]
    """Ignored where the statistics are given, as their shape tells."""
    features: tuple[int, ...]
    groups: int | None = None
    """Splits the one feature axis in two, and reduces the second part too."""
    outputs: tuple[Literal["y", "moments"], ...] = ("y",)
    virtual_batches: int | None = None
    """Splits the first axis in two, and keeps the first part. Moments still cover all of it."""


class Results(NamedTuple):
    """What a call returns. A field is `None` if the geometry does not ask for it."""

    y: Operand
    x_plus_residual: Operand
    moments: Operand
    """A `Moments`."""
    shifted_moments: Operand
    """The same as `ShiftedMoments`, whose mean is still in two parts."""


class _Options(NamedTuple):
    devices: Devices | None
    activation: Activation | None
    unfused: bool
    """Whether an activation is applied afterwards, so that y must not be rounded yet."""
    full_range: bool
    zero_centered_scale: bool
    dtype: np.dtype | None
    implementation: Implementation | None


def call(
    geometry: Geometry,
    *,
    epsilon: ArrayLike,
    axis_name: checks.AxisName = None,
    axis_index_groups: checks.Groups = None,
    activation: activations.ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
    correction: renormalization.Correction | None = None,
    **operands: ArrayLike | None,
) -> Results:
    """Checks the static arguments here. The shapes are checked in a jitted function, once.

    The operands are x, and any of `pre_residual`, `scale`, `bias`, `residual` and `mask`. Given
    statistics are a `mean`, with a `var` or a `std`.
    """
    fused, unfused = activations.parse(activation)
    epsilon = checks.epsilon(epsilon)
    options = _Options(
        checks.devices(axis_name, axis_index_groups),
        fused,
        unfused is not None,
        needs_full_range(geometry, epsilon),
        bool(zero_centered_scale),
        checks.output_dtype(dtype),
        checks.implementation(implementation),
    )
    arrays = {
        name: checks.array(name, value) for name, value in operands.items() if value is not None
    }
    results = _normalization(geometry, options, arrays, epsilon, correction)
    if unfused is None:
        return results
    # Outside the jit, since the function may be new on every call, or hold variables of its own.
    return results._replace(y=unfused(results.y).astype(_dtypes(options.dtype, arrays)[1]))


def needs_full_range(geometry: Geometry, epsilon: ArrayLike) -> bool:
    """Whether the tiniest variances matter, as no epsilon is known to outweigh them."""
    if geometry.denominator == "norm" or "y" not in geometry.outputs:
        return True
    return (
        isinstance(epsilon, jax.core.Tracer) or float(np.asarray(epsilon)) < SMALLEST_USUAL_EPSILON
    )


def _dtypes(asked: np.dtype | None, arrays: dict[str, jax.Array]) -> tuple[np.dtype, np.dtype]:
    """The dtypes to compute in and to return."""
    data = promote(arrays["x"], arrays.get("pre_residual"))
    imaginary = [value.dtype for value in arrays.values() if jnp.iscomplexobj(value)]
    output = promote(data, *imaginary) if asked is None else asked
    if imaginary and not jnp.issubdtype(output, jnp.complexfloating):
        raise checks.InputTypeError(
            f"dtype={output} would drop the imaginary part of a {imaginary[0]} input. Pass None."
        )
    wide = [dtype for dtype in (data, output) if dtype.itemsize > 4]
    return promote(jnp.float32, *wide, *imaginary), output


@functools.partial(jax.jit, static_argnums=(0, 1))
def _normalization(
    geometry: Geometry,
    options: _Options,
    given: dict[str, jax.Array],
    epsilon: jax.Array,
    correction: renormalization.Correction | None,
) -> Results:
    compute, output = _dtypes(options.dtype, given)
    asked = options.implementation
    if asked in ("numba", "mosaic") and jnp.issubdtype(compute, jnp.complexfloating):
        raise checks.InputError(f"implementation={asked!r} has no kernel for {compute}. Pass None.")
    shape = given["x"].shape
    operands = _operands(geometry, given, compute, options.zero_centered_scale)
    reduced = geometry.reduced
    if operands.given is not None:
        reduced = tuple(axis for axis, size in enumerate(operands.given.mean.shape) if size == 1)
    if (groups := geometry.groups) is not None:
        (channel,) = geometry.features
        operands = jax.tree.map(lambda array: _split(array, channel, groups), operands)
        reduced = tuple(axis + (axis >= channel) for axis in sorted({*reduced, channel}))
    parts = geometry.virtual_batches
    if parts is not None:
        operands = jax.tree.map(lambda array: _split(array, 0, parts), operands)
        reduced = tuple(axis + 1 for axis in reduced)

    problem = Problem(
        layer=geometry.layer,
        axes=tuple(axis - operands.x.ndim for axis in reduced),
        denominator=geometry.denominator,
        compute_dtype=compute,
        output_dtype=(compute if options.unfused else output) if "y" in geometry.outputs else None,
        returns_moments="moments" in geometry.outputs,
        fixed=operands.given is not None,
        full_range=options.full_range,
        devices=options.devices if parts is None else None,
        activation=options.activation,
        implementation=options.implementation,
    )
    with jax.named_scope(geometry.layer):
        epsilon = jnp.asarray(epsilon).astype(jnp.finfo(compute).dtype)
        operands = operands._replace(epsilon=epsilon)
        dropped = reduced if parts is None else (0, *reduced)
        if correction is not None:
            mean, var = (
                jnp.expand_dims(value, dropped) for value in (correction.mean, correction.var)
            )
            correction = correction._replace(mean=mean, var=var)
            operands = renormalization.correct(problem, operands, correction)
        results = solve(problem, operands)
        y = None if results.y is None else results.y.reshape(shape)
        if not problem.returns_moments:
            return Results(y, results.x_plus_residual, None, None)
        shifted = results.moments
        assert shifted is not None
        if parts is not None:
            shifted = merge_and_pool(problem, shifted, epsilon, options.devices)
        shifted = jax.tree.map(lambda array: array.squeeze(dropped), shifted)
        return Results(y, results.x_plus_residual, to_moments(shifted), shifted)


def _operands(
    geometry: Geometry, given: dict[str, jax.Array], compute: np.dtype, zero_centered: bool
) -> Arrays:
    """Checks each array's shape, and brings it to the rank of x."""
    shape = given["x"].shape
    mask = given.get("mask")
    arrays: dict[str, Operand] = {
        name: array.astype(promote(array)) for name, array in given.items() if name != "mask"
    }
    for name, array in arrays.items():
        if name in ("residual", "pre_residual"):
            arrays[name] = _broadcast_to(given["x"], checks.per_element("residual", array, shape))
        elif name != "x":
            arrays[name] = checks.per_feature(name, array, shape, geometry.features)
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


def _split(array: jax.Array, axis: int, groups: int) -> jax.Array:
    size = array.shape[axis]
    parts = (1, 1) if size == 1 else (groups, size // groups)
    return array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])


def to_moments(shifted: ShiftedMoments) -> Moments:
    pivot, prescale, count = jax.lax.stop_gradient((shifted.pivot, shifted.prescale, shifted.count))
    return Moments(pivot + shifted.shift, shifted.scaled_var * prescale * prescale, count)
