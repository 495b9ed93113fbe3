"""Statistics along contiguous runs: layer and RMS norm, and all norms with channels first.

A task takes whole statistics through all three phases, so x is read from memory once.
"""

import operator
from typing import Any

import jax

from jaxnorm._backends.numba.kernels import lanes, steps
from jaxnorm._backends.numba.kernels.memory import SCALAR
from jaxnorm._backends.numba.kernels.staging import DOUBLE, Value, loop, staged
from jaxnorm._backends.numba.kernels.steps import Call, Context, emit, gather, no_sums, sweep
from jaxnorm._backends.numba.plan import BLOCK, LANES, Rows


@staged
def _is_wide(call: Call) -> bool:
    return call.variant.layout == "wide rows"


@staged
def _context(
    call: Call,
    size: Rows,
    row: Value,
    piece: Value,
    parameters: Value,
    partials: Value,
    attempt: Value | None,
) -> Context:
    ahead, start = size.row_stride * size.width, piece * size.width
    if call.variant.layout == "wide rows":
        arrays = steps.constants(call, row, None, SCALAR, attempt)
        return Context(arrays, ahead, parameters - start, partials - start)
    return Context(steps.constants(call, row, piece, SCALAR, attempt), ahead)


@staged
def _no_totals(call: Call, any_value: Value) -> Any:
    return steps.zeros(call, any_value, DOUBLE)


@staged
def _add(totals: Any, sums: Any) -> Any:
    return jax.tree.map(
        operator.add, totals, jax.tree.map(lambda s: lanes.convert(s, DOUBLE), sums)
    )


@staged
def _close_piece(call: Call, piece: Value, totals: Any) -> Any:
    """Stores the gradients of a piece's own scale and bias, and starts them afresh."""
    if call.measures or call.variant.layout == "wide rows":
        return totals
    own = jax.tree.map(lanes.add_lanes, (totals.dscale, totals.dbias))
    steps.store((call.results.dscale, call.results.dbias), piece, SCALAR, own)
    return steps.zeros(call, piece, DOUBLE)._replace(sums=totals.sums)


@staged
def _settle(call: Call, size: Rows, row: Value, totals: Any, attempt: Value) -> Any:
    totals = jax.tree.map(lanes.add_lanes, totals)
    return steps.settle(call, row, SCALAR, totals, size.pieces * size.width, attempt)


@staged
def _carry(call: Call, at: Value, count: Value | None, distance: Value | None, _: None) -> None:
    """Clears a vector of partial gradients, after adding it to the one `distance` before it."""
    buffers = (call.results.dscale, call.results.dbias)
    if distance is not None:
        both = (call.load(buffers, where, count) for where in (at - distance, at))
        steps.store(buffers, at - distance, count, jax.tree.map(operator.add, *both))
    steps.store(buffers, at, count, (at.constant(0, call.compute),) * 2)


@loop
def _along(step: Any, call: Any, at: int, length: int, context: Any, state: Any) -> Any:
    rest = length & (LANES - 1)
    return sweep(step, call, at, LANES, length >> 4, min(rest, 1), rest, context, state)


@loop
def _row(call: Any, size: Any, row: int, first: int, parameters: int, partials: int) -> None:
    pieces = 1 if _is_wide(call) else size.pieces
    for attempt in range(2):
        totals = _no_totals(call, row)
        for index in range(pieces):
            piece = first + index * size.piece_stride
            context = _context(call, size, row, piece, parameters, partials, attempt)
            for start in range(0, size.width, BLOCK * LANES):
                at, length = piece * size.width + start, min(BLOCK * LANES, size.width - start)
                totals = _add(totals, _along(gather, call, at, length, context, no_sums(call, at)))
            totals = _close_piece(call, piece, totals)
        if not _settle(call, size, row, totals, attempt):
            break
    for index in range(pieces):
        piece = first + index * size.piece_stride
        settled = _context(call, size, row, piece, parameters, partials, None)
        _along(emit, call, piece * size.width, size.width, settled, None)


@loop
def task(call: Any, size: Any, stage: int, unit: int) -> bool:
    """Runs one slab of rows that share their parameters."""
    outer, slab = divmod(unit, size.slabs)
    first = slab * size.slab_rows
    last = min(first + size.slab_rows, size.middle)
    span = size.inner * size.width
    # Parameter gradients are summed over a block of rows, then over blocks, to keep sums short.
    slab_sums = unit * size.levels * span
    if _is_wide(call):
        _along(_carry, call, slab_sums, size.levels * span, None, None)
    for block in range(first, last, BLOCK):
        sums = slab_sums if block == first else slab_sums + span
        for middle in range(block, min(block + BLOCK, last)):
            for inner in range(size.inner):
                index = middle * size.inner + inner
                row = outer * size.middle * size.inner + index
                piece = outer * size.outer_stride + index * size.row_stride
                column = inner * size.width
                _row(call, size, row, piece, outer * span + column, sums + column)
        if _is_wide(call) and block != first:
            _along(_carry, call, sums, span, span, None)
    return False
