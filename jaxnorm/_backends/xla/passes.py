"""The forward and the backward pass. Each takes sums over x, and then works element by element.

This is the reference for the kernels, and what higher orders differentiate. A partitioned x is
never reshaped, so every sharding of it survives.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxnorm._backends.xla.compilation import Compilation
from jaxnorm._backends.xla.measure import shifted_moments
from jaxnorm._backends.xla.rank import with_merged_axes
from jaxnorm._common.dtypes import add_residual, widened
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.namespace import Namespace
from jaxnorm._maths.problem import Arrays, Pass, Problem, Result, Sums


def run(request: Pass, arrays: Arrays, compilation: Compilation = Compilation()) -> Arrays:  # noqa: B008
    """Computes what is wanted."""
    direction = _forward if request.direction == "forward" else _backward

    def compute(request: Pass, arrays: Arrays) -> Arrays:
        return request.select(direction(request, arrays, compilation))

    if compilation.device == "cpu" and not compilation.partitioned and arrays.x.ndim > 4:
        return with_merged_axes(compute, request, arrays, result_types(request, arrays))
    return compute(request, arrays)


reference = jax.jit(run, static_argnums=0, inline=True)
"""`run`, with a cache of its traces."""


def result_types(request: Pass, arrays: Arrays) -> Arrays:
    return reference.trace(request, arrays).out_info


def sum_to(value: jax.Array, shape: Sequence[int], compilation: Compilation) -> jax.Array:
    """The transpose of broadcasting from `shape`, of the same rank."""
    axes = [axis for axis in range(-value.ndim, 0) if shape[axis] == 1 and value.shape[axis] != 1]
    return compilation.sum(value, axes)


def reduce_phase(request: Pass, arrays: Arrays, compilation: Compilation) -> tuple[Arrays, Arrays]:
    """Takes all the sums. Returns the inputs of the element-wise phase, and the results so far."""
    if request.direction == "forward":
        return _measure(request.problem, arrays, compilation)
    results = Arrays()
    if not {"sums", "dscale", "dbias"}.isdisjoint(request.wanted):
        results = _reductions(request.problem, arrays, compilation)
    return _with_coefficients(request.problem, arrays, results.sums), results


def _measure(problem: Problem, arrays: Arrays, compilation: Compilation) -> tuple[Arrays, Arrays]:
    results, x = Arrays(), add_residual(arrays.x, arrays.pre_residual)
    if arrays.statistics is None:
        # Mixed real and complex arithmetic is meant here; all else has been cast.
        with jax.numpy_dtype_promotion("standard"):
            shifted = shifted_moments(problem, arrays, compilation)
            statistics = moments.statistics(compilation.xp, problem, shifted, arrays.epsilon)
        statistics = compilation.stored(statistics)
        results = Arrays(moments=shifted, statistics=statistics)
        arrays = arrays._replace(statistics=statistics)
    if arrays.pre_residual is not None:
        # The sum is written while it is measured, and y then reads one array in place of two.
        x = compilation.barrier(x)
        results = results._replace(x_plus_residual=x)
    return arrays._replace(x=x, pre_residual=None), results


def _forward(request: Pass, arrays: Arrays, compilation: Compilation) -> Arrays:
    problem = request.problem
    arrays, results = _measure(problem, arrays, compilation)
    if problem.output_dtype is None:
        return results
    if results.statistics is None:
        arrays = arrays._replace(statistics=compilation.stored(arrays.statistics))
    if request.linear:
        scale, bias = compilation.stored((arrays.scale, arrays.bias))
        arrays = arrays._replace(scale=scale, bias=bias)
    with jax.numpy_dtype_promotion("standard"):
        y = formulas.output(compilation.xp, problem, widened(problem, arrays)).astype(
            problem.output_dtype
        )
    # XLA would otherwise recompute a whole chain of residuals in each block, in float32.
    return results._replace(y=y if arrays.residual is None else compilation.barrier(y))


def _backward(request: Pass, arrays: Arrays, compilation: Compilation) -> Arrays:
    """Two sweeps: for the sums that dx needs, and for dx."""
    problem, given, xp = request.problem, arrays, compilation.xp

    def behind_barrier(arrays: Arrays, *names: str) -> Arrays:
        return arrays._replace(**compilation.barrier({n: getattr(arrays, n) for n in names}))

    # XLA would otherwise keep xhat, z or the gate from the forward pass, and pass the cotangent of
    # the residual stream on in float32. With no fused activation x stays outside the barrier, so
    # that XLA can read it once for this pass and for an activation that follows the layer.
    fused = () if problem.activation is None else ("x", "residual")
    arrays = behind_barrier(arrays, "statistics", "d_x_plus_residual", *fused)
    if arrays.dy is not None and not compilation.partitioned and arrays.dy.size != 0:
        # A CPU would otherwise work out xhat during the forward pass, and keep it until now.
        first = arrays.dy[(0,) * arrays.dy.ndim]
        arrays = arrays._replace(statistics=compilation.stored(arrays.statistics, first))
    late = _summed_with_dx(request, arrays)
    early = tuple(name for name in request.wanted if name not in late)
    arrays, results = reduce_phase(dataclasses.replace(request, wanted=early), arrays, compilation)

    if "dresidual" in request.wanted:
        dz = formulas.pull_back(xp, problem, widened(problem, arrays)).dz
        results = results._replace(dresidual=dz.astype(given.residual.dtype))
        if _dresidual_is_exact(problem, given):
            # The second sweep then reads one array in place of dy and the residual.
            results = results._replace(dresidual=compilation.barrier(results.dresidual))
            arrays = arrays._replace(dy=results.dresidual, residual=None)
            problem = dataclasses.replace(problem, activation=None)
    if late:
        # The terms of dbias are dy itself, which XLA would sum in a third sweep.
        arrays = behind_barrier(arrays, "statistics", *(("x", "dy") if "dbias" in late else ()))
        found = _reductions(problem, arrays, compilation)
        results = results._replace(**{name: getattr(found, name) for name in late})
    arrays = arrays._replace(dx_coefficients=compilation.stored(arrays.dx_coefficients))
    wide = widened(problem, arrays)
    pulled = formulas.pull_back(xp, problem, wide)
    dx = formulas.input_gradient(xp, wide, pulled, wide.dx_coefficients)
    return results._replace(dx=formulas.plus(dx, jnp.zeros_like(wide.x)).astype(given.x.dtype))


def _summed_with_dx(request: Pass, arrays: Arrays) -> set[Result]:
    """The parameters' gradients for which the first sweep has no room.

    A GPU kernel takes two sums down columns at most, and none beside sums along rows.
    """
    wanted = set(request.wanted)
    if not {"sums", "dx"} <= wanted:
        return set()
    if not _constant_axes(request.problem, arrays):
        return wanted & {"dscale", "dbias"}
    return set() if arrays.mask is None else wanted & {"dbias"}


def _with_coefficients(problem: Problem, arrays: Arrays, sums: Sums | None) -> Arrays:
    assert arrays.statistics is not None
    sums = Sums() if problem.fixed else arrays.sums or sums
    return arrays._replace(
        dx_coefficients=formulas.dx_coefficients(arrays.statistics, sums, arrays.dx_coefficients),
        sums=None,
    )


def _constant_axes(problem: Problem, arrays: Arrays) -> list[int]:
    parameters = jax.tree.leaves((arrays.scale, arrays.bias))
    return [axis for axis in problem.axes if all(p.shape[axis] == 1 for p in parameters)]


def _reductions(problem: Problem, arrays: Arrays, compilation: Compilation) -> Arrays:
    """`sums`, `dscale` and `dbias`."""

    def terms(xp: Namespace, arrays: Arrays) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        found = formulas.summands(
            problem, formulas.pull_back(xp, problem, widened(problem, arrays))
        )
        assert found.sums is not None
        # Without a mask, the terms of dbias are also those of sum(g), but for the scale.
        return found.dbias, found.dscale, None if arrays.mask is None else found.sums.sum_g

    def gradient_of(operand: jax.Array | None, partial: jax.Array) -> jax.Array | None:
        if operand is None:
            return None
        return sum_to(partial, operand.shape, compilation).astype(operand.dtype)

    # Summing first where the parameters are constant lets two sums over x serve for all four.
    given = arrays._replace(d_x_plus_residual=None, dx_coefficients=None)
    costly = problem.activation is not None or arrays.mask is not None
    dz, dz_xhat, live_dz = compilation.sums(terms, given, _constant_axes(problem, arrays), costly)
    sum_dz = (dz if live_dz is None else live_dz) if problem.centered else None
    sums = formulas.scaled(Sums(sum_dz, dz_xhat), widened(problem, arrays).scale)
    return Arrays(
        sums=jax.tree.map(lambda part: compilation.sum(part, problem.axes), sums),
        dscale=gradient_of(arrays.scale, dz_xhat),
        dbias=gradient_of(arrays.bias, dz),
    )


def _dresidual_is_exact(problem: Problem, arrays: Arrays) -> bool:
    """Whether the residual's gradient is dz with no rounding."""
    gate = problem.activation is not None and problem.activation.name in ("relu", "relu6")
    return arrays.residual.dtype == (arrays.dy.dtype if gate else problem.compute_dtype)
