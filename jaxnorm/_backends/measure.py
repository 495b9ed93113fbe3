"""Takes the statistics of x in plain `jax.numpy`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._backends.elementwise import xp
from jaxnorm._backends.shaping import Shaping
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, Problem, Statistics, Summary, Value


def add_skip(x: jax.Array, skip: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
    """x + skip, really rounded: XLA may otherwise normalize a finer sum than the one it saves."""
    if skip is None:
        return x
    with jax.numpy_dtype_promotion("standard"):
        rounded = jnp.result_type(x, skip)
    total = x.astype(dtype) + skip.astype(dtype)
    if rounded != dtype:
        total = lax.reduce_precision(total, jnp.finfo(rounded).nexp, jnp.finfo(rounded).nmant)
    return total.astype(rounded)


def measure(problem: Problem, arrays: Arrays, shaping: Shaping) -> tuple[Summary, Statistics]:
    if shaping.has_float64 and problem.compute_dtype == jnp.float32:
        with jax.enable_x64():
            return _in_float64(problem, arrays)
    summary = _in_units(problem, arrays, shaping)
    return summary, moments.standardizer(xp, problem, summary, arrays.epsilon)


def _in_float64(problem: Problem, arrays: Arrays) -> tuple[Summary, Statistics]:
    """Two sums and no scaling, as no float32 overflows or cancels away in float64."""
    axes, mask = problem.axes, arrays.mask
    x = add_skip(arrays.x, arrays.skip, problem.compute_dtype).astype("float64")
    epsilon = arrays.epsilon.astype("float64")
    count = _count(x, axes, mask, x.dtype)
    pivot = first = None
    if problem.centered:
        total = formulas.keep(xp, mask, x).sum(axes, keepdims=True)
        # XLA may drop a cast to float32 and back.
        pivot = lax.reduce_precision(
            total / jnp.maximum(count, 1), exponent_bits=8, mantissa_bits=23
        )
        x, first = x - pivot, total - count * pivot
    second = xp.square(formulas.keep(xp, mask, x)).sum(axes, keepdims=True)
    shift, var = moments.central_moments(xp, count, first, second)
    summary = Summary(pivot, shift, None, var, count + jnp.zeros_like(var))
    results = (
        moments.with_unit(xp, problem, summary, epsilon),
        moments.standardizer(xp, problem, summary, epsilon),
    )
    return jax.tree.map(lambda array: array.astype("float32"), results)


def _in_units(problem: Problem, arrays: Arrays, shaping: Shaping) -> Summary:
    """Two sums of deviations from a pivot near the mean, scaled so that they can be squared."""
    axes, mask = problem.axes, arrays.mask
    parts = arrays.x, arrays.skip
    # A sample along an axis on which the mask varies could be empty.
    samples = jax.tree.map(lambda part: shaping.sample(part, _unmasked(axes, mask)), parts)
    x, seen = (add_skip(part, skip, problem.compute_dtype) for part, skip in (parts, samples))
    seen = _floating(lax.stop_gradient(seen), problem)
    if problem.centered:
        pivot, magnitude = locate(seen, axes, mask, 1 / _count(seen, axes, mask, seen.real.dtype))
    else:
        pivot, magnitude = None, abs(seen).max(axes, keepdims=True, where=mask, initial=0)
    if seen.shape != x.shape:
        # The rest of x may be far larger than a tiny sample, and must still be squared.
        magnitude = jnp.where(magnitude > 0, jnp.maximum(magnitude, 2.0**-50), 0)
    unit = moments.choose_unit(xp, problem, magnitude, lax.stop_gradient(arrays.epsilon))

    def powers(xp: Any, arrays: Arrays) -> tuple[Value, Value]:
        return moments.powers(xp, arrays._replace(x=_floating(arrays.x, problem)))

    count = _count(x, axes, mask, unit.dtype) + jnp.zeros_like(unit)
    sums = shaping.sums(
        powers, Arrays(x, mask=mask, statistics=Statistics(pivot, rstd=1 / unit)), axes
    )
    return moments.summarize(xp, pivot, unit, count, sums)


def _floating(array: jax.Array, problem: Problem) -> jax.Array:
    """Widens an array, and leaves a real one real even where the parameters are complex."""
    dtype = problem.compute_dtype
    return array.astype(dtype if jnp.iscomplexobj(array) else jnp.finfo(dtype).dtype)


def _unmasked(axes: tuple[int, ...], mask: Value) -> list[int]:
    return [axis for axis in axes if mask is None or mask.shape[axis] == 1]


def _count(x: jax.Array, axes: tuple[int, ...], mask: Value, dtype: jnp.dtype) -> jax.Array:
    sizes = (x.shape[axis] for axis in _unmasked(axes, mask))
    count = jnp.asarray(math.prod(sizes, start=1.0), dtype)
    return count if mask is None else count * mask.sum(axes, dtype, keepdims=True)


def locate(x: jax.Array, axes: tuple[int, ...], mask: Value, share: Value) -> tuple[Value, Value]:
    """A pivot near the mean of x, in which each element has the given share, and the range of x."""
    if jnp.iscomplexobj(x):
        real, width = locate(x.real, axes, mask, share)
        imaginary, height = locate(x.imag, axes, mask, share)
        return lax.complex(real, imaginary), width + height
    low = x.min(axes, keepdims=True, where=mask, initial=jnp.inf)
    high = x.max(axes, keepdims=True, where=mask, initial=-jnp.inf)
    mean = formulas.keep(xp, mask, x * share).sum(axes, keepdims=True)
    return moments.centre(xp, low, mean, high)
