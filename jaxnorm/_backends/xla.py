"""Both passes in plain `jax.numpy`: the reference, and what higher orders differentiate.

Nothing here reshapes x, so every sharding of it survives.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._backends.elementwise import xp
from jaxnorm._backends.measure import measure
from jaxnorm._backends.shaping import Frugal, Precise, Shaping
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Pass, Problem, Sums, Value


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
            summary, statistics = measure(problem, arrays, shaping)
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
