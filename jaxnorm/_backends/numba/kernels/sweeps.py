"""The reduce and apply phases, each a sweep over some vectors of x.

`rows`, `long_rows` and `columns` decide which vectors, and in what order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxnorm._backends.numba.kernels import accumulators, lanes, memory
from jaxnorm._backends.numba.kernels.accumulators import MomentSums, Totals
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, store
from jaxnorm._backends.numba.kernels.lanes import xp
from jaxnorm._backends.numba.kernels.memory import Count
from jaxnorm._backends.numba.kernels.staging import IRValue, fori_loop
from jaxnorm._backends.numba.sizes import LANES
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Origin


class Span(NamedTuple):
    """`whole` full vectors, then `partial` ones of `partial_lanes` elements, all `stride` apart."""

    start: IRValue
    stride: IRValue | int
    whole: IRValue
    partial: IRValue
    partial_lanes: IRValue


def run_of(start: IRValue, length: IRValue) -> Span:
    """A contiguous span."""
    whole, rest = divmod(length, LANES)
    return Span(start, LANES, whole, divmod(rest + (LANES - 1), LANES)[0], rest)


class Context(NamedTuple):
    """What a sweep needs besides the arrays that are as large as x."""

    arrays: Callable[[IRValue, IRValue | None], Arrays]
    """The statistics and parameters that go with the vector at an index of x."""
    prefetch_distance: IRValue
    partials_offset: IRValue | None = None
    """For wide rows: from an index into x to the index into the partial dscale and dbias."""


def load_constants(
    args: KernelArgs, statistic: IRValue, parameter: IRValue | None, count: Count, with_sums: bool
) -> Arrays:
    """Loads statistics and parameters. Only the apply phase can ask for the sums of dx."""
    inputs, results = args.inputs, args.results
    statistics = args.load(inputs.statistics or results.statistics, statistic, count)
    assert statistics is not None
    sums = None
    if with_sums and not args.variant.problem.fixed:
        sums = args.load(inputs.sums or results.sums, statistic, count)
    coefficients = formulas.dx_coefficients(
        statistics, sums, args.load(inputs.dx_coefficients, statistic, count)
    )
    scale = bias = None
    if parameter is not None:
        scale, bias = args.load((inputs.scale, inputs.bias), parameter, count)
    return Arrays(scale=scale, bias=bias, statistics=statistics, dx_coefficients=coefficients)


def _load_elements(
    args: KernelArgs, at: IRValue, count: IRValue | None, context: Context
) -> Arrays:
    inputs = args.inputs
    buffers = {
        name: getattr(inputs, name) for name in ("residual", "mask", "dy", "d_x_plus_residual")
    }
    buffers["x"] = args.results.x_plus_residual or inputs.x
    return context.arrays(at, count)._replace(**args.load(buffers, at, count))


def _powers(args: KernelArgs, at: IRValue, count: IRValue | None, context: Context) -> MomentSums:
    if args.inputs.pre_residual is not None:
        x, pre_residual = args.load((args.inputs.x, args.inputs.pre_residual), at, count)
        args.results.x_plus_residual.store(at, count, x + pre_residual)
    arrays = _load_elements(args, at, count, context)
    pivot, inverse_prescale = arrays.origin or Origin()
    deviation = formulas.keep(xp, arrays.mask, arrays.x if pivot is None else arrays.x - pivot)
    deviation = formulas.times(lanes.convert(deviation, args.summed), inverse_prescale)
    return MomentSums(
        formulas.keep(xp, arrays.mask, deviation.constant(1)), deviation, deviation * deviation
    )


def _summands(args: KernelArgs, at: IRValue, count: IRValue | None, context: Context) -> Arrays:
    arrays = _load_elements(args, at, count, context)
    pulled = formulas.pull_back(xp, args.variant.problem, arrays)
    terms = formulas.summands(args.variant.problem, pulled)
    if context.partials_offset is not None:
        buffers, where = (args.results.dscale, args.results.dbias), at + context.partials_offset
        so_far = args.load(buffers, where, count)
        store(buffers, where, count, tuple(map(formulas.plus, so_far, (terms.dscale, terms.dbias))))
    if args.applies_in_reduce:
        _store_gradients(args, at, count, arrays, pulled)
    if args.variant.layout == "wide rows":
        return terms._replace(sums=formulas.scaled(terms.sums, arrays.scale))
    return terms


def _store_gradients(
    args: KernelArgs, at: IRValue, count: Count, arrays: Arrays, pulled: formulas.Pulled
) -> None:
    dx = formulas.input_gradient(xp, arrays, pulled, arrays.dx_coefficients)
    for buffer, value in ((args.results.dx, dx), (args.results.dresidual, pulled.dz)):
        if buffer is not None:
            buffer.store(at, count, value, args.nontemporal)


def _prefetch(args: KernelArgs, at: IRValue) -> None:
    inputs = args.inputs
    for buffer in (
        inputs.x,
        inputs.pre_residual,
        inputs.residual,
        inputs.dy,
        inputs.d_x_plus_residual,
    ):
        if buffer is not None:
            buffer.prefetch(at)


def sweep[Tree](
    span: Span, step: Callable[[IRValue, IRValue | None, Tree], Tree], state: Tree
) -> Tree:
    """Runs `state = step(at, count, state)` over the vectors of a span."""
    start, stride, whole, partial, count = span
    state = fori_loop(whole, lambda index, state: step(start + index * stride, None, state), state)
    start += whole * stride
    return fori_loop(
        partial, lambda index, state: step(start + index * stride, count, state), state
    )


def reduce(args: KernelArgs, span: Span, context: Context) -> Totals:
    """The sums over a span, lane by lane."""

    def step(at: IRValue, count: IRValue | None, sums: Totals) -> Totals:
        # For rows, the apply phase prefetches: it finds its own input in the cache.
        if args.variant.layout == "columns" or not args.has_apply_phase:
            _prefetch(args, at + context.prefetch_distance)
        terms = (_powers if args.computes_statistics else _summands)(args, at, count, context)
        inside = None if count is None else memory.first_lanes(count)

        def include(total: IRValue | None, term: IRValue) -> IRValue | None:
            return None if total is None else total + formulas.keep(xp, inside, term)

        return jax.tree.map(include, sums, terms, is_leaf=lambda total: total is None)

    sums = accumulators.zeros(args, accumulators.vector_of_zeros(span.start, args.summed))
    return sweep(span, step, sums) if args.variant.reduces else sums


def apply(args: KernelArgs, span: Span, context: Context) -> None:
    """Writes y, or dx, over a span. Writing an element twice does no harm."""
    problem = args.variant.problem

    def step(at: IRValue, count: IRValue | None, _: None) -> None:
        _prefetch(args, at + context.prefetch_distance)
        arrays = _load_elements(args, at, count, context)
        if args.results.y is not None:
            y = formulas.output(xp, problem, arrays)
            args.results.y.store(at, count, y, args.nontemporal)
        else:
            pulled = formulas.pull_back(xp, problem, arrays)
            _store_gradients(args, at, count, arrays, pulled)

    if args.has_apply_phase:
        sweep(span, step, None)


def apply_run(args: KernelArgs, start: IRValue, length: IRValue, context: Context) -> None:
    """Writes a contiguous run, as up to three spans.

    The middle one is aligned if it is stored past the cache. Partial stores are slow without
    AVX-512, so the other two are one whole vector each, which overlaps it.
    """
    zero, short = start.constant(0), length < LANES
    lead = lanes.where(args.nontemporal & (length >= LANES), (0 - start) & (LANES - 1), 0)
    whole, rest = divmod(length - lead, LANES)
    begin = lanes.where(lead > 0, zero, 1)
    end = lanes.where((rest > 0) & (length >= LANES), zero + 3, 2)

    def part(index: IRValue, _: None) -> None:
        index += begin
        offset = lanes.where(index == 1, lead, lanes.where(index == 0, 0, length - LANES))
        vectors = lanes.where(index == 1, whole, 1), lanes.where(short, zero + 1, 0)
        apply(args, Span(start + offset, LANES, *vectors, length), context)

    fori_loop(end - begin, part, None)
