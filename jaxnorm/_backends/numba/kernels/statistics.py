"""The finalize phase: from a statistic's sums to the statistic, or to a second attempt at it.

The first attempt sums x and its squares as they are, which takes one sweep. If the mean turns out
so far from 0 that the variance would lose its digits, a second sums about that mean (the "shifted
data" algorithm). If the squares leave their range, the second also has a prescale.
"""

import functools
from collections.abc import Callable

import jax

from jaxnorm._backends.numba.kernels import lanes, memory
from jaxnorm._backends.numba.kernels.accumulators import MomentSums, Totals
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, store
from jaxnorm._backends.numba.kernels.lanes import xp
from jaxnorm._backends.numba.kernels.memory import Buffer, Count
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue, cond
from jaxnorm._maths import moments
from jaxnorm._maths.problem import Origin, Problem, ShiftedMoments

_FIRST_ORIGIN = Origin(pivot=0.0, inverse_prescale=1.0)
_FARTHEST_MEAN = {"bfloat16": 3, "float16": 3, "float32": 32, "float64": 4}
"""In standard deviations from 0: as far as the digits that the sums have to spare allow."""


def by_attempt[Tree](
    args: KernelArgs, attempt: IRValue, at: IRValue, count: Count, run: Callable[[Origin], Tree]
) -> Tree:
    """`run(origin)`, compiled apart for the first attempt, which has nothing to subtract."""
    if not jax.tree.leaves(args.origins):
        return run(Origin())
    return cond(attempt > 0, lambda: run(args.load(args.origins, at, count)), lambda: run(Origin()))


def finalize(
    args: KernelArgs,
    at: IRValue,
    origin_at: IRValue,
    count: IRValue,
    totals: Totals,
    size: IRValue,
    attempt: IRValue,
) -> IRValue | bool:
    """Stores `count` statistics of `size` elements each. Returns whether to attempt them again."""
    problem, results = args.variant.problem, args.results
    if not isinstance(totals, MomentSums):
        store(results.sums, at, count, totals.sums)
        return False
    members = size.emit("sitofp", size, DOUBLE).splat(totals.second)
    members = members if totals.zeroth is None else totals.zeroth
    epsilon = lanes.convert(args.inputs.epsilon.load(at.constant(0), memory.SCALAR), DOUBLE)
    shift, var = moments.central_moments(xp, members, totals.first, totals.second)

    def widened(origin: Origin) -> Origin:
        def part(buffer: Buffer | None, value: IRValue | None, first: float) -> IRValue | None:
            if buffer is None:
                return None
            return var.constant(first) if value is None else lanes.convert(value, DOUBLE)

        return Origin(*map(part, args.origins, origin, _FIRST_ORIGIN))

    origin = by_attempt(args, attempt, origin_at, count, widened)
    pivot = prescale = retry = None
    if shift is not None:
        retry = shift * shift > var * _FARTHEST_MEAN[args.variant.measured_dtype] ** 2
    if origin.inverse_prescale is not None:
        # Constant data needs no prescale, and a large one would turn epsilon into 0.
        prescale = lanes.where(var == 0, 1.0, 1 / origin.inverse_prescale)
        shift = None if shift is None else shift / origin.inverse_prescale
        if args.compute != DOUBLE:
            var, prescale = var * prescale * prescale, None
    if shift is not None:
        # The pivot is the mean rounded to the compute dtype, and the shift is the remainder.
        before = origin.pivot
        pivot = lanes.convert(lanes.convert(before + shift, args.compute), DOUBLE)
        shift = (before - pivot) + shift
    shifted = ShiftedMoments(pivot, shift, prescale, var, members)
    statistics = moments.statistics(xp, problem, shifted, epsilon)
    store(results.moments, at, count, _with_prescale(problem, shifted, epsilon))
    store(results.statistics, at, count, statistics)

    inverse_prescale = None
    if origin.inverse_prescale is not None:
        inverse_prescale = _inverse_prescale(problem, totals.second, epsilon)
        extreme = (inverse_prescale < 1) | (inverse_prescale > 1)
        retry = extreme if retry is None else retry | extreme
    if retry is None:
        return False
    retry = retry & (attempt == 0) & memory.first_lanes(count)

    def store_origins() -> None:
        """Lanes that were fine repeat their first attempt, so no statistic depends on another."""
        for buffer, better, first in zip(
            args.origins, Origin(pivot, inverse_prescale), _FIRST_ORIGIN, strict=True
        ):
            if buffer is not None:
                buffer.store(origin_at, count, lanes.where(retry, better, first))

    any_retry = lanes.any_lane(retry)
    if args.variant.layout == "columns":
        store_origins()  # Another vector of the tile may ask for a second attempt at all of it.
    else:
        cond(any_retry, store_origins, lambda: None)
    return any_retry


def _inverse_prescale(problem: Problem, squares: IRValue, epsilon: IRValue) -> IRValue:
    """1 / prescale for a second attempt: 1, unless the first one's squares were extreme.

    Data whose sum of squares is above `far` is divided by it; below its inverse, multiplied.
    """
    far = 2.0**600 if problem.compute_dtype == "float64" else 2.0**72
    floor = epsilon * epsilon if problem.denominator == "norm" else epsilon
    # Squares that underflow do no harm beside a larger epsilon.
    usual = lanes.where(squares + floor < 1 / far, far, squares.constant(1))
    return lanes.where(squares > far, 1 / far, usual)


def _with_prescale(problem: Problem, shifted: ShiftedMoments, epsilon: IRValue) -> ShiftedMoments:
    """The moments as they are returned: always with a prescale, which fits the compute dtype."""
    fitted = moments.with_prescale(xp, problem, shifted._replace(prescale=None), epsilon)
    if shifted.prescale is None:
        return fitted
    return jax.tree.map(functools.partial(lanes.where, shifted.prescale == 1), fitted, shifted)
