"""The forward pass of `implementation="autodiff"`: plain operations, for JAX to differentiate.

Exporters and FLOP counters read this form, so it has no barrier, no custom rule and no request for
a function's accuracy. With d = (x - pivot) / prescale, where the pivot is near the mean and the
prescale is the range of x:

    xhat = (d - mean(d)) / sqrt(var(d) + epsilon / prescale^2)

Any pivot and prescale give the same xhat, so neither has a derivative.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._common.dtypes import add_residual
from jaxnorm._common.elementwise import default_xp as xp
from jaxnorm._common.pivot import pivot_and_range
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Pass, Problem, SavedStatistics, ShiftedMoments


def run(request: Pass, arrays: Arrays) -> Arrays:
    """The wanted results, for real arrays. No statistics are saved."""
    problem, total = request.problem, add_residual(arrays.x, arrays.pre_residual)
    floats = arrays._replace(x=total, pre_residual=None, mask=None)
    wide = jax.tree.map(lambda array: array.astype(problem.compute_dtype), floats)
    wide, y, shifted = wide._replace(mask=arrays.mask), None, None
    if wide.statistics is None:
        wide, shifted = _measure(problem, wide)
    if problem.output_dtype is not None:
        y = formulas.output(xp, problem, wide).astype(problem.output_dtype)
    return request.select(Arrays(y=y, x_plus_residual=total, moments=shifted))


def _measure(problem: Problem, arrays: Arrays) -> tuple[Arrays, ShiftedMoments | None]:
    """The arrays with d - mean(d) in the place of x and with its rstd, and the moments of x."""
    x, mask, epsilon, axes = arrays.x, arrays.mask, arrays.epsilon, problem.axes
    may_be_empty = mask is not None or x.size == 0
    if mask is None:
        count = jnp.asarray(math.prod(x.shape[axis] for axis in axes) * 1.0, x.dtype)
    else:
        count = (mask | jnp.zeros_like(x, bool)).sum(axes, x.dtype, keepdims=True)
    divisor = jnp.maximum(count, 1) if may_be_empty else count

    def mean(value: jax.Array) -> jax.Array:
        return value.sum(axes, keepdims=True, where=mask) / divisor

    constant, pivot, shift = lax.stop_gradient(x), None, None
    if not problem.centered:
        magnitude = abs(constant).max(axes, keepdims=True, where=mask, initial=0)
    elif may_be_empty:
        pivot, magnitude = pivot_and_range(constant, axes, mask, 1 / divisor)
    else:
        low, high = constant.min(axes, keepdims=True), constant.max(axes, keepdims=True)
        # Clipping makes the pivot of constant data exact.
        pivot, magnitude = jnp.minimum(jnp.maximum(mean(constant), low), high), high - low
    is_norm, tiny = problem.denominator == "norm", float(jnp.finfo(x.dtype).tiny)
    floor = lax.stop_gradient(epsilon if is_norm else jnp.sqrt(epsilon)) + 4 * tiny
    prescale = jnp.minimum(jnp.maximum(magnitude, floor), 0.25 / tiny)
    inverse = 1 / prescale

    deviation = (x if pivot is None else x - pivot) * inverse
    if problem.centered:
        shift = mean(deviation)
        deviation -= shift
    var = mean(xp.square(formulas.keep(xp, mask, deviation)))
    if is_norm:
        square = jnp.maximum(var * count, xp.square(epsilon * inverse))
    else:
        square = var + epsilon * inverse * inverse
    if problem.full_range or may_be_empty:
        # With no denominator or no member, x normalizes to 0.
        square = jnp.where((square == 0) | (count == 0), jnp.inf, square)
    arrays = arrays._replace(x=deviation, statistics=SavedStatistics(rstd=lax.rsqrt(square)))
    if not problem.returns_moments:
        return arrays, None
    shift = None if shift is None else shift * prescale
    return arrays, ShiftedMoments(pivot, shift, prescale, var, count + jnp.zeros_like(var))
