"""The statistics of x, from sums of its deviations from a pivot, in float32 unless x is wider.

The variance is `mean(d^2) - mean(d)^2`, where d = x - pivot. That cancels badly unless the pivot is
within a few standard deviations of the mean. Half precision has digits to spare, so a few members
of x give a pivot that is good enough. Otherwise the pivot is the mean, from a sweep of its own.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._backends.elementwise import xp
from jaxnorm._backends.rounding import add_skip, widen
from jaxnorm._backends.xla import members
from jaxnorm._backends.xla.compilation import Compilation
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, Problem, Statistics, Summary, Value


def summarize(problem: Problem, arrays: Arrays, compilation: Compilation) -> Summary:
    """The moments of x + skip."""
    axes, mask, x = problem.axes, arrays.mask, add_skip(arrays.x, arrays.skip)
    real = jnp.finfo(problem.compute_dtype).dtype
    count = _count(x, axes, mask, real)
    unit = jnp.full((1,) * x.ndim, moments.usual_unit(problem), real)
    # Any pivot and unit give the same result, so neither has a derivative.
    constants = lax.stop_gradient(arrays._replace(mask=None))._replace(mask=mask)
    wide = _floating(lax.stop_gradient(x), problem)
    is_half = x.dtype.itemsize < 4 and problem.compute_dtype == jnp.float32
    pivot, is_summed = None, False
    if problem.full_range:
        if problem.centered:
            pivot, magnitude = locate(wide, axes, mask, 1 / count)
        else:
            magnitude = abs(wide).max(axes, keepdims=True, where=mask, initial=0)
        unit = moments.choose_unit(xp, problem, magnitude, constants.epsilon)
    elif problem.centered and is_half and members.can_find(arrays, axes, compilation):
        pivot = members.median(constants, axes)
    elif problem.centered:
        total = compilation.sum(formulas.keep(xp, mask, wide), axes)
        pivot, is_summed = moments.mean(xp, total, count), True

    def powers(xp: Any, arrays: Arrays) -> tuple[Value, Value]:
        return moments.powers(xp, arrays._replace(x=_floating(arrays.x, problem)))

    pivot = None if pivot is None else moments.finite_or_zero(xp, pivot)
    about = Arrays(x, mask=mask, statistics=Statistics(pivot, rstd=1 / unit))
    sums = compilation.sums(powers, about, axes)
    count, unit = (value + jnp.zeros_like(sums[1]) for value in (count, unit))
    if is_summed:
        pivot, sums = moments.recentre(xp, problem, pivot, unit, count, sums)
    return moments.summarize(xp, pivot, unit, count, sums)


def _floating(array: jax.Array, problem: Problem) -> jax.Array:
    """Widens an array, and leaves a real one real even where the parameters are complex."""
    dtype = problem.compute_dtype
    return widen(array).astype(dtype if jnp.iscomplexobj(array) else jnp.finfo(dtype).dtype)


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
