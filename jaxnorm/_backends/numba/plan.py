"""Views a problem as rows or as columns, and cuts it into tasks.

The cuts depend on the shapes alone, never on the number of threads, so the results do not either.

From the last, the axes of x fall into four runs, any of which may be empty: `within` (reduced),
`across` (kept), `down` (reduced) and `outer` (kept). A piece is a contiguous run of one statistic's
elements. For example:

rows        Batch norm of (8, 64, 32, 32), channels first. down = 8, across = 64, within = 1024.
            Each of the 64 statistics has 8 pieces of 1024 elements, and one scale.
pieces      Group norm of the same array in 4 groups. across = 8 * 4, within = 16 * 1024.
            Each of the 32 statistics has 16 pieces of 1024 elements, and a scale for each piece.
wide rows   Layer norm of (8, 128, 768). across = 1024, within = 768.
            Each of the 1024 statistics is one piece, along which the scale varies. They are shared
            out in 24 slabs of up to 43 rows, and each slab sums its own part of dscale.
columns     Batch norm of (8, 32, 32, 64), channels last. down = 8192, across = 64.
            A vector holds 16 statistics side by side. The rows are shared out in 16 chunks of 512.
            With 72 channels they would first be joined in pairs, to fill nine whole vectors.

Layer norm of (2, 65536) has too few rows to share out, so it splits them into 8 segments.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxnorm._backends.numba.sizes import (
    BLOCK,
    LANES,
    MOST_SUMS,
    SEGMENT,
    Columns,
    Layout,
    Rows,
    Schedule,
)
from jaxnorm._maths.problem import Arrays, Pass

_TASK_ELEMENTS = 2**15
_ELEMENTS_PER_THREAD = 2**15
_L1_ELEMENTS = 2**13
"""How much of x stays in the first-level cache between two sweeps."""
_NONTEMPORAL_BYTES = 2**23
_STRIP_ROWS = 8


class Plan(NamedTuple):
    layout: Layout
    splits_rows: bool
    scratch_size: int
    """Room for the float64 sums for each chunk and column, or each segment and row."""
    schedule: Schedule[int]
    sizes: Rows[int] | Columns[int]
    parameter_shape: tuple[int, ...]
    """What the scale and the bias are broadcast to, at the rank of x."""
    statistic_shape: tuple[int, ...]
    """Likewise for statistics, which the columns kernel keeps per column."""


class _Axis(NamedTuple):
    position: int
    size: int
    reduced: bool
    varies: bool
    """Whether the scale or the bias varies along it."""


_Run = Sequence[_Axis]


def _size(*runs: _Run) -> int:
    return math.prod(axis.size for run in runs for axis in run)


def _split(run: _Run, in_tail: Callable[[_Axis], bool]) -> tuple[_Run, _Run]:
    """Splits off the longest tail whose axes all pass the test."""
    cut = max((index + 1 for index, axis in enumerate(run) if not in_tail(axis)), default=0)
    return run[:cut], run[cut:]


def _varies(axis: _Axis) -> bool:
    return axis.varies


def _is_constant(axis: _Axis) -> bool:
    return not axis.varies


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def make(request: Pass, arrays: Arrays) -> Plan | None:
    """Plans a problem whose axes fall into at most four runs: kept, reduced, kept, reduced."""
    shape, elements = arrays.x.shape, arrays.x.size
    parameters = [array.shape for array in (arrays.scale, arrays.bias) if array is not None]
    rest: _Run = [
        _Axis(axis, size, axis in request.problem.axes, any(each[axis] > 1 for each in parameters))
        for axis, size in enumerate(shape, -len(shape))
        if size > 1
    ]
    rest, within = _split(rest, lambda axis: axis.reduced)
    rest, across = _split(rest, lambda axis: not axis.reduced)
    rest, down = _split(rest, lambda axis: axis.reduced)
    rest, outer = _split(rest, lambda axis: not axis.reduced)
    if rest:
        return None

    def spanning(runs: Sequence[_Run]) -> tuple[int, ...]:
        sizes = {axis.position: axis.size for run in runs for axis in run}
        return tuple(sizes.get(position, 1) for position in range(-len(shape), 0))

    layout, sizes, per_parameter, per_statistic = _view(outer, down, across, within)
    work_items, chunks, slab_sum_tasks, scratch = _size(per_parameter[0]), 0, 0, 0
    few = _size(outer, across) <= {"wide rows": LANES, "rows": 4}.get(layout, 0)
    splits_rows = (
        few
        and isinstance(sizes, Rows)
        and work_items == sizes.inner == 1
        and sizes.width >= 4 * SEGMENT
    )
    if isinstance(sizes, Columns):
        if arrays.residual is not None:
            # Two results are then written at once, and a core can gather few partial cache lines.
            sizes = sizes._replace(apply_rows=min(sizes.apply_rows, _STRIP_ROWS // 2))
        scratch = MOST_SUMS * work_items * sizes.chunks * sizes.width
        work_items, chunks = work_items * sizes.tiles, sizes.chunks
    elif splits_rows:
        sizes = sizes._replace(slabs=1, levels=1, prefetch_distance=16 * LANES)
        chunks = _ceil(sizes.width, SEGMENT)
        scratch = MOST_SUMS * chunks * LANES
    else:
        if layout == "wide rows" and sizes.slabs > 1 and {"dscale", "dbias"} & {*request.wanted}:
            slab_sum_tasks = work_items * _ceil(sizes.inner * sizes.width, SEGMENT)
        work_items *= sizes.slabs
    # Non-temporal stores are slow in a cache line that the plain stores at a row's ends also touch.
    itemsize = arrays.x.dtype.itemsize
    nontemporal = elements * itemsize > _NONTEMPORAL_BYTES and (
        sizes.width * itemsize % 64 == 0 or sizes.width >= 512
    )
    schedule = Schedule(
        work_items,
        chunks,
        slab_sum_tasks,
        grain=max(1, _TASK_ELEMENTS * work_items // elements),
        most_threads=max(1, elements // _ELEMENTS_PER_THREAD),
        nontemporal=nontemporal,
    )
    return Plan(
        layout,
        splits_rows,
        scratch,
        schedule,
        sizes,
        spanning(per_parameter),
        spanning(per_statistic),
    )


def _view(
    outer: _Run, down: _Run, across: _Run, within: _Run
) -> tuple[Layout, Rows[int] | Columns[int], Sequence[_Run], Sequence[_Run]]:
    """The layout, its sizes, and the runs of axes that parameters and statistics span.

    The parameters' first run is the one that the kernel's outer index counts.
    """
    pixels, channels = _split(within, _varies)
    if not down and channels and _size(pixels) >= BLOCK:
        # Each statistic is a whole image with channels last, which is one group of columns.
        outer, down, across, within = across, pixels, [], channels
    varying, constant = _split(within, _is_constant)
    if down and (varying or _size(within) < 2 * LANES):
        examples, rows = _split(down, _is_constant)
        columns = _columns(*map(_size, (examples, rows, across, within)))
        return "columns", columns, (outer, examples, across, within), (outer, across, within)
    if down:
        strides = (_size(down, across), 1, _size(across))
        sizes = _rows(_size(across), 1, _size(down), _size(within), strides)
        if any(map(_varies, down)):
            return "pieces", sizes, (outer, down, across), (outer, across)
        return "rows", sizes, (outer, across), (outer, across)
    if not varying or _size(constant) >= LANES:
        sizes = _rows(_size(across), 1, _size(varying), _size(constant), (0, _size(varying), 1))
        return "pieces" if varying else "rows", sizes, ([], across, varying), (across,)
    rest, inner = _split(across, _varies)
    outer, middle = _split(rest, _is_constant)
    if not middle:
        outer, inner = across, []
    # Each slab leaves a row of partial gradients, so slabs are as long as parallelism allows.
    fewest = max(min(4, _ceil(_size(middle), 2)), _ceil(_size(outer, middle), 32))
    strides = (_size(middle, inner), 1, 0)
    sizes = _rows(_size(middle), _size(inner), 1, _size(within), strides, fewest, BLOCK * BLOCK)
    return "wide rows", sizes, (outer, inner, within), (across,)


def _rows(
    middle: int,
    inner: int,
    pieces: int,
    width: int,
    strides: tuple[int, int, int],
    fewest: int = 1,
    most: int = _TASK_ELEMENTS,
) -> Rows[int]:
    """`fewest` and `most` bound the length that a slab aims for."""
    slabs = _ceil(middle, min(most, max(fewest, _ceil(_TASK_ELEMENTS, inner * pieces * width))))
    slab_rows = _ceil(middle, slabs)
    rows_at_once = min(LANES, max(1, _L1_ELEMENTS // (pieces * width)))
    return Rows(
        middle,
        inner,
        pieces,
        width,
        *strides,
        slabs,
        slab_rows,
        1 + (slab_rows > BLOCK),
        rows_at_once,
        max(8 * LANES, rows_at_once * strides[1] * width),
    )


def _columns(examples: int, rows: int, groups: int, group: int) -> Columns[int]:
    channels, members = groups * group, examples * rows * group
    repeats = _repeats(rows, channels)
    (rows, spare_rows), width = divmod(rows, repeats), channels * repeats
    tile_width = width
    if repeats == 1 and examples * rows < 1024:
        # Too few rows to share out: share out the columns.
        step = math.lcm(group, LANES)
        tile_width = min(width, step * _ceil(max(256, _TASK_ELEMENTS // (examples * rows)), step))
    chunk_rows = max(8 * BLOCK, _TASK_ELEMENTS // tile_width, _ceil(examples * rows, 256))
    chunk_rows = BLOCK * _ceil(chunk_rows, BLOCK)
    parts = _ceil(rows, chunk_rows) + (spare_rows > 0)
    return Columns(
        examples=examples,
        rows=rows,
        width=width,
        repeats=repeats,
        leftover=spare_rows * channels,
        members=members,
        group=group,
        tiles=_ceil(width, tile_width),
        tile_width=tile_width,
        chunks=examples * parts,
        example_chunks=parts,
        chunk_rows=chunk_rows,
        strip_rows=_STRIP_ROWS,
        # Rows so far apart share their sets in the cache, which has few lines in each.
        apply_rows=2 if width % 1024 == 0 else _STRIP_ROWS,
    )


def _repeats(rows: int, channels: int) -> int:
    """How many rows to join so that they fill whole vectors, or else come nearest to it."""
    most = max(1, min(128 * LANES // channels, rows // (8 * BLOCK), LANES))
    return min(range(1, most + 1), key=lambda k: _ceil(k * channels, LANES) / k)
