"""Both passes in plain `jax.numpy`: the reference, and what higher orders differentiate.

Nothing here reshapes x, so every sharding of it survives.
"""

import functools
import math
import types
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._backends.shaping import Frugal, Precise, Shaping
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Pass, Problem, Summary, Sums, Value


def _square(value: jax.Array) -> jax.Array:
    return value.real**2 + value.imag**2 if jnp.iscomplexobj(value) else value * value


def _sigmoid_and_slope(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    gate = lax.logistic(value)
    return gate, gate * lax.logistic(-value)  # 1 - gate would lose its digits.


xp = types.SimpleNamespace(
    clip=lambda value, low, high: jnp.where(value < low, low, jnp.where(value > high, high, value)),
    exp=jnp.exp,
    expm1=jnp.expm1,
    isfinite=jnp.isfinite,
    rsqrt=lax.rsqrt,
    sigmoid_and_slope=_sigmoid_and_slope,
    sqrt=jnp.sqrt,
    square=_square,
    step=lambda condition, like: condition.astype(like.dtype),
    tanh=jnp.tanh,
    where=jnp.where,
)


def run(request: Pass, arrays: Arrays, shaping: Shaping = Shaping()) -> Arrays:  # noqa: B008
    """Computes what is wanted."""
    if request.direction == "forward":
        return request.select(_forward(request.problem, arrays, shaping))
    return request.select(_backward(request.problem, arrays, shaping))


reference = jax.jit(run, static_argnums=0, inline=True)
"""`run`, with a cache of its traces."""


lowered_on_cpu = functools.partial(run, shaping=Precise())
lowered_elsewhere = functools.partial(run, shaping=Frugal())


def result_types(request: Pass, arrays: Arrays) -> Arrays:
    return reference.trace(request, arrays).out_info


def sum_to(value: jax.Array, shape: Sequence[int], shaping: Shaping) -> jax.Array:
    """The transpose of broadcasting from `shape`, of the same rank."""
    axes = [axis for axis in range(-value.ndim, 0) if shape[axis] == 1 and value.shape[axis] != 1]
    return shaping.sum(value, axes)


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


def _forward(problem: Problem, arrays: Arrays, shaping: Shaping) -> Arrays:
    total = None
    if arrays.skip is not None:
        total = add_skip(arrays.x, arrays.skip, problem.compute_dtype)
        arrays = arrays._replace(x=total, skip=None)
    # Mixed real and complex arithmetic is meant here; all else has been cast.
    with jax.numpy_dtype_promotion("standard"):
        if arrays.statistics is None:
            summary = _summarize(problem, arrays, shaping)
            statistics = formulas.standardizer(xp, problem, summary, arrays.epsilon)
            arrays = arrays._replace(summary=summary, statistics=statistics)
        y = None
        if problem.output_dtype is not None:
            y = formulas.output(xp, problem, _widen(problem, arrays)).astype(problem.output_dtype)
    return arrays._replace(y=y, total=total)


def _backward(problem: Problem, given: Arrays, shaping: Shaping) -> Arrays:
    arrays = _widen(problem, shaping.copies(given, 1)[0])
    plain, weighted, pulled = (
        formulas.pull_back(xp, problem, arrays._replace(statistics=statistics))
        for statistics in shaping.copies(arrays.statistics, 3)
    )

    def gradient_of(operand: Value, terms: jax.Array) -> Value:
        return (
            None if operand is None else sum_to(terms, operand.shape, shaping).astype(operand.dtype)
        )

    results = Arrays()
    if given.dy is not None:
        # Summing first where the parameters are constant lets two sums over x serve for all four.
        parameters = jax.tree.leaves((arrays.scale, arrays.bias))
        constant = [axis for axis in problem.axes if all(p.shape[axis] == 1 for p in parameters)]
        plain, weighted = jax.tree.map(
            lambda term: shaping.sum(term, constant),
            (formulas.summands(problem, plain), formulas.summands(problem, weighted)),
        )
        sums = formulas.scaled(Sums(plain.sums.plain, weighted.sums.weighted), arrays.scale)
        results = Arrays(
            sums=jax.tree.map(lambda part: shaping.sum(part, problem.axes), sums),
            dscale=gradient_of(given.scale, weighted.dscale),
            dbias=gradient_of(given.bias, plain.dbias),
            dresidual=gradient_of(given.residual, pulled.dz),
        )
    sums = Sums() if problem.fixed else given.sums or results.sums
    line = formulas.full_line(arrays.statistics, sums, arrays.line)
    dx = formulas.input_gradient(xp, arrays, pulled, line) + jnp.zeros_like(arrays.x)
    return results._replace(dx=dx.astype(given.x.dtype))


def _summarize(problem: Problem, arrays: Arrays, shaping: Shaping) -> Summary:
    """Two sums, of deviations from a pivot near the mean."""
    axes, mask = problem.axes, arrays.mask
    # A masked sample could be empty.
    seen = shaping.sample(arrays.x, axes) if mask is None else arrays.x
    x, seen = (_floating(array, problem) for array in (arrays.x, lax.stop_gradient(seen)))
    if problem.centered:
        pivot, magnitude = locate(seen, axes, mask, 1 / _count(seen, axes, mask, seen.real.dtype))
    else:
        pivot, magnitude = None, abs(seen).max(axes, keepdims=True, where=mask, initial=0)
    if seen.shape != x.shape:
        # The rest of x may be far larger than a tiny sample, and must still be squared.
        magnitude = jnp.where(magnitude > 0, jnp.maximum(magnitude, 2.0**-50), 0)
    unit = formulas.choose_unit(xp, problem, magnitude, lax.stop_gradient(arrays.epsilon))
    once, twice = (
        formulas.keep(xp, mask, x if origin is None else x - origin) * factor
        for origin, factor in shaping.copies((pivot, 1 / unit), 2)
    )
    count = _count(x, axes, mask, unit.dtype) + jnp.zeros_like(unit)
    first = shaping.sum(once, axes) if problem.centered else None
    second = shaping.sum(_square(twice), axes)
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
