"""Turns the arguments of any public function into a `Problem`, and its results back."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._autodiff.solve import solve
from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._common.pooling import merge_and_pool
from jaxnorm._functions import activation as activations
from jaxnorm._functions import marks, renormalization
from jaxnorm._functions.operands import split, to_arrays
from jaxnorm._maths import formulas
from jaxnorm._maths.activations import Activation
from jaxnorm._maths.moments import SMALLEST_USUAL_EPSILON
from jaxnorm._maths.namespace import Operand
from jaxnorm._maths.problem import (
    Denominator,
    Devices,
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


class Options(NamedTuple):
    """The static arguments of a call, checked."""

    devices: Devices | None
    activation: Activation | None
    unfused: bool
    """Whether an activation is applied afterwards, so that y must not be rounded yet."""
    full_range: bool
    zero_centered_scale: bool
    dtype: np.dtype | None
    implementation: Implementation | None


class Arguments(NamedTuple):
    """The traced arguments of a call."""

    arrays: dict[str, Operand]
    epsilon: Operand
    correction: renormalization.Correction | None = None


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
    options = Options(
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
    arguments = Arguments(arrays, epsilon, correction)
    if unfused is None:
        return run(geometry, options, arguments)
    return _run_with(unfused, geometry, options, arguments)


def _run_with(
    function: Callable[[jax.Array], jax.Array],
    geometry: Geometry,
    options: Options,
    arguments: Arguments,
) -> Results:
    """A call whose activation has no name. It runs in the kernels if it can, or else after them."""
    compute, output = _dtypes(options.dtype, arguments.arrays)
    z = jax.typeof(arguments.arrays["x"]).update(dtype=compute, weak_type=False)
    reading = activations.read(function, z)
    if reading.activation is not None:
        fused = options._replace(activation=reading.activation, unfused=False)
        return run(geometry, fused, arguments)

    # Outside the jit, since the function may be new on every call, or hold variables of its own.
    def both(arrays: dict[str, Operand]) -> Results:
        results = run(geometry, options, arguments._replace(arrays=arrays))
        return results._replace(y=function(results.y).astype(output))

    recompute = reading.is_elementwise and options.implementation != "autodiff"
    return (jax.checkpoint(both) if recompute else both)(arguments.arrays)


def run(geometry: Geometry, options: Options, arguments: Arguments) -> Results:
    """A call whose static arguments are checked already."""
    if marks.marking.value:
        return _marked(geometry, options, arguments)
    return _normalization(geometry, options, *arguments)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _marked(geometry: Geometry, options: Options, arguments: Arguments) -> Results:
    results = _normalization(geometry, options, *arguments)
    marks.leave((geometry, options), arguments, results)
    return results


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
    options: Options,
    given: dict[str, jax.Array],
    epsilon: jax.Array,
    correction: renormalization.Correction | None,
) -> Results:
    compute, output = _dtypes(options.dtype, given)
    asked = options.implementation
    if asked in ("numba", "mosaic") and jnp.issubdtype(compute, jnp.complexfloating):
        raise checks.InputError(f"implementation={asked!r} has no kernel for {compute}. Pass None.")
    shape = given["x"].shape
    operands = to_arrays(geometry.features, given, compute, options.zero_centered_scale)
    reduced = geometry.reduced
    if operands.given is not None:
        reduced = tuple(axis for axis, size in enumerate(operands.given.mean.shape) if size == 1)
    if (groups := geometry.groups) is not None:
        (channel,) = geometry.features
        operands = jax.tree.map(lambda array: split(array, channel, groups), operands)
        reduced = tuple(axis + (axis >= channel) for axis in sorted({*reduced, channel}))
    parts = geometry.virtual_batches
    if parts is not None:
        operands = jax.tree.map(lambda array: split(array, 0, parts), operands)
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


def to_moments(shifted: ShiftedMoments) -> Moments:
    pivot, prescale, count = jax.lax.stop_gradient((shifted.pivot, shifted.prescale, shifted.count))
    mean = formulas.plus(pivot, shifted.shift)  # None for a mean square, which has no centre.
    return Moments(mean, shifted.scaled_var * prescale * prescale, count)
