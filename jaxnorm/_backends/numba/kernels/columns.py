"""Statistics down columns: batch, instance and group norm with channels last.

A unit is a tile of columns over all of its rows, cut into chunks. Each chunk leaves its sums in the
scratch buffer, and they are added in order, so the bits do not depend on who ran which chunk.
"""

import operator
from typing import Any

import jax

from jaxnorm._backends.numba.kernels import lanes, steps
from jaxnorm._backends.numba.kernels.memory import SCALAR
from jaxnorm._backends.numba.kernels.staging import DOUBLE, Value, loop, staged
from jaxnorm._backends.numba.kernels.steps import Call, Context, emit, gather, no_sums, sweep
from jaxnorm._backends.numba.plan import BLOCK, LANES, Columns, Stage

_SETTLE, _EMIT = int(Stage.SETTLE), int(Stage.EMIT)


def _slots(call: Call, size: Columns, chunk: Value, column: Value) -> Any:
    """Where each of a chunk's sums is in the scratch buffer."""
    leaves, tree = jax.tree.flatten(steps.zeros(call, chunk))
    starts = ((chunk * len(leaves) + slot) * size.width + column for slot in range(len(leaves)))
    return jax.tree.unflatten(tree, starts)


def _read(call: Call, size: Columns, chunk: Value, column: Value, count: Any) -> Any:
    return jax.tree.map(lambda at: call.scratch.load(at, count), _slots(call, size, chunk, column))


def _write(call: Call, size: Columns, chunk: Value, column: Value, count: Any, sums: Any) -> None:
    slots = _slots(call, size, chunk, column)
    jax.tree.map(lambda at, value: call.scratch.store(at, count, value), slots, sums)


@staged
def _clear(call: Call, size: Columns, chunk: Value, column: Value, count: Value | None) -> None:
    _write(call, size, chunk, column, count, steps.zeros(call, chunk, DOUBLE))


@staged
def _deposit(
    call: Call, size: Columns, chunk: Value, column: Value, count: Value | None, sums: Any
) -> None:
    wide = jax.tree.map(lambda value: lanes.convert(value, DOUBLE), sums)
    so_far = _read(call, size, chunk, column, count)
    _write(call, size, chunk, column, count, jax.tree.map(operator.add, so_far, wide))


@staged
def _withdraw(call: Call, size: Columns, chunk: Value, column: Value, count: Value | None) -> Any:
    return _read(call, size, chunk, column, count)


@staged
def _store_gradients(
    call: Call, size: Columns, part: Value, chunk: Value, column: Value, count: Value | None
) -> None:
    if not call.measures:
        sums, at = _read(call, size, chunk, column, count), part * size.width + column
        steps.store((call.results.dscale, call.results.dbias), at, count, (sums.dscale, sums.dbias))


@staged
def _peek(call: Call, size: Columns, chunk: Value, column: Value, total: Any) -> Any:
    """Adds one column's sums to a total, which `None` starts."""
    sums = _read(call, size, chunk, column, SCALAR)
    return sums if total is None else jax.tree.map(operator.add, total, sums)


@staged
def _poke(call: Call, size: Columns, chunk: Value, column: Value, sums: Any) -> None:
    _write(call, size, chunk, column, SCALAR, sums)


@staged
def _context(
    call: Call,
    size: Columns,
    statistic: Value,
    parameter: Value,
    count: Value | None,
    attempt: Value | None,
) -> Context:
    return Context(steps.constants(call, statistic, parameter, count, attempt), size.width * BLOCK)


@staged
def _settle_vector(
    call: Call,
    size: Columns,
    chunk: Value,
    column: Value,
    statistic: Value,
    count: Value,
    attempt: Value,
) -> Any:
    members = size.examples * size.rows * size.repeats * size.group
    return steps.settle(
        call, statistic, count, _read(call, size, chunk, column, count), members, attempt
    )


@staged
def _gathers(call: Call) -> bool:
    return call.variant.gathers


@loop
def _locate(size: Any, unit: int, index: int) -> tuple[int, int, int, int, int, int, int]:
    """A chunk's outer index, example, range of rows and range of columns."""
    outer, tile = divmod(unit, size.tiles)
    example, part = divmod(index, size.example_chunks)
    example += outer * size.examples
    top, left = part * size.chunk_rows, tile * size.tile_width
    rows = min(size.chunk_rows, size.rows - top)
    top += example * size.rows
    return (
        outer,
        example,
        outer * size.chunks + index,
        top,
        top + rows,
        left,
        min(left + size.tile_width, size.width),
    )


@loop
def _gather_chunk(call: Any, size: Any, unit: int, index: int, attempt: int) -> None:
    outer, example, chunk, top, bottom, left, right = _locate(size, unit, index)
    width = size.width
    for column in range(left, right, LANES):
        _clear(call, size, chunk, column, min(LANES, right - column))
    for row in range(top, bottom, BLOCK):
        rows = min(BLOCK, bottom - row)
        for column in range(left, right, LANES):
            count = min(LANES, right - column)
            whole = rows if count == LANES else 0
            context = _context(
                call, size, outer * width + column, example * width + column, count, attempt
            )
            sums = sweep(
                gather,
                call,
                row * width + column,
                width,
                whole,
                rows - whole,
                count,
                context,
                no_sums(call, row),
            )
            _deposit(call, size, chunk, column, count, sums)


@loop
def _emit_chunk(call: Any, size: Any, unit: int, index: int) -> None:
    outer, example, _, top, bottom, left, right = _locate(size, unit, index)
    width = size.width
    for row in range(top, bottom, BLOCK):
        rows = min(BLOCK, bottom - row)
        for column in range(left, right, LANES):
            count = min(LANES, right - column)
            whole = rows if count == LANES else 0
            context = _context(
                call, size, outer * width + column, example * width + column, count, None
            )
            sweep(
                emit, call, row * width + column, width, whole, rows - whole, count, context, None
            )


@loop
def _pool_groups(call: Any, size: Any, chunk: int, left: int, right: int) -> None:
    """Gives each column the sums of all the columns of its statistic."""
    channels = size.width // size.repeats
    for group in range(left // size.group, min(right, channels) // size.group):
        first = group * size.group
        total = _peek(call, size, chunk, first, None)
        for repeat in range(size.repeats):
            for member in range(1 if repeat == 0 else 0, size.group):
                total = _peek(call, size, chunk, first + repeat * channels + member, total)
        for repeat in range(size.repeats):
            for member in range(size.group):
                _poke(call, size, chunk, first + repeat * channels + member, total)


@loop
def _settle_unit(call: Any, size: Any, unit: int, attempt: int) -> bool:
    outer, _, first, _, _, left, right = _locate(size, unit, 0)
    for example in range(size.examples):
        head = first + example * size.example_chunks
        for column in range(left, right, LANES):
            count = min(LANES, right - column)
            for chunk in range(head + 1, head + size.example_chunks):
                _deposit(
                    call, size, head, column, count, _withdraw(call, size, chunk, column, count)
                )
            _store_gradients(call, size, outer * size.examples + example, head, column, count)
            if example > 0:
                _deposit(
                    call, size, first, column, count, _withdraw(call, size, head, column, count)
                )
    if size.group > 1 or size.repeats > 1:
        _pool_groups(call, size, first, left, right)
    again = False
    for column in range(left, right, LANES):
        count = min(LANES, right - column)
        again |= _settle_vector(
            call, size, first, column, outer * size.width + column, count, attempt
        )
    return again


@loop
def task(call: Any, size: Any, stage: int, index: int) -> bool:
    """Runs one stage of one chunk or unit. `Stage` says which."""
    unit, chunk = divmod(index, size.chunks)
    attempt = stage & 1
    if stage == _EMIT:
        # Backwards, to start with the rows that are still in the cache.
        _emit_chunk(call, size, unit, size.chunks - 1 - chunk)
    elif _gathers(call):
        if stage >= _SETTLE:
            return _settle_unit(call, size, unit, attempt)
        _gather_chunk(call, size, unit, chunk, attempt)
    return False
