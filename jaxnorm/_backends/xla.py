"""Both passes in plain `jax.numpy`: the reference, and what higher orders differentiate.

Nothing here reshapes x, so every sharding of it survives.
"""

import math
import types
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Pass, Problem, Summary, Sums, Value

_STRIDES = (31, 23, 17, 13, 11, 7, 5, 3, 2)
"""Primes, which do not fall in step with image borders or attention heads."""


def _square(value: jax.Array) -> jax.Array:
    return value.real**2 + value.imag**2 if jnp.iscomplexobj(value) else value * value


xp = types.SimpleNamespace(
    clip=lambda value, low, high: jnp.where(value < low, low, jnp.where(value > high, high, value)),
    exp=jnp.exp,
    expm1=jnp.expm1,
    isfinite=jnp.isfinite,
    rsqrt=lax.rsqrt,
    sigmoid=lax.logistic,
    sqrt=jnp.sqrt,
    square=_square,
    step=lambda condition, like: condition.astype(like.dtype),
    tanh=jnp.tanh,
    where=jnp.where,
)


def run(request: Pass, arrays: Arrays, *, sample: bool = False) -> Arrays:
    """Computes what is wanted.

    With `sample`, the pass is shaped for an accelerator's memory: the pivot comes from a sample,
    which saves reading x once more.
    """
    if request.direction == "forward":
        return request.select(_forward(request.problem, arrays, sample))
    return request.select(_backward(request.problem, arrays, sample))


reference = jax.jit(run, static_argnums=0, inline=True)
"""`run`, with a cache of its traces."""


def result_types(request: Pass, arrays: Arrays) -> Arrays:
    return reference.trace(request, arrays).out_info


def sum_to(value: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The transpose of broadcasting from `shape`, of the same rank."""
    axes = [axis for axis, size in enumerate(shape) if size == 1 and value.shape[axis] != 1]
    return value.sum(axes, keepdims=True) if axes else value


def add_skip(x: jax.Array, skip: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """x + skip, really rounded: XLA may otherwise normalize a finer sum than the one it saves."""
    with jax.numpy_dtype_promotion("standard"):
        rounded = jnp.result_type(x, skip)
    total = x.astype(dtype) + skip.astype(dtype)
    if rounded != dtype:
        total = lax.reduce_precision(total, jnp.finfo(rounded).nexp, jnp.finfo(rounded).nmant)
    return total.astype(rounded)


def _widen(problem: Problem, arrays: Arrays) -> Arrays:
    wide = jax.tree.map(
        lambda array: array.astype(problem.compute_dtype), arrays._replace(mask=None)
    )
    return wide._replace(mask=arrays.mask)


def _forward(problem: Problem, arrays: Arrays, sample: bool) -> Arrays:
    total = None
    if arrays.skip is not None:
        total = add_skip(arrays.x, arrays.skip, problem.compute_dtype)
        arrays = arrays._replace(x=total, skip=None)
    # Mixed real and complex arithmetic is meant here; all else has been cast.
    with jax.numpy_dtype_promotion("standard"):
        if arrays.statistics is None:
            summary = _summarize(problem, arrays, sample)
            statistics = formulas.standardizer(xp, problem, summary, arrays.epsilon)
            arrays = arrays._replace(summary=summary, statistics=statistics)
        y = None
        if problem.output_dtype is not None:
            y = formulas.output(xp, problem, _widen(problem, arrays)).astype(problem.output_dtype)
    return arrays._replace(y=y, total=total)


def _backward(problem: Problem, given: Arrays, sample: bool) -> Arrays:
    if sample:
        # Or XLA shares float32 intermediates with the forward pass, and writes them to memory.
        x, statistics = lax.optimization_barrier((given.x, given.statistics))
        given = given._replace(x=x, statistics=statistics)
    arrays = _widen(problem, given)
    pulled = formulas.pull_back(xp, problem, arrays)
    results = Arrays(sums=arrays.sums)
    if pulled.dz is not None:
        terms = formulas.summands(problem, pulled)
        sums = jax.tree.map(lambda term: term.sum(problem.axes, keepdims=True), terms.sums)
        results = Arrays(
            sums=arrays.sums or sums,
            dscale=_gradient_of(given.scale, terms.dscale),
            dbias=_gradient_of(given.bias, terms.dbias),
            dresidual=_gradient_of(given.residual, pulled.dz),
        )
    sums = Sums() if problem.fixed else results.sums
    line = formulas.full_line(arrays.statistics, sums, arrays.line)
    dx = formulas.input_gradient(xp, arrays, pulled, line)
    return results._replace(dx=(dx + jnp.zeros_like(arrays.x)).astype(given.x.dtype))


def _gradient_of(operand: jax.Array | None, terms: jax.Array) -> jax.Array | None:
    return None if operand is None else sum_to(terms, operand.shape).astype(operand.dtype)


def _summarize(problem: Problem, arrays: Arrays, sample: bool) -> Summary:
    """Two sums, of deviations from a pivot near the mean."""
    axes, mask = problem.axes, arrays.mask
    # A masked sample could be empty.
    seen = _sample(arrays.x, axes) if sample and mask is None else arrays.x
    x, seen = (_floating(array, problem) for array in (arrays.x, lax.stop_gradient(seen)))
    if problem.centered:
        pivot, magnitude = locate(seen, axes, mask, 1 / _count(seen, axes, mask, seen.real.dtype))
        x = x - pivot
    else:
        pivot, magnitude = None, abs(seen).max(axes, keepdims=True, where=mask, initial=0)
    if seen.shape != x.shape:
        # The rest of x may be far larger than a tiny sample, and must still be squared.
        magnitude = jnp.where(magnitude > 0, jnp.maximum(magnitude, 2.0**-50), 0)
    unit = formulas.choose_unit(xp, problem, magnitude, lax.stop_gradient(arrays.epsilon))
    deviation = formulas.keep(xp, mask, x) * (1 / unit)
    count = _count(x, axes, mask, unit.dtype) + jnp.zeros_like(unit)
    first = deviation.sum(axes, keepdims=True) if problem.centered else None
    second = _square(deviation).sum(axes, keepdims=True)
    shift, var = formulas.central_moments(xp, count, first, second)
    return Summary(pivot, None if shift is None else shift * unit, unit, var, count)


def _floating(array: jax.Array, problem: Problem) -> jax.Array:
    """Widens an array, and leaves a real one real even where the parameters are complex."""
    dtype = problem.compute_dtype
    return array.astype(dtype if jnp.iscomplexobj(array) else jnp.finfo(dtype).dtype)


def _count(x: jax.Array, axes: tuple[int, ...], mask: Value, dtype: jnp.dtype) -> jax.Array:
    spanned = [axis for axis in axes if mask is None or mask.shape[axis] == 1]
    count = jnp.asarray(math.prod((x.shape[axis] for axis in spanned), start=1.0), dtype)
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
    # The clip makes the pivot of constant data exact. It also keeps the compiler from folding the
    # last product into x - pivot in one fusion and not in another, which would give two pivots.
    filled = low <= high
    return jnp.where(filled, jnp.clip(mean, low, high), 0), jnp.where(filled, high - low, 0)


def _sample(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Every k-th element of each statistic, k up to sqrt(n) or about 32.

    The mean of such a sample lies within sqrt(k) standard deviations of the true one whatever the
    data, and within one if a single outlier falls into it.
    """
    if not all(isinstance(size, int) for size in x.shape):
        return x
    budget = min(math.isqrt(math.prod(x.shape[axis] for axis in axes)), 35)
    sharding = jax.typeof(x).sharding.spec
    index = [slice(None)] * x.ndim
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):
        if sharding[x.ndim + axis] is None:
            stride = next((k for k in _STRIDES if k <= min(budget, x.shape[axis])), 1)
            index[axis], budget = slice(stride // 2, None, stride), budget // stride
    return x[tuple(index)]
