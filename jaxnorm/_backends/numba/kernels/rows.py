"""Statistics along contiguous runs: layer and RMS norm, and all norms with channels first.

A few statistics at a time go through all three phases, so x is read from memory once, and their
divisions and square roots share one vector.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax

from jaxnorm._backends.numba.kernels import accumulators, lanes, statistics, sweeps
from jaxnorm._backends.numba.kernels.accumulators import Totals
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, each_buffer, store
from jaxnorm._backends.numba.kernels.memory import SCALAR, stack_buffer
from jaxnorm._backends.numba.kernels.staging import (
    DOUBLE,
    IRValue,
    cond,
    fori_loop,
    inlined,
    staged,
)
from jaxnorm._backends.numba.kernels.sweeps import Context, run_of
from jaxnorm._backends.numba.sizes import BLOCK, LANES, SEGMENT, Rows, Stage
from jaxnorm._maths.problem import Arrays, Origin

_SUM_SLABS = int(Stage.SUM_SLABS)
_BLOCK_ELEMENTS = BLOCK * LANES
_TOTAL_LANES = 4
"""A block's lanes are folded to so many before they are widened, which spares registers."""
type _Pair = tuple[IRValue | None, IRValue | None]


def _over_pieces[Tree](
    args: KernelArgs,
    size: Rows[IRValue],
    outer: IRValue,
    index: IRValue,
    partials: IRValue | None,
    load_constants: Callable[[IRValue, IRValue | None], Arrays],
    body: Callable[[IRValue, Context, Tree], Tree],
    state: Tree,
) -> Tree:
    """Runs `state = body(piece, context, state)` over the pieces of one statistic.

    `index` counts over (middle, inner), and `partials` is where a slab's partial gradients start.
    `load_constants` takes the index of the statistic, and that of its parameters if they have one.
    """
    row = outer * size.middle * size.inner + index
    first = outer * size.outer_stride + index * size.row_stride
    ahead = size.prefetch_distance
    if args.variant.layout == "wide rows":
        # Avoid the integer division where possible: it costs as much as a short row.
        inner = cond(size.inner > 1, lambda: divmod(index, size.inner)[1], lambda: size.inner - 1)
        column = (inner - first) * size.width
        parameters = outer * size.inner * size.width + column
        constants = load_constants(row, None)

        def arrays(at: IRValue, count: IRValue | None) -> Arrays:
            scale, bias = args.load((args.inputs.scale, args.inputs.bias), at + parameters, count)
            return constants._replace(scale=scale, bias=bias)

        return body(
            first, Context(arrays, ahead, None if partials is None else partials + column), state
        )

    def step(number: IRValue, state: Tree) -> Tree:
        piece = first + number * size.piece_stride
        parameter = piece if args.variant.layout == "pieces" else row
        constants = load_constants(row, parameter)
        return body(piece, Context(lambda *_: constants, ahead), state)

    return fori_loop(size.pieces, step, state)


def _row_zeros(args: KernelArgs, zero: IRValue) -> Totals:
    """The sums that are kept over a statistic's pieces. Those with own parameters are finished."""
    finished = args.variant.layout == "pieces"
    return (accumulators.per_statistic if finished else accumulators.zeros)(args, zero)


@staged
def _totals_on_stack(args: KernelArgs, anchor: IRValue) -> Totals:
    """A buffer for each sum, with a slot for each statistic that is finalized at once."""
    return jax.tree.map(lambda _: stack_buffer(anchor, "float64"), _row_zeros(args, anchor))


@staged
def _with_origins_on_stack(args: KernelArgs, anchor: IRValue) -> KernelArgs:
    """One task makes both attempts, so it needs no shared memory for the origins."""
    dtypes = args.variant.origin_dtypes
    origins = jax.tree.map(lambda dtype: stack_buffer(anchor, dtype), dtypes)
    return dataclasses.replace(args, origins=origins)


@staged
def reduce(
    args: KernelArgs,
    size: Rows[IRValue],
    outer: IRValue,
    index: IRValue,
    partials: IRValue,
    attempt: IRValue,
    row_totals: Totals,
    slot: IRValue,
    left: IRValue,
    right: IRValue,
) -> None:
    """Sums from `left` to `right` in each piece of one statistic, into a slot of `row_totals`."""

    zero = accumulators.vector_of_zeros(index, count=_TOTAL_LANES)
    blocks = divmod(right - left + (_BLOCK_ELEMENTS - 1), _BLOCK_ELEMENTS)[0]

    def add_piece(piece: IRValue, context: Context, totals: Totals) -> Totals:
        def add_block(block: IRValue, totals: Totals) -> Totals:
            done = left + block * _BLOCK_ELEMENTS
            span = run_of(piece * size.width + done, lanes.clip(right - done, 0, _BLOCK_ELEMENTS))
            sums = sweeps.reduce(args, span, context)
            return accumulators.add(
                totals, jax.tree.map(lambda s: lanes.fold(s, _TOTAL_LANES), sums)
            )

        return fori_loop(blocks, add_block, totals)

    def add_finished_piece(piece: IRValue, context: Context, totals: Totals) -> Totals:
        sums = add_piece(piece, context, accumulators.zeros(args, zero))
        sums = accumulators.finish(args, piece, SCALAR, jax.tree.map(lanes.add_lanes, sums))
        return accumulators.add(totals, sums)

    def sum_from(origin: Origin) -> Totals:
        def load_constants(row: IRValue, parameter: IRValue | None) -> Arrays:
            if args.computes_statistics:
                return Arrays(origin=origin)
            return sweeps.load_constants(args, row, parameter, SCALAR, with_sums=False)

        over = functools.partial(_over_pieces, args, size, outer, index, partials, load_constants)
        if args.variant.layout == "pieces":
            return over(add_finished_piece, _row_zeros(args, index.constant(0, DOUBLE)))
        return jax.tree.map(lanes.add_lanes, over(add_piece, _row_zeros(args, zero)))

    store(row_totals, slot, SCALAR, statistics.by_attempt(args, attempt, slot, SCALAR, sum_from))


@staged
def finalize(
    args: KernelArgs,
    size: Rows[IRValue],
    row: IRValue,
    count: IRValue,
    attempt: IRValue,
    row_totals: Totals,
) -> IRValue | bool:
    """Finalizes `count` statistics from `row` on. Returns whether to attempt them again."""
    first_slot = row.constant(0)
    totals = each_buffer(lambda buffer: buffer.load(first_slot, count), row_totals)
    if args.variant.layout == "rows":
        totals = accumulators.finish(args, row, count, totals)
    # The apply phase reads these back at once, so fetch the cache lines of later rows early.
    written = (args.results.statistics, args.results.sums)
    each_buffer(lambda buffer: buffer.prefetch(row + 4 * LANES, write=True), written)
    return statistics.finalize(
        args, row, first_slot, count, totals, size.pieces * size.width, attempt
    )


@staged
def apply(
    args: KernelArgs,
    size: Rows[IRValue],
    outer: IRValue,
    index: IRValue,
    left: IRValue,
    right: IRValue,
) -> None:
    def load_constants(row: IRValue, parameter: IRValue | None) -> Arrays:
        return sweeps.load_constants(args, row, parameter, SCALAR, with_sums=True)

    def apply_piece(piece: IRValue, context: Context, _: None) -> None:
        sweeps.apply_run(args, piece * size.width + left, right - left, context)

    _over_pieces(args, size, outer, index, None, load_constants, apply_piece, None)


@staged
def clear_partials(
    args: KernelArgs, start: IRValue, length: IRValue, distance: IRValue | None
) -> None:
    """Zeroes a run of partial gradients, after adding it to the run `distance` back, if given."""
    buffers = (args.results.dscale, args.results.dbias)

    def step(at: IRValue, count: IRValue | None, _: None) -> None:
        if distance is not None:
            both = (args.load(buffers, where, count) for where in (at - distance, at))
            store(buffers, at - distance, count, jax.tree.map(operator.add, *both))
        store(buffers, at, count, (at.constant(0, args.compute),) * 2)

    if args.variant.layout == "wide rows":
        sweeps.sweep(run_of(start, length), step, None)


@staged
def _add_slabs(args: KernelArgs, size: Rows[IRValue], index: IRValue) -> None:
    """Sums one segment of all slabs' partial gradients into the first slab's."""
    buffers, span = (args.results.dscale, args.results.dbias), size.inner * size.width
    outer, segment = divmod(index, divmod(span + (SEGMENT - 1), SEGMENT)[0])

    def step(at: IRValue, count: IRValue | None, _: None) -> None:
        def add_slab(slab: IRValue, totals: _Pair) -> _Pair:
            return accumulators.add(
                totals, args.load(buffers, at + slab * size.levels * span, count)
            )

        zeros = each_buffer(lambda _: accumulators.vector_of_zeros(at), buffers)
        store(buffers, at, count, fori_loop(size.slabs, add_slab, zeros))

    if args.variant.layout == "wide rows":
        start = outer * size.slabs * size.levels * span + segment * SEGMENT
        sweeps.sweep(run_of(start, lanes.clip(span - segment * SEGMENT, 0, SEGMENT)), step, None)


@inlined
def task(given: KernelArgs, size: Rows[int], stage: int, item: int) -> bool:
    """Runs one slab of rows that share their parameters, or sums the slabs' gradients."""
    args = _with_origins_on_stack(given, item)
    if stage == _SUM_SLABS:
        _add_slabs(args, size, item)
        return False
    outer, slab = divmod(item, size.slabs)
    first = slab * size.slab_rows
    last = min(first + size.slab_rows, size.middle)
    row_totals, span = _totals_on_stack(args, item), size.inner * size.width
    # Parameter gradients are summed over a block of rows, then over blocks, to keep sums short.
    slab_sums = item * size.levels * span
    clear_partials(args, slab_sums, size.levels * span, None)
    for block in range(first, last, BLOCK):
        sums = slab_sums if block == first else slab_sums + span
        head, end = block * size.inner, min(block + BLOCK, last) * size.inner
        while head < end:
            count, row = min(size.rows_at_once, end - head), outer * size.middle * size.inner + head
            for attempt in range(2):
                for slot in range(count):
                    reduce(
                        args,
                        size,
                        outer,
                        head + slot,
                        sums,
                        attempt,
                        row_totals,
                        slot,
                        0,
                        size.width,
                    )
                if not finalize(args, size, row, count, attempt, row_totals):
                    break
            for slot in range(count):
                apply(args, size, outer, head + slot, 0, size.width)
            head += count
        if block != first:
            clear_partials(args, sums, span, span)
    return False
