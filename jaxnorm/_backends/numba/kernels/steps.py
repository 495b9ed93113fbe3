"""What a kernel does to one vector, or to one statistic. `rows` and `columns` loop over these.

Both directions have the same three phases: gather sums over a statistic's elements, settle the
statistic, and emit results element by element. A variant leaves out the phases it has no use for.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes, memory
from jaxnorm._backends.numba.kernels.lanes import xp
from jaxnorm._backends.numba.kernels.memory import Buffer
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue, choose, repeat
from jaxnorm._backends.numba.sizes import LANES, Variant
from jaxnorm._maths import formulas, moments
from jaxnorm._maths.problem import Arrays, Origin, Problem, ShiftedMoments

_FAR_PRESCALE = 2.0**600
"""Data whose sum of squares is above this is divided by it; below its inverse, multiplied."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The buffers of one call."""

    inputs: Arrays
    results: Arrays
    scratch: Any
    streams: IRValue
    """Whether to write results past the cache."""
    variant: Variant = dataclasses.field(metadata={"static": True})

    @property
    def compute(self) -> ir.Type:
        return memory.STORAGE[self.variant.problem.compute_dtype.name]

    @property
    def measures(self) -> bool:
        return self.results.statistics is not None

    @property
    def emits_early(self) -> bool:
        """With fixed statistics dx needs no sums, so one sweep does both."""
        return self.variant.problem.fixed and self.variant.gathers

    @property
    def emits_late(self) -> bool:
        return not self.emits_early and any(
            (self.results.y, self.results.dx, self.results.dresidual)
        )

    def load(self, buffers: Any, at: IRValue, count: Any) -> Any:
        def load(buffer: Buffer) -> IRValue:
            value = buffer.load(at, count)
            return value if buffer.dtype == "bool" else lanes.convert(value, self.compute)

        return each_buffer(load, buffers)


def each_buffer(function: Callable[[Buffer], Any], buffers: Any) -> Any:
    return jax.tree.map(function, buffers, is_leaf=lambda node: isinstance(node, Buffer))


def store(buffers: Any, at: IRValue, count: Any, values: Any) -> None:
    """Stores those of the values that have a buffer."""

    def store(buffer: Buffer | None, value: IRValue) -> None:
        if buffer is not None:
            buffer.store(at, count, value)

    jax.tree.map(store, buffers, values, is_leaf=lambda node: isinstance(node, Buffer | None))


def store_parameter_gradients(call: Call, at: IRValue, count: Any, sums: Any) -> None:
    if not call.measures:
        store((call.results.dscale, call.results.dbias), at, count, (sums.dscale, sums.dbias))


class Span(NamedTuple):
    """`whole` full vectors, then `partial` ones of `count` elements, all `stride` apart."""

    start: IRValue
    stride: IRValue | int
    whole: IRValue
    partial: IRValue
    count: IRValue  # type: ignore[assignment]


def run_of(start: IRValue, length: IRValue) -> Span:
    """A contiguous span."""
    whole, rest = divmod(length, LANES)
    return Span(start, LANES, whole, divmod(rest + (LANES - 1), LANES)[0], rest)


class Context(NamedTuple):
    """What a sweep needs beside the arrays that are as large as x."""

    arrays: Callable[[IRValue, IRValue | None], Arrays]
    """The statistics and parameters that go with the vector at an index of x."""
    ahead: IRValue
    """How far to prefetch."""
    partials: IRValue | None = None
    """Where gradients of parameters that vary along the sweep are summed, relative to x."""


def _origin(call: Call, at: IRValue, count: Any, attempt: IRValue) -> Origin:
    """The pivot that an attempt sums about and, in float64 only, its 1 / prescale in place of rstd.

    Lanes that were fine repeat their first attempt, so no statistic depends on another.
    """
    stored = call.load(call.results.statistics, at, count)

    def pick(requested: IRValue, usual: float) -> IRValue:
        return choose(
            attempt > 0,
            lambda: lanes.where(stored.element_weight < 0, requested, usual),
            lambda: requested.constant(usual),
        )

    pivot = None if stored.pivot is None else pick(stored.pivot, 0.0)
    return Origin(pivot, pick(stored.rstd, 1.0) if call.compute == DOUBLE else None)


def constants(
    call: Call, statistic: IRValue, parameter: IRValue | None, count: Any, attempt: Any
) -> Arrays:
    """Loads statistics and parameters. `attempt` is `None` for one that emits."""
    inputs, results = call.inputs, call.results
    if call.measures and attempt is not None:
        return Arrays(origin=_origin(call, statistic, count, attempt))
    statistics = call.load(inputs.statistics or results.statistics, statistic, count)
    sums = None
    if attempt is None and not call.variant.problem.fixed:
        sums = call.load(inputs.sums or results.sums, statistic, count)
    coefficients = formulas.dx_coefficients(
        statistics, sums, call.load(inputs.dx_coefficients, statistic, count)
    )
    scale = bias = None
    if parameter is not None:
        scale, bias = call.load((inputs.scale, inputs.bias), parameter, count)
    return Arrays(scale=scale, bias=bias, statistics=statistics, dx_coefficients=coefficients)


def _elements(call: Call, at: IRValue, count: Any, context: Context) -> Arrays:
    inputs = call.inputs
    streams = {
        name: getattr(inputs, name) for name in ("residual", "mask", "dy", "d_x_plus_residual")
    }
    streams["x"] = call.results.x_plus_residual or inputs.x
    return context.arrays(at, count)._replace(**call.load(streams, at, count))


class Powers(NamedTuple):
    """Sums of d^0, d^1 and d^2, where d = (x - pivot) / prescale, in float64.

    No square of a float32 overflows or underflows there, so only float64 input has a prescale.
    """

    count: Any
    first: Any
    second: Any


def _summed(call: Call, value: Any) -> Any:
    """The record of a variant's sums, with `value` in each field that it has."""
    if call.measures:
        masked, centered = call.inputs.mask is not None, call.variant.problem.centered
        return Powers(value if masked else None, value if centered else None, value)
    buffers = Arrays(sums=call.results.sums)
    if call.variant.layout != "wide rows":
        buffers = buffers._replace(dscale=call.results.dscale, dbias=call.results.dbias)
    return each_buffer(lambda _: value, buffers)


def zeros(call: Call, any_value: IRValue, element: ir.Type | None = None) -> Any:
    element = element or (DOUBLE if call.measures else call.compute)
    return _summed(call, any_value.constant(0, ir.VectorType(element, LANES)))


def add(totals: Any, sums: Any) -> Any:
    return jax.tree.map(lambda total, part: total + lanes.convert(part, DOUBLE), totals, sums)


def _powers(call: Call, at: IRValue, count: Any, context: Context) -> Powers:
    if call.inputs.pre_residual is not None:
        x, pre_residual = call.load((call.inputs.x, call.inputs.pre_residual), at, count)
        call.results.x_plus_residual.store(at, count, x + pre_residual)
    arrays = _elements(call, at, count, context)
    pivot, inverse_prescale = arrays.origin or Origin()
    deviation = formulas.keep(xp, arrays.mask, arrays.x if pivot is None else arrays.x - pivot)
    deviation = formulas.times(lanes.convert(deviation, DOUBLE), inverse_prescale)
    return Powers(
        formulas.keep(xp, arrays.mask, deviation.constant(1)), deviation, deviation * deviation
    )


def _summands(call: Call, at: IRValue, count: Any, context: Context) -> Arrays:
    arrays = _elements(call, at, count, context)
    pulled = formulas.pull_back(xp, call.variant.problem, arrays)
    terms = formulas.summands(call.variant.problem, pulled)
    if context.partials is not None:
        buffers, where = (call.results.dscale, call.results.dbias), at + context.partials
        so_far = call.load(buffers, where, count)
        store(buffers, where, count, tuple(map(formulas.plus, so_far, (terms.dscale, terms.dbias))))
    if call.emits_early:
        _store_gradients(call, at, count, arrays, pulled)
    return terms._replace(sums=formulas.scaled(terms.sums, arrays.scale))


def _store_gradients(call: Call, at: IRValue, count: Any, arrays: Arrays, pulled: Any) -> None:
    dx = formulas.input_gradient(xp, arrays, pulled, arrays.dx_coefficients)
    for buffer, value in ((call.results.dx, dx), (call.results.dresidual, pulled.dz)):
        if buffer is not None:
            buffer.store(at, count, value, call.streams)


def _prefetch(call: Call, at: IRValue) -> None:
    inputs = call.inputs
    for buffer in (
        inputs.x,
        inputs.pre_residual,
        inputs.residual,
        inputs.dy,
        inputs.d_x_plus_residual,
    ):
        if buffer is not None:
            buffer.prefetch(at)


def sweep(
    span: Span, step: Callable[[IRValue, IRValue | None, Any], Any], state: Any = None
) -> Any:
    """Runs `state = step(at, count, state)` over the vectors of a span."""
    start, stride, whole, partial, count = span
    state = repeat(whole, lambda index, state: step(start + index * stride, None, state), state)
    start += whole * stride
    return repeat(partial, lambda index, state: step(start + index * stride, count, state), state)


def gather(call: Call, span: Span, context: Context) -> Any:
    """The sums over a span, lane by lane."""

    def step(at: IRValue, count: IRValue | None, sums: Any) -> Any:
        if call.variant.layout == "columns" or not call.emits_late:
            _prefetch(call, at + context.ahead)
        terms = (_powers if call.measures else _summands)(call, at, count, context)
        inside = None if count is None else memory.first_lanes(count)

        def include(total: IRValue | None, term: IRValue) -> IRValue | None:
            return None if total is None else total + formulas.keep(xp, inside, term)

        return jax.tree.map(include, sums, terms, is_leaf=lambda total: total is None)

    sums = zeros(call, span.start)
    return sweep(span, step, sums) if call.variant.gathers else sums


def emit(call: Call, start: IRValue, length: IRValue, context: Context) -> None:
    """Writes y, or dx, over a contiguous run."""
    problem = call.variant.problem

    def step(at: IRValue, count: IRValue | None, _: None) -> None:
        _prefetch(call, at + context.ahead)
        arrays = _elements(call, at, count, context)
        if call.results.y is not None:
            call.results.y.store(at, count, formulas.output(xp, problem, arrays), call.streams)
        else:
            _store_gradients(call, at, count, arrays, formulas.pull_back(xp, problem, arrays))

    if call.emits_late:
        # Only aligned vectors can be streamed, so the run may start with a short one.
        head = lanes.clip(lanes.where(call.streams, (0 - start) & (LANES - 1), 0), 0, length)
        choose(head > 0, lambda: step(start, head, None), lambda: None)
        sweep(run_of(start + head, length - head), step)


def settle(
    call: Call, at: IRValue, count: Any, totals: Any, size: IRValue, attempt: IRValue
) -> Any:
    """Stores what a statistic's totals imply, and tells whether they must be gathered again.

    The first attempt sums about 0, unscaled. Where the mean turns out so far from 0 that the
    variance would lose its digits, or float64 squares leave their range, the second sums about that
    mean, in a prescale that fits. A negative weight asks for it.
    """
    problem, results = call.variant.problem, call.results
    if not call.measures:
        store(results.sums, at, count, totals.sums)
        return False
    members = size.emit("sitofp", size, DOUBLE).spread(totals.second)
    members = members if totals.count is None else totals.count
    epsilon = lanes.convert(call.inputs.epsilon.load(at.constant(0), memory.SCALAR), DOUBLE)
    shift, var = moments.central_moments(xp, members, totals.first, totals.second)
    origin = _origin(call, at, count, attempt)
    pivot = prescale = retry = None
    if shift is not None:
        retry = shift * shift > var * (16 if call.compute == DOUBLE else 1024)
    if call.compute == DOUBLE:
        shift = None if shift is None else shift / origin.inverse_prescale
        # Constant data needs no prescale, and a large one would turn epsilon into 0.
        prescale = lanes.where(var == 0, 1.0, 1 / origin.inverse_prescale)
    if shift is not None:
        before = lanes.convert(origin.pivot, DOUBLE)
        pivot = lanes.convert(lanes.convert(before + shift, call.compute), DOUBLE)
        shift = (before - pivot) + shift
    shifted = ShiftedMoments(pivot, shift, prescale, var, members)
    statistics = moments.statistics(xp, problem, shifted, epsilon)
    store(results.moments, at, count, _with_prescale(problem, shifted, epsilon))

    inverse_prescale = None
    if call.compute == DOUBLE:
        inverse_prescale = _inverse_prescale(problem, totals.second, epsilon)
        extreme = (inverse_prescale < 1) | (inverse_prescale > 1)
        retry = extreme if retry is None else retry | extreme
    if retry is None:
        store(results.statistics, at, count, statistics)
        return False
    retry = retry & (attempt == 0) & memory.first_lanes(count)
    statistics = statistics._replace(
        element_weight=lanes.where(retry, -1.0, statistics.element_weight),
        rstd=statistics.rstd
        if inverse_prescale is None
        else lanes.where(retry, inverse_prescale, statistics.rstd),
    )
    store(results.statistics, at, count, statistics)
    return lanes.any_lane(retry)


def _inverse_prescale(problem: Problem, squares: IRValue, epsilon: IRValue) -> IRValue:
    """1 / prescale for a second attempt: 1, unless the first one's float64 squares were extreme."""
    floor = epsilon * epsilon if problem.denominator == "norm" else epsilon
    # Squares that underflow do no harm beside a larger epsilon.
    tiny = squares + floor < 1 / _FAR_PRESCALE
    usual = lanes.where(tiny, _FAR_PRESCALE, squares.constant(1))
    return lanes.where(squares > _FAR_PRESCALE, 1 / _FAR_PRESCALE, usual)


def _with_prescale(problem: Problem, shifted: ShiftedMoments, epsilon: IRValue) -> ShiftedMoments:
    """The shifted as it is stored: always with a prescale."""
    fitted = moments.with_prescale(xp, problem, shifted._replace(prescale=None), epsilon)
    if shifted.prescale is None:
        return fitted
    return jax.tree.map(functools.partial(lanes.where, shifted.prescale == 1), fitted, shifted)
