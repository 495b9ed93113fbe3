"""Views a problem as rows or as columns, and cuts it into tasks.

The cuts depend on the shapes alone, never on the number of threads, and so do the bits.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxnorm._maths.problem import Arrays, Problem

LANES = 16
BLOCK = 16
"""The most terms that are added in a row in float32, before moving to a wider or a fresh sum."""
_TASK_ELEMENTS = 2**15
_ELEMENTS_PER_THREAD = 2**15

Layout = Literal["rows", "wide rows", "columns"]
"""Parameters vary along wide rows, and are constant along each piece of the others."""


class Variant(NamedTuple):
    """All that one compiled kernel depends on. It serves every shape."""

    layout: Layout
    direction: str
    problem: Problem
    inputs: Arrays
    """The names of the dtypes."""
    results: Arrays
    checks_bounds: bool

    @property
    def gathers(self) -> bool:
        results = self.results
        return any((results.statistics, results.sums, results.dscale, results.dbias))

    @property
    def has_scratch(self) -> bool:
        return self.layout == "columns" and self.gathers


class Stage(enum.IntEnum):
    """What a task does. A second attempt adds 1 to the first two."""

    GATHER = 0
    SETTLE = 2
    EMIT = 4
    WHOLE = 6


class Schedule(NamedTuple):
    """The fields that `Rows` and `Columns` begin with."""

    units: int
    """Parts of x that share no statistic."""
    chunks: int
    """Parts of a unit that can be gathered at the same time, or 0 if it runs as a whole."""
    grain: int
    """How many units a thread claims at once."""
    most_threads: int


class Rows(NamedTuple):
    """Statistics are indexed (outer, middle, inner), and each is `pieces` runs of `width`.

    Strides count pieces. Parameters of wide rows vary with outer and inner, and not with middle.
    """

    units: int
    chunks: int
    grain: int
    most_threads: int
    middle: int
    inner: int
    pieces: int
    width: int
    outer_stride: int
    row_stride: int
    piece_stride: int
    slabs: int
    slab_rows: int
    levels: int


class Columns(NamedTuple):
    """x is (outer, examples, rows, width), and parameters vary with all but rows.

    A statistic spans examples, rows, and `group` adjacent columns. Narrow rows are joined,
    `repeats` at a time, to fill the vectors.
    """

    units: int
    chunks: int
    grain: int
    most_threads: int
    examples: int
    rows: int
    width: int
    repeats: int
    group: int
    tiles: int
    tile_width: int
    example_chunks: int
    chunk_rows: int


class Plan(NamedTuple):
    layout: Layout
    sizes: Rows | Columns
    parameter_shape: tuple[int, ...]
    """What the scale and the bias are broadcast to, at the rank of x."""
    statistic_shape: tuple[int, ...]
    """Likewise for statistics, which the columns kernel keeps per column."""


class _Axis(NamedTuple):
    position: int
    size: int
    reduced: bool
    varies: bool
    """Whether the scale or the bias does."""


_Run = Sequence[_Axis]


def _size(*runs: _Run) -> int:
    return math.prod(axis.size for run in runs for axis in run)


def _cut_after_varying(run: _Run) -> tuple[_Run, _Run]:
    cut = max((index + 1 for index, axis in enumerate(run) if axis.varies), default=0)
    return run[:cut], run[cut:]


def _cut_tail(run: _Run, **wanted: bool) -> tuple[_Run, _Run]:
    """Splits off the trailing axes that have a field as given."""
    ((name, value),) = wanted.items()
    tail = itertools.takewhile(lambda axis: getattr(axis, name) == value, reversed(run))
    cut = len(run) - len(list(tail))
    return run[:cut], run[cut:]


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def make(
    shape: Sequence[int], axes: Sequence[int], parameters: Sequence[Sequence[int]]
) -> Plan | None:
    """Plans a problem whose axes fall into at most four runs: kept, reduced, kept, reduced."""
    rest: _Run = [
        _Axis(
            position, size, position - len(shape) in axes, any(p[position] > 1 for p in parameters)
        )
        for position, size in enumerate(shape)
        if size > 1
    ]
    rest, within = _cut_tail(rest, reduced=True)
    rest, across = _cut_tail(rest, reduced=False)
    rest, down = _cut_tail(rest, reduced=True)
    rest, outer = _cut_tail(rest, reduced=False)
    if rest:
        return None

    def spanning(*runs: _Run) -> tuple[int, ...]:
        sizes = {axis.position: axis.size for run in runs for axis in run}
        return tuple(sizes.get(position, 1) for position in range(len(shape)))

    varying, constant = _cut_after_varying(within)
    if (
        not down
        and _size(constant) == 1
        and _size(head := _cut_tail(within, varies=True)[0]) >= BLOCK
    ):
        # Each statistic is a whole image with channels last: one group of columns.
        outer, down, across, within = across, head, [], within[len(head) :]
    if (down and (varying or _size(within) < 2 * LANES)) or not within:
        examples, rows = _cut_after_varying(down)
        sizes = _columns(*map(_size, (outer, examples, rows, across, within)))
        return Plan(
            "columns",
            sizes,
            spanning(outer, examples, across, within),
            spanning(outer, across, within),
        )

    statistics = spanning(outer, across)
    if down:
        middle, pieces = _size(across), _size(down)
        rows = _rows(_size(outer), middle, 1, pieces, _size(within), (pieces * middle, 1, middle))
        return Plan("rows", rows, spanning(outer, down, across), statistics)
    if not varying or _size(constant) >= LANES:
        pieces = _size(varying)
        rows = _rows(1, _size(across), 1, pieces, _size(constant), (0, pieces, 1))
        return Plan("rows", rows, spanning(across, varying), statistics)
    rest, inner = _cut_tail(across, varies=True)
    if not rest:
        rest, inner = inner, []
    outer, middle = _cut_after_varying(rest)
    strides = (_size(middle, inner), 1, 0)
    rows = _rows(_size(outer), _size(middle), _size(inner), 1, _size(within), strides, wide=True)
    return Plan("wide rows", rows, spanning(outer, inner, within), statistics)


def _schedule(units: int, chunks: int, elements: int) -> Schedule:
    grain = max(1, _TASK_ELEMENTS * units // elements)
    return Schedule(units, chunks, grain, max(1, elements // _ELEMENTS_PER_THREAD))


def _rows(
    outer: int,
    middle: int,
    inner: int,
    pieces: int,
    width: int,
    strides: tuple[int, int, int],
    wide: bool = False,
) -> Rows:
    row_elements = inner * pieces * width
    elements = outer * middle * row_elements
    slab_rows = _ceil(_TASK_ELEMENTS, row_elements)
    if wide:
        # Each slab leaves a row of partial gradients, so slabs are as long as parallelism allows.
        fewest = min(4, _ceil(middle, 2))
        slab_rows = min(BLOCK * BLOCK, max(slab_rows, fewest, _ceil(outer * middle, 32)))
    slabs = _ceil(middle, slab_rows)
    slab_rows = _ceil(middle, slabs)
    schedule = _schedule(outer * slabs, 0, elements)
    return Rows(
        *schedule, middle, inner, pieces, width, *strides, slabs, slab_rows, 1 + (slab_rows > BLOCK)
    )


def _columns(outer: int, examples: int, rows: int, groups: int, group: int) -> Columns:
    channels = groups * group
    elements = outer * examples * rows * channels
    repeats = _repeats(rows, channels)
    rows, width = rows // repeats, channels * repeats
    tile_width = width
    if repeats == 1 and examples * rows < 1024:
        # Too few rows to share out: share out the columns.
        step = math.lcm(group, LANES)
        tile_width = min(width, step * _ceil(max(256, _TASK_ELEMENTS // (examples * rows)), step))
    tiles = _ceil(width, tile_width)
    chunk_rows = max(8 * BLOCK, _TASK_ELEMENTS // tile_width, _ceil(examples * rows, 256))
    chunk_rows = BLOCK * _ceil(chunk_rows, BLOCK)
    example_chunks = _ceil(rows, chunk_rows)
    schedule = _schedule(outer * tiles, examples * example_chunks, elements)
    return Columns(
        *schedule,
        examples,
        rows,
        width,
        repeats,
        group,
        tiles,
        tile_width,
        example_chunks,
        chunk_rows,
    )


def _repeats(rows: int, channels: int) -> int:
    """How many rows to join so that the fewest lanes go empty."""
    if channels >= 4 * LANES:
        return 1
    fits = [k for k in range(1, 2 * LANES + 1) if (rows % k == 0 and rows // k >= BLOCK) or k == 1]
    return min(fits, key=lambda k: _ceil(k * channels, LANES) / k)
