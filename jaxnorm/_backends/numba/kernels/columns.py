"""Statistics down columns: batch, instance and group norm with channels last.

A unit is a tile of columns over all of its rows, cut into chunks. Each chunk leaves its sums in the
scratch buffer, and they are added in order, so the bits do not depend on who ran which chunk.
"""

from typing import Any, NamedTuple

import jax

from jaxnorm._backends.numba.kernels import lanes, steps
from jaxnorm._backends.numba.kernels.memory import SCALAR
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue, loop, repeat, staged
from jaxnorm._backends.numba.kernels.steps import Call, Context, Span
from jaxnorm._backends.numba.sizes import LANES, Columns, Stage
from jaxnorm._maths.problem import Arrays

_SETTLE, _EMIT = int(Stage.SETTLE), int(Stage.EMIT)
_STRIP = 8
"""How many rows are summed in registers, and how many rows ahead x is prefetched."""


class Chunk(NamedTuple):
    outer: Any
    example: Any
    """Counted over all outer indices, as `number` is."""
    number: Any
    start: Any
    """Where in x the example starts."""
    top: Any
    bottom: Any
    left: Any
    right: Any
    edge: Any
    """The tile's right edge, which a row of leftovers does not reach."""


@staged
def _locate(size: Columns, unit: IRValue, index: IRValue) -> Chunk:
    (outer, tile), (example, part) = divmod(unit, size.tiles), divmod(index, size.example_chunks)
    example += outer * size.examples
    start = example * (size.rows * size.width + size.leftover)
    top, left = lanes.clip(part * size.chunk_rows, 0, size.rows), tile * size.tile_width
    bottom = lanes.clip(top + size.chunk_rows, 0, size.rows)
    edge = lanes.clip(left + size.tile_width, 0, size.width)
    bottom, right = (
        lanes.where(top == size.rows, *pair) for pair in ((top + 1, bottom), (size.leftover, edge))
    )
    return Chunk(outer, example, outer * size.chunks + index, start, top, bottom, left, right, edge)


def _count(chunk: Chunk, column: IRValue) -> IRValue:
    return lanes.clip(chunk.right - column, 0, LANES)


def _slots(call: Call, size: Columns, number: IRValue, column: IRValue) -> Any:
    """Where each of a chunk's sums is in the scratch buffer."""
    leaves, tree = jax.tree.flatten(steps.zeros(call, number))
    starts = ((number * len(leaves) + slot) * size.width + column for slot in range(len(leaves)))
    return jax.tree.unflatten(tree, starts)


def _read(call: Call, size: Columns, number: IRValue, column: IRValue, count: Any) -> Any:
    return jax.tree.map(lambda at: call.scratch.load(at, count), _slots(call, size, number, column))


def _write(
    call: Call, size: Columns, number: IRValue, column: IRValue, count: Any, sums: Any
) -> None:
    slots = _slots(call, size, number, column)
    jax.tree.map(lambda at, value: call.scratch.store(at, count, value), slots, sums)


def _constants(
    call: Call, size: Columns, chunk: Chunk, column: IRValue, count: Any, attempt: Any
) -> Arrays:
    statistic, parameter = (index * size.width + column for index in (chunk.outer, chunk.example))
    return steps.constants(call, statistic, parameter, count, attempt)


@staged
def _clear(call: Call, size: Columns, chunk: Chunk, column: IRValue) -> None:
    count = lanes.clip(chunk.edge - column, 0, LANES)
    _write(call, size, chunk.number, column, count, steps.zeros(call, column, DOUBLE))


@staged
def _gather(
    call: Call, size: Columns, chunk: Chunk, row: IRValue, column: IRValue, attempt: IRValue
) -> None:
    """Adds a strip, one vector wide and a few rows high, to the chunk's sums."""
    count, rows = _count(chunk, column), lanes.clip(chunk.bottom - row, 0, _STRIP)
    whole = lanes.where(count == LANES, rows, 0)
    span = Span(chunk.start + row * size.width + column, size.width, whole, rows - whole, count)
    held = _constants(call, size, chunk, column, count, attempt)
    sums = steps.gather(call, span, Context(lambda *_: held, size.width * _STRIP))
    place = (call, size, chunk.number, column, count)
    _write(*place, steps.add(_read(*place), sums))


@staged
def _emit(call: Call, size: Columns, chunk: Chunk, row: IRValue) -> None:
    start = chunk.start + row * size.width

    def arrays(at: IRValue, count: IRValue | None) -> Arrays:
        return _constants(call, size, chunk, at - start, count, None)

    context = Context(arrays, size.width * _STRIP)
    steps.emit(call, start + chunk.left, chunk.right - chunk.left, context)


@staged
def _add_chunks(call: Call, size: Columns, first: Chunk, column: IRValue) -> None:
    """Leaves a unit's sums in its first chunk, and stores each example's parameter gradients."""
    count, zeros = _count(first, column), steps.zeros(call, column, DOUBLE)

    def add_example(example: IRValue, totals: Any) -> Any:
        def add_chunk(part: IRValue, sums: Any) -> Any:
            number = first.number + example * size.example_chunks + part
            return steps.add(sums, _read(call, size, number, column, count))

        sums = repeat(size.example_chunks, add_chunk, zeros)
        at = (first.example + example) * size.width + column
        steps.store_parameter_gradients(call, at, count, sums)
        return steps.add(totals, sums)

    _write(call, size, first.number, column, count, repeat(size.examples, add_example, zeros))


@staged
def _pool_group(call: Call, size: Columns, first: Chunk, start: IRValue) -> None:
    """Gives each column of a statistic the sums of all of them."""
    channels = divmod(size.width, size.repeats)[0]

    def each_column(step: Any, state: Any) -> Any:
        def each_member(copy: IRValue, state: Any) -> Any:
            head = start + copy * channels
            return repeat(size.group, lambda member, state: step(head + member, state), state)

        return repeat(size.repeats, each_member, state)

    place = (call, size, first.number)
    zeros = jax.tree.map(lambda _: start.constant(0, DOUBLE), steps.zeros(call, start))
    totals = each_column(lambda at, sums: steps.add(sums, _read(*place, at, SCALAR)), zeros)
    each_column(lambda at, _: _write(*place, at, SCALAR, totals), None)


@staged
def _settle(call: Call, size: Columns, first: Chunk, column: IRValue, attempt: IRValue) -> Any:
    count = _count(first, column)
    totals = _read(call, size, first.number, column, count)
    return steps.settle(
        call, first.outer * size.width + column, count, totals, size.members, attempt
    )


@loop
def task(call: Any, size: Any, stage: int, index: int) -> bool:
    """Runs one stage of one chunk, or settles the unit of which it is the first."""
    unit, part = divmod(index, size.chunks)
    # Emitting runs backwards, to start with the rows that are still in the cache.
    chunk = _locate(size, unit, size.chunks - 1 - part if stage == _EMIT else part)
    attempt, again = stage & 1, False
    if stage == _EMIT:
        for row in range(chunk.top, chunk.bottom):
            _emit(call, size, chunk, row)
    elif stage < _SETTLE:
        for column in range(chunk.left, chunk.edge, LANES):
            _clear(call, size, chunk, column)
        for row in range(chunk.top, chunk.bottom, _STRIP):
            for column in range(chunk.left, chunk.right, LANES):
                _gather(call, size, chunk, row, column, attempt)
    else:
        for column in range(chunk.left, chunk.right, LANES):
            _add_chunks(call, size, chunk, column)
        if size.group > 1 or size.repeats > 1:
            right = min(chunk.right, size.width // size.repeats)
            for group in range(chunk.left // size.group, right // size.group):
                _pool_group(call, size, chunk, group * size.group)
        for column in range(chunk.left, chunk.right, LANES):
            again |= _settle(call, size, chunk, column, attempt)
    return again
