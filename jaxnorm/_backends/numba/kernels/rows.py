"""Statistics along contiguous runs: layer and RMS norm, and all norms with channels first.

A few statistics at a time go through all three phases, so x is read from memory once, and their
divisions and square roots share one vector.
"""

import operator
from typing import Any

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes, steps
from jaxnorm._backends.numba.kernels.memory import SCALAR, Buffer
from jaxnorm._backends.numba.kernels.staging import (
    DOUBLE,
    POINTER,
    IRValue,
    choose,
    loop,
    on_stack,
    repeat,
    staged,
)
from jaxnorm._backends.numba.kernels.steps import Call, Context, run_of
from jaxnorm._backends.numba.sizes import BLOCK, LANES, STRETCH, Rows, Stage
from jaxnorm._maths.problem import Arrays

_FINISH = int(Stage.FINISH)
_BLOCK_ELEMENTS = BLOCK * LANES


def _over_pieces(
    call: Call,
    size: Rows,
    outer: IRValue,
    index: IRValue,
    partials: IRValue | None,
    attempt: IRValue | None,
    body: Any,
    state: Any,
) -> Any:
    """Runs `state = body(piece, context, state)` over the pieces of one statistic."""
    row = outer * size.middle * size.inner + index
    first = outer * size.outer_stride + index * size.row_stride
    ahead = size.ahead
    if call.variant.layout == "wide rows":
        # A division costs as much as a short row.
        inner = choose(size.inner > 1, lambda: divmod(index, size.inner)[1], lambda: size.inner - 1)
        column = (inner - first) * size.width
        parameters = outer * size.inner * size.width + column
        held = steps.constants(call, row, None, SCALAR, attempt)

        def arrays(at: IRValue, count: IRValue | None) -> Arrays:
            scale, bias = call.load((call.inputs.scale, call.inputs.bias), at + parameters, count)
            return held._replace(scale=scale, bias=bias)

        return body(
            first, Context(arrays, ahead, None if partials is None else partials + column), state
        )

    def step(number: IRValue, state: Any) -> Any:
        piece = first + number * size.piece_stride
        parameter = piece if call.variant.layout == "pieces" else row
        held = steps.constants(call, row, parameter, SCALAR, attempt)
        return body(piece, Context(lambda *_: held, ahead), state)

    return repeat(size.pieces, step, state)


@staged
def _new_stash(call: Call, anchor: IRValue) -> Any:
    """Room for the totals of a vector's worth of statistics."""

    def allocate(_: IRValue) -> Buffer:
        return Buffer(
            anchor.emit("inttoptr", on_stack(anchor, 8 * LANES), POINTER), None, "float64"
        )

    return jax.tree.map(allocate, steps.zeros(call, anchor))


@staged
def gather(
    call: Call,
    size: Rows,
    outer: IRValue,
    index: IRValue,
    partials: IRValue,
    attempt: IRValue,
    stash: Any,
    slot: IRValue,
    left: IRValue,
    right: IRValue,
) -> None:
    """Stashes one statistic's totals, from `left` to `right` in each of its pieces."""

    def gather_piece(piece: IRValue, context: Context, totals: Any) -> Any:
        def gather_block(block: IRValue, totals: Any) -> Any:
            done = left + block * _BLOCK_ELEMENTS
            length = lanes.clip(right - done, 0, _BLOCK_ELEMENTS)
            return steps.add(
                totals, steps.gather(call, run_of(piece * size.width + done, length), context)
            )

        totals = repeat(
            divmod(right - left + (_BLOCK_ELEMENTS - 1), _BLOCK_ELEMENTS)[0], gather_block, totals
        )
        if call.measures or call.variant.layout != "pieces":
            return totals
        own = jax.tree.map(lanes.add_lanes, totals._replace(sums=None))
        steps.store_parameter_gradients(call, piece, SCALAR, own)
        return zeros._replace(sums=totals.sums)

    zeros = steps.zeros(call, index, DOUBLE)
    totals = _over_pieces(call, size, outer, index, partials, attempt, gather_piece, zeros)
    steps.store(stash, slot, SCALAR, jax.tree.map(lanes.add_lanes, totals))


@staged
def settle(
    call: Call, size: Rows, row: IRValue, count: IRValue, attempt: IRValue, stash: Any
) -> Any:
    totals = steps.each_buffer(lambda buffer: buffer.load(row.constant(0), count), stash)
    if call.variant.layout == "rows":
        steps.store_parameter_gradients(call, row, count, totals)
    # Emitting reads these back at once, and would wait for their cache lines.
    written = (call.results.statistics, call.results.sums)
    steps.each_buffer(lambda buffer: buffer.prefetch(row + 4 * LANES, write=True), written)
    return steps.settle(call, row, count, totals, size.pieces * size.width, attempt)


@staged
def emit(
    call: Call, size: Rows, outer: IRValue, index: IRValue, left: IRValue, right: IRValue
) -> None:
    def emit_piece(piece: IRValue, context: Context, _: None) -> None:
        steps.emit(call, piece * size.width + left, right - left, context)

    _over_pieces(call, size, outer, index, None, None, emit_piece, None)


@staged
def clear_partials(call: Call, start: IRValue, length: IRValue, distance: IRValue | None) -> None:
    """Clears partial gradients, after adding them to those `distance` before them."""
    buffers = (call.results.dscale, call.results.dbias)

    def step(at: IRValue, count: IRValue | None, _: None) -> None:
        if distance is not None:
            both = (call.load(buffers, where, count) for where in (at - distance, at))
            steps.store(buffers, at - distance, count, jax.tree.map(operator.add, *both))
        steps.store(buffers, at, count, (at.constant(0, call.compute),) * 2)

    if call.variant.layout == "wide rows":
        steps.sweep(run_of(start, length), step)


@staged
def _add_slabs(call: Call, size: Rows, index: IRValue) -> None:
    """Leaves one stretch of the parameter gradients in the first slab's partial sums."""
    buffers, span = (call.results.dscale, call.results.dbias), size.inner * size.width
    outer, stretch = divmod(index, divmod(span + (STRETCH - 1), STRETCH)[0])

    def step(at: IRValue, count: IRValue | None, _: None) -> None:
        def add_slab(slab: IRValue, totals: Any) -> Any:
            return steps.add(totals, call.load(buffers, at + slab * size.levels * span, count))

        zeros = steps.each_buffer(lambda _: at.constant(0, ir.VectorType(DOUBLE, LANES)), buffers)
        steps.store(buffers, at, count, repeat(size.slabs, add_slab, zeros))

    if call.variant.layout == "wide rows":
        start = outer * size.slabs * size.levels * span + stretch * STRETCH
        steps.sweep(run_of(start, lanes.clip(span - stretch * STRETCH, 0, STRETCH)), step)


@loop
def task(call: Any, size: Any, stage: int, unit: int) -> bool:
    """Runs one slab of rows that share their parameters, or adds up what the slabs left."""
    if stage == _FINISH:
        _add_slabs(call, size, unit)
        return False
    outer, slab = divmod(unit, size.slabs)
    first = slab * size.slab_rows
    last = min(first + size.slab_rows, size.middle)
    stash, span = _new_stash(call, unit), size.inner * size.width
    # Parameter gradients are summed over a block of rows, then over blocks, to keep sums short.
    slab_sums = unit * size.levels * span
    clear_partials(call, slab_sums, size.levels * span, None)
    for block in range(first, last, BLOCK):
        sums = slab_sums if block == first else slab_sums + span
        head, end = block * size.inner, min(block + BLOCK, last) * size.inner
        while head < end:
            count, row = min(size.batch, end - head), outer * size.middle * size.inner + head
            for attempt in range(2):
                for slot in range(count):
                    gather(
                        call, size, outer, head + slot, sums, attempt, stash, slot, 0, size.width
                    )
                if not settle(call, size, row, count, attempt, stash):
                    break
            for slot in range(count):
                emit(call, size, outer, head + slot, 0, size.width)
            head += count
        if block != first:
            clear_partials(call, sums, span, span)
    return False
