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
    Tree,
    fori_loop,
    inlined,
    staged,
)
from jaxnorm._backends.numba.kernels.sweeps import Context, Span
from jaxnorm._backends.numba.sizes import LANES, Columns, Stage
from jaxnorm._maths.problem import Arrays

_FINALIZE, _APPLY = int(Stage.FINALIZE), int(Stage.APPLY)
_STRIP = 8
"""How many rows are summed in registers, and how many rows ahead x is prefetched."""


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


def _slots(args: KernelArgs, size: Columns[IRValue], number: IRValue, column: IRValue) -> Totals:
    """Where each of a chunk's sums is in the scratch buffer."""
    leaves, tree = jax.tree.flatten(accumulators.zeros(args, number))
    starts = ((number * len(leaves) + slot) * size.width + column for slot in range(len(leaves)))
    return jax.tree.unflatten(tree, starts)


def _read(
    args: KernelArgs, size: Columns[IRValue], number: IRValue, column: IRValue, count: Count
) -> Totals:
    return jax.tree.map(
        lambda at: _scratch(args).load(at, count), _slots(args, size, number, column)
    )


def _write(
    args: KernelArgs,
    size: Columns[IRValue],
    number: IRValue,
    column: IRValue,
    count: Count,
    sums: Totals,
) -> None:
    slots = _slots(args, size, number, column)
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
    _write(args, size, chunk.number, column, count, accumulators.zeros(args, column, DOUBLE))


@staged
def _reduce(
    args: KernelArgs,
    size: Columns[IRValue],
    chunk: Chunk,
    row: IRValue,
    column: IRValue,
    attempt: IRValue,
) -> None:
    """Adds a strip, one vector wide and a few rows high, to the chunk's sums."""
    count, rows = _count(chunk, column), lanes.clip(chunk.bottom - row, 0, _STRIP)
    whole = lanes.where(count == LANES, rows, 0)
    span = Span(chunk.start + row * size.width + column, size.width, whole, rows - whole, count)
    if args.computes_statistics:
        at = chunk.outer * size.width + column
        constants = Arrays(origin=statistics.load_origin(args, at, count, attempt))
    else:
        constants = _constants(args, size, chunk, column, count, with_sums=False)
    sums = sweeps.reduce(args, span, Context(lambda *_: constants, size.width * _STRIP))
    place = (args, size, chunk.number, column, count)
    _write(*place, accumulators.add(_read(*place), sums))


@staged
def _apply(args: KernelArgs, size: Columns[IRValue], chunk: Chunk, row: IRValue) -> None:
    start = chunk.start + row * size.width

    def arrays(at: IRValue, count: IRValue | None) -> Arrays:
        return _constants(args, size, chunk, at - start, count, with_sums=True)

    context = Context(arrays, size.width * _STRIP)
    sweeps.apply(args, start + chunk.left, chunk.right - chunk.left, context)


@staged
def _add_chunks(args: KernelArgs, size: Columns[IRValue], first: Chunk, column: IRValue) -> None:
    """Sums a work item's chunks into its first, and stores each example's parameter gradients."""
    count, zeros = _count(first, column), accumulators.zeros(args, column, DOUBLE)

    def add_example(example: IRValue, totals: Totals) -> Totals:
        def add_chunk(part: IRValue, sums: Totals) -> Totals:
            number = first.number + example * size.example_chunks + part
            return accumulators.add(sums, _read(args, size, number, column, count))

        sums = fori_loop(size.example_chunks, add_chunk, zeros)
        at = (first.example + example) * size.width + column
        accumulators.store_parameter_gradients(args, at, count, sums)
        return accumulators.add(totals, sums)

    _write(args, size, first.number, column, count, fori_loop(size.examples, add_example, zeros))


@staged
def _pool_group(args: KernelArgs, size: Columns[IRValue], first: Chunk, start: IRValue) -> None:
    """Where a statistic spans several columns, replaces the sums of each by their total."""
    channels = divmod(size.width, size.repeats)[0]

    def each_column(step: Callable[[IRValue, Tree], Tree], state: Tree) -> Tree:
        def each_member(copy: IRValue, state: Tree) -> Tree:
            head = start + copy * channels
            return fori_loop(size.group, lambda member, state: step(head + member, state), state)

        return fori_loop(size.repeats, each_member, state)

    place = (args, size, first.number)
    zeros = jax.tree.map(lambda _: start.constant(0, DOUBLE), accumulators.zeros(args, start))
    totals = each_column(lambda at, sums: accumulators.add(sums, _read(*place, at, SCALAR)), zeros)
    each_column(lambda at, _: _write(*place, at, SCALAR, totals), None)


@staged
def _finalize(
    args: KernelArgs, size: Columns[IRValue], first: Chunk, column: IRValue, attempt: IRValue
) -> IRValue | bool:
    count = _count(first, column)
    totals = _read(args, size, first.number, column, count)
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
        for row in range(chunk.top, chunk.bottom):
            _apply(args, size, chunk, row)
    elif stage < _FINALIZE:
        for column in range(chunk.left, chunk.tile_right, LANES):
            _clear(args, size, chunk, column)
        for row in range(chunk.top, chunk.bottom, _STRIP):
            for column in range(chunk.left, chunk.right, LANES):
                _reduce(args, size, chunk, row, column, attempt)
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
