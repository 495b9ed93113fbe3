"""Statistics down columns: batch, instance and group norm with channels last.

A work item is a tile of columns over all of its rows, cut into chunks. Each chunk leaves its sums
in the scratch buffer. They are added in order, so the result does not depend on which thread ran
which chunk.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxnorm._backends.numba.kernels import accumulators, lanes, statistics, sweeps
from jaxnorm._backends.numba.kernels.accumulators import Totals
from jaxnorm._backends.numba.kernels.arguments import KernelArgs
from jaxnorm._backends.numba.kernels.memory import SCALAR, Buffer, Count
from jaxnorm._backends.numba.kernels.staging import (
    DOUBLE,
    IRValue,
    fori_loop,
    inlined,
    staged,
)
from jaxnorm._backends.numba.kernels.sweeps import Context, Span
from jaxnorm._backends.numba.sizes import LANES, MOST_SUMS, Columns, Stage
from jaxnorm._maths.problem import Arrays, Origin

_FINALIZE, _APPLY = int(Stage.FINALIZE), int(Stage.APPLY)


class Chunk(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right` of one example."""

    outer: IRValue
    example: IRValue
    """Counted over all outer indices."""
    number: IRValue
    """The chunk's place in the scratch buffer."""
    start: IRValue
    """Where in x the example starts."""
    top: IRValue
    bottom: IRValue
    left: IRValue
    right: IRValue
    tile_right: IRValue
    """The same as `right`, except that the row of leftover elements ends before it."""


@staged
def _locate(size: Columns[IRValue], item: IRValue, index: IRValue) -> Chunk:
    (outer, tile), (example, part) = divmod(item, size.tiles), divmod(index, size.example_chunks)
    example += outer * size.examples
    start = example * (size.rows * size.width + size.leftover)
    top, left = lanes.clip(part * size.chunk_rows, 0, size.rows), tile * size.tile_width
    bottom = lanes.clip(top + size.chunk_rows, 0, size.rows)
    tile_right = lanes.clip(left + size.tile_width, 0, size.width)
    bottom, right = (
        lanes.where(top == size.rows, *pair)
        for pair in ((top + 1, bottom), (size.leftover, tile_right))
    )
    return Chunk(
        outer, example, outer * size.chunks + index, start, top, bottom, left, right, tile_right
    )


def _count(chunk: Chunk, column: IRValue) -> IRValue:
    return lanes.clip(chunk.right - column, 0, LANES)


def _scratch(args: KernelArgs) -> Buffer:
    assert args.scratch is not None
    return args.scratch


def _slots(size: Columns[IRValue], number: IRValue, column: IRValue, like: Totals) -> Totals:
    """Where each of a chunk's sums is in the scratch buffer."""
    leaves, tree = jax.tree.flatten(like)
    starts = ((number * MOST_SUMS + slot) * size.width + column for slot in range(len(leaves)))
    return jax.tree.unflatten(tree, starts)


def _read(args: KernelArgs, slots: Totals, count: Count) -> Totals:
    return jax.tree.map(lambda at: _scratch(args).load(at, count), slots)


def _write(args: KernelArgs, slots: Totals, count: Count, sums: Totals) -> None:
    jax.tree.map(lambda at, value: _scratch(args).store(at, count, value), slots, sums)


def _constants(
    args: KernelArgs,
    size: Columns[IRValue],
    chunk: Chunk,
    column: IRValue,
    count: Count,
    with_sums: bool,
) -> Arrays:
    statistic, parameter = (index * size.width + column for index in (chunk.outer, chunk.example))
    return sweeps.load_constants(args, statistic, parameter, count, with_sums)


@staged
def _clear(args: KernelArgs, size: Columns[IRValue], chunk: Chunk, column: IRValue) -> None:
    count = lanes.clip(chunk.tile_right - column, 0, LANES)
    zeros = accumulators.zeros(args, accumulators.vector_of_zeros(column))
    _write(args, _slots(size, chunk.number, column, zeros), count, zeros)


def _over_strips(
    size: Columns[IRValue],
    chunk: Chunk,
    body: Callable[[Span, IRValue, IRValue | None], None],
    overlapping: bool = False,
) -> None:
    """Runs `body(span, column, count)` over a chunk's strips: one vector wide, a few rows high.

    If `overlapping`, the last strip is moved left to fill its vectors, where there is room.
    """
    columns = sweeps.run_of(chunk.left, chunk.right - chunk.left)
    last = chunk.right - LANES
    if overlapping:
        moved = lanes.where(columns.whole > 0, columns.partial, 0)
        columns = columns._replace(whole=columns.whole + moved, partial=columns.partial - moved)

    def band(index: IRValue, _: None) -> None:
        top = chunk.top + index * size.strip_rows
        rows = lanes.clip(chunk.bottom - top, 0, size.strip_rows)

        def strip(column: IRValue, count: IRValue | None, _: None) -> None:
            if overlapping and count is None:
                column = lanes.where(column > last, last, column)
            start, none = chunk.start + top * size.width + column, rows.constant(0)
            vectors = (rows, none, none) if count is None else (none, rows, count)
            body(Span(start, size.width, *vectors), column, count)

        sweeps.sweep(columns, strip, None)

    fori_loop(
        divmod(chunk.bottom - chunk.top + size.strip_rows - 1, size.strip_rows)[0], band, None
    )


@staged
def _reduce(args: KernelArgs, size: Columns[IRValue], chunk: Chunk, attempt: IRValue) -> None:
    """Adds each strip to the chunk's sums."""

    def add_strip(span: Span, column: IRValue, count: IRValue | None) -> None:
        def sum_from(origin: Origin) -> Totals:
            constants = Arrays(origin=origin)
            if not args.computes_statistics:
                constants = _constants(args, size, chunk, column, count, with_sums=False)
            context = Context(lambda *_: constants, size.width * size.strip_rows)
            return sweeps.reduce(args, span, context)

        at = chunk.outer * size.width + column
        sums = statistics.by_attempt(args, attempt, at, count, sum_from)
        slots = _slots(size, chunk.number, column, sums)
        _write(args, slots, count, accumulators.add(_read(args, slots, count), sums))

    _over_strips(size, chunk, add_strip)


@staged
def _apply(args: KernelArgs, size: Columns[IRValue], chunk: Chunk) -> None:
    def write_strip(span: Span, column: IRValue, count: IRValue | None) -> None:
        constants = _constants(args, size, chunk, column, count, with_sums=True)
        context = Context(lambda *_: constants, size.width * size.strip_rows)
        sweeps.apply(args, span, context)

    _over_strips(size._replace(strip_rows=size.apply_rows), chunk, write_strip, overlapping=True)


@staged
def _add_chunks(args: KernelArgs, size: Columns[IRValue], first: Chunk, column: IRValue) -> None:
    """Sums a work item's chunks into its first, and stores each example's parameter gradients."""
    count, zero = _count(first, column), accumulators.vector_of_zeros(column)

    def add_example(example: IRValue, totals: Totals) -> Totals:
        def add_chunk(part: IRValue, sums: Totals) -> Totals:
            number = first.number + example * size.example_chunks + part
            return accumulators.add(sums, _read(args, _slots(size, number, column, sums), count))

        sums = fori_loop(size.example_chunks, add_chunk, accumulators.zeros(args, zero))
        at = (first.example + example) * size.width + column
        return accumulators.add(totals, accumulators.finish(args, at, count, sums))

    totals = fori_loop(size.examples, add_example, accumulators.per_statistic(args, zero))
    _write(args, _slots(size, first.number, column, totals), count, totals)


@staged
def _pool_group(args: KernelArgs, size: Columns[IRValue], first: Chunk, start: IRValue) -> None:
    """Where a statistic spans several columns, replaces the sums of each by their total."""
    channels = divmod(size.width, size.repeats)[0]
    zeros = accumulators.per_statistic(args, start.constant(0, DOUBLE))

    def each_column[Tree](step: Callable[[Totals, Tree], Tree], state: Tree) -> Tree:
        def each_member(copy: IRValue, state: Tree) -> Tree:
            def visit(member: IRValue, state: Tree) -> Tree:
                return step(
                    _slots(size, first.number, start + copy * channels + member, zeros), state
                )

            return fori_loop(size.group, visit, state)

        return fori_loop(size.repeats, each_member, state)

    totals = each_column(lambda at, sums: accumulators.add(sums, _read(args, at, SCALAR)), zeros)
    each_column(lambda at, _: _write(args, at, SCALAR, totals), None)


@staged
def _finalize(
    args: KernelArgs, size: Columns[IRValue], first: Chunk, column: IRValue, attempt: IRValue
) -> IRValue | bool:
    count, like = _count(first, column), accumulators.per_statistic(args, column)
    totals = _read(args, _slots(size, first.number, column, like), count)
    at = first.outer * size.width + column
    return statistics.finalize(args, at, at, count, totals, size.members, attempt)


@inlined
def task(args: KernelArgs, size: Columns[int], stage: int, index: int) -> bool:
    """Runs one stage of one chunk, or finalizes the work item of which it is the first."""
    item, part = divmod(index, size.chunks)
    # The apply phase runs backwards, to start with the rows that are still in the cache.
    chunk = _locate(size, item, size.chunks - 1 - part if stage == _APPLY else part)
    attempt, retry = stage & 1, False
    if stage == _APPLY:
        _apply(args, size, chunk)
    elif stage < _FINALIZE:
        for column in range(chunk.left, chunk.tile_right, LANES):
            _clear(args, size, chunk, column)
        _reduce(args, size, chunk, attempt)
    else:
        for column in range(chunk.left, chunk.right, LANES):
            _add_chunks(args, size, chunk, column)
        if size.group > 1 or size.repeats > 1:
            right = min(chunk.right, size.width // size.repeats)
            for group in range(chunk.left // size.group, right // size.group):
                _pool_group(args, size, chunk, group * size.group)
        for column in range(chunk.left, chunk.right, LANES):
            retry |= _finalize(args, size, chunk, column, attempt)
    return retry
