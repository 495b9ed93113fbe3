"""Both passes in plain `jax.numpy`: the reference, and what higher orders differentiate.

Nothing here reshapes x, so every sharding of it survives.
"""

import functools
from collections.abc import Sequence
from typing import Any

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
    ready, results = settle(request, arrays, shaping)
    emit = _output if request.direction == "forward" else _gradients
    return request.select(emit(request.problem, ready, results))


def settle(request: Pass, arrays: Arrays, shaping: Shaping) -> tuple[Arrays, Arrays]:
    """Takes all the sums. Returns what y or dx is made from element by element, and the rest."""
    if request.direction == "forward":
        return _forward(request.problem, arrays, shaping)
    return _backward(request, shaping.copies(arrays, 1)[0], shaping)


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


def _forward(problem: Problem, arrays: Arrays, shaping: Shaping) -> tuple[Arrays, Arrays]:
    results = Arrays()
    if arrays.skip is not None:
        results = Arrays(total=add_skip(arrays.x, arrays.skip, problem.compute_dtype))
        arrays = arrays._replace(x=results.total, skip=None)
    if arrays.statistics is None:
        # Mixed real and complex arithmetic is meant here; all else has been cast.
        with jax.numpy_dtype_promotion("standard"):
            summary, statistics = measure(problem, arrays, shaping)
        results = results._replace(summary=summary, statistics=statistics)
        arrays = arrays._replace(statistics=statistics)
    return arrays, results


def _output(problem: Problem, arrays: Arrays, results: Arrays) -> Arrays:
    if problem.output_dtype is None:
        return results
    with jax.numpy_dtype_promotion("standard"):
        y = formulas.output(xp, problem, _widen(problem, arrays))
    return results._replace(y=y.astype(problem.output_dtype))


def _backward(request: Pass, arrays: Arrays, shaping: Shaping) -> tuple[Arrays, Arrays]:
    problem, results = request.problem, Arrays()
    if not {"sums", "dscale", "dbias"}.isdisjoint(request.wanted):
        results = _reductions(problem, arrays, shaping)
    sums = Sums() if problem.fixed else arrays.sums or results.sums
    line = formulas.full_line(arrays.statistics, sums, arrays.line)
    return arrays._replace(line=line, sums=None), results


def _reductions(problem: Problem, arrays: Arrays, shaping: Shaping) -> Arrays:
    def terms(xp: Any, arrays: Arrays) -> Any:
        found = formulas.summands(problem, formulas.pull_back(xp, problem, _widen(problem, arrays)))
        # Without a mask, the terms of dbias are also those of the plain sum.
        return (found.dbias, None if arrays.mask is None else found.sums.plain), found.dscale

    def gradient_of(operand: Value, partial: jax.Array) -> Value:
        if operand is None:
            return None
        return sum_to(partial, operand.shape, shaping).astype(operand.dtype)

    # Summing first where the parameters are constant lets two sums over x serve for all four.
    parameters = jax.tree.leaves((arrays.scale, arrays.bias))
    constant = [axis for axis in problem.axes if all(p.shape[axis] == 1 for p in parameters)]
    (dz, live_dz), weighted = shaping.sums(terms, arrays._replace(dtotal=None, line=None), constant)
    plain = (dz if live_dz is None else live_dz) if problem.centered else None
    sums = formulas.scaled(Sums(plain, weighted), _widen(problem, arrays).scale)
    return Arrays(
        sums=jax.tree.map(lambda part: shaping.sum(part, problem.axes), sums),
        dscale=gradient_of(arrays.scale, weighted),
        dbias=gradient_of(arrays.bias, dz),
    )


def _gradients(problem: Problem, given: Arrays, results: Arrays) -> Arrays:
    arrays = _widen(problem, given)
    pulled = formulas.pull_back(xp, problem, arrays)
    dx = formulas.input_gradient(xp, arrays, pulled, arrays.line) + jnp.zeros_like(arrays.x)
    if given.residual is not None and pulled.dz is not None:
        results = results._replace(dresidual=pulled.dz.astype(given.residual.dtype))
    return results._replace(dx=dx.astype(given.x.dtype))
