"""The finalize phase: from a statistic's sums to the statistic, or to a second attempt at it.

The first attempt sums x and its squares as they are, which takes one sweep. If the mean turns out
so far from 0 that the variance would lose its digits, a second sums about that mean (the "shifted
data" algorithm). If float64 squares leave their range, the second also has a prescale.
"""

import functools

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes, memory
from jaxnorm._backends.numba.kernels.accumulators import MomentSums, Totals
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, store
from jaxnorm._backends.numba.kernels.lanes import xp
from jaxnorm._backends.numba.kernels.memory import Buffer, Count
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue, cond
from jaxnorm._backends.numba.sizes import LANES
from jaxnorm._maths import moments
from jaxnorm._maths.problem import Origin, Problem, ShiftedMoments

_FIRST_ORIGIN = Origin(pivot=0.0, inverse_prescale=1.0)
_FAR_PRESCALE = 2.0**600
"""Data whose sum of squares is above this is divided by it; below its inverse, multiplied."""


def load_origin(args: KernelArgs, at: IRValue, count: Count, attempt: IRValue) -> Origin:
    """What an attempt measures from. `at` is an index into `args.origins`."""
    kind = args.compute if count is memory.SCALAR else ir.VectorType(args.compute, LANES)

    def load(buffer: Buffer | None, first: float) -> IRValue | None:
        if buffer is None:
            return None
        return cond(attempt > 0, lambda: buffer.load(at, count), lambda: at.constant(first, kind))

    return Origin(*map(load, args.origins, _FIRST_ORIGIN))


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
    origin = load_origin(args, origin_at, count, attempt)
    pivot = prescale = retry = None
    if shift is not None:
        retry = shift * shift > var * (16 if args.compute == DOUBLE else 1024)
    if args.compute == DOUBLE:
        shift = None if shift is None else shift / origin.inverse_prescale
        # Constant data needs no prescale, and a large one would turn epsilon into 0.
        prescale = lanes.where(var == 0, 1.0, 1 / origin.inverse_prescale)
    if shift is not None:
        # The pivot is the mean rounded to the compute dtype, and the shift is the remainder.
        before = lanes.convert(origin.pivot, DOUBLE)
        pivot = lanes.convert(lanes.convert(before + shift, args.compute), DOUBLE)
        shift = (before - pivot) + shift
    shifted = ShiftedMoments(pivot, shift, prescale, var, members)
    statistics = moments.statistics(xp, problem, shifted, epsilon)
    store(results.moments, at, count, _with_prescale(problem, shifted, epsilon))
    store(results.statistics, at, count, statistics)

    inverse_prescale = None
    if args.compute == DOUBLE:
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
    """1 / prescale for a second attempt: 1, unless the first one's float64 squares were extreme."""
    floor = epsilon * epsilon if problem.denominator == "norm" else epsilon
    # Squares that underflow do no harm beside a larger epsilon.
    tiny = squares + floor < 1 / _FAR_PRESCALE
    usual = lanes.where(tiny, _FAR_PRESCALE, squares.constant(1))
    return lanes.where(squares > _FAR_PRESCALE, 1 / _FAR_PRESCALE, usual)


def _with_prescale(problem: Problem, shifted: ShiftedMoments, epsilon: IRValue) -> ShiftedMoments:
    """The moments as they are returned: always with a prescale, which fits the compute dtype."""
    fitted = moments.with_prescale(xp, problem, shifted._replace(prescale=None), epsilon)
    if shifted.prescale is None:
        return fitted
    return jax.tree.map(functools.partial(lanes.where, shifted.prescale == 1), fitted, shifted)
