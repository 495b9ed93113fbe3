"""The statistics of x, from sums of its deviations from a pivot, in float32 unless x is wider.

The variance is `mean(d^2) - mean(d)^2`, where d = x - pivot. That cancels badly unless the pivot is
within a few standard deviations of the mean. Half precision has digits to spare, so a few members
of x give a pivot that is good enough. Otherwise the pivot is the mean, from a sweep of its own.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._backends.xla import members
from jaxnorm._backends.xla.compilation import Compilation
from jaxnorm._common.dtypes import add_residual, widen
from jaxnorm._common.elementwise import xp
from jaxnorm._common.pivot import pivot_and_range
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.namespace import Namespace
from jaxnorm._maths.problem import Arrays, Origin, Problem, ShiftedMoments


def shifted_moments(problem: Problem, arrays: Arrays, compilation: Compilation) -> ShiftedMoments:
    """The moments of x + pre_residual."""
    axes, mask, x = problem.axes, arrays.mask, add_residual(arrays.x, arrays.pre_residual)
    real = jnp.finfo(problem.compute_dtype).dtype
    count = _count(x, axes, mask, real)
    prescale = jnp.full((1,) * x.ndim, moments.usual_prescale(problem), real)
    # Any pivot and prescale give the same result, so neither has a derivative.
    epsilon = lax.stop_gradient(arrays.epsilon)
    wide = _floating(lax.stop_gradient(x), problem)
    is_half = x.dtype.itemsize < 4 and problem.compute_dtype == jnp.float32
    pivot, is_summed = None, False
    if problem.full_range:
        if problem.centered:
            pivot, magnitude = pivot_and_range(wide, axes, mask, 1 / count)
        else:
            magnitude = abs(wide).max(axes, keepdims=True, where=mask, initial=0)
        prescale = moments.choose_prescale(xp, problem, magnitude, epsilon)
    elif problem.centered and is_half and members.can_find(x, axes, mask, compilation.partitioned):
        pivot = members.median(lax.stop_gradient(x), axes, mask)
    elif problem.centered:
        total = compilation.sum(formulas.keep(xp, mask, wide), axes)
        pivot, is_summed = moments.mean(xp, total, count), True

    def powers(xp: Namespace, arrays: Arrays) -> moments.PowerSums:
        return moments.powers(xp, arrays._replace(x=_floating(arrays.x, problem)))

    pivot = None if pivot is None else moments.finite_or_zero(xp, pivot)
    inputs = Arrays(x, mask=mask, origin=Origin(pivot, 1 / prescale))
    sums = compilation.sums(powers, inputs, axes)
    count += jnp.zeros_like(sums.second)
    # Always the prescale, but no longer a constant: XLA would move one out of a square, which then
    # overflows.
    prescale = jnp.where(sums.second < 0, 1, prescale)
    if is_summed:
        pivot, sums = moments.recentre(xp, problem, pivot, prescale, count, sums)
    shifted = moments.from_sums(xp, pivot, prescale, count, sums)
    if problem.full_range:
        return shifted
    # The derivatives of rsqrt would overflow at a variance that is scaled down so far.
    return moments.with_prescale(xp, problem, shifted, epsilon)


def _floating(array: jax.Array, problem: Problem) -> jax.Array:
    """Widens an array, and leaves a real one real even where the parameters are complex."""
    dtype = problem.compute_dtype
    return widen(array).astype(dtype if jnp.iscomplexobj(array) else jnp.finfo(dtype).dtype)


def _count(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, dtype: jnp.dtype
) -> jax.Array:
    sizes = (x.shape[axis] for axis in axes if mask is None or mask.shape[axis] == 1)
    count = jnp.asarray(math.prod(sizes, start=1.0), dtype)
    return count if mask is None else count * mask.sum(axes, dtype, keepdims=True)
