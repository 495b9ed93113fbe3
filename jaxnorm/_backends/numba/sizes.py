"""What a kernel is told: the variant that it is compiled for, and the sizes of one call."""

import enum
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxnorm._maths.problem import Arrays, Problem

LANES = 16
BLOCK = 16
"""The most terms that are added in a row in float32, before moving to a wider or a fresh sum."""
STRETCH = 8192
"""How much of a long row, or of its parameters' gradients, one task takes."""

Size: TypeAlias = Any
"""An integer in a plan, and the value of that integer in a kernel."""

Layout = Literal["rows", "pieces", "wide rows", "columns"]
"""In the first three, parameters are one to a statistic, one to a piece, or vary along the row."""


class Variant(NamedTuple):
    """All that one compiled kernel depends on. It serves every shape."""

    layout: Layout
    in_stretches: bool
    """Whether rows are cut lengthwise."""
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
        return (self.layout == "columns" or self.in_stretches) and self.gathers


class Stage(enum.IntEnum):
    """What a task does. A second attempt adds 1 to the first two."""

    GATHER = 0
    SETTLE = 2
    EMIT = 4
    WHOLE = 6
    FINISH = 8


class Schedule(NamedTuple):
    """How a call is shared among threads. Its sizes are these, then `Rows` or `Columns`."""

    units: Size
    """Parts of x that share no statistic."""
    chunks: Size
    """Parts of a unit that can be gathered at the same time, or 0 if it runs as a whole."""
    finishing: Size
    """Tasks to run after all units."""
    grain: Size
    """How many units a thread claims at once."""
    most_threads: Size
    streams: Size
    """Whether results are too large to be worth caching."""


class Rows(NamedTuple):
    """Statistics are indexed (outer, middle, inner), and each is `pieces` runs of `width`.

    Strides count pieces. Parameters of wide rows vary with outer and inner, and not with middle. A
    unit is a slab of `slab_rows` middle indices, taken `batch` statistics at a time.
    """

    middle: Size
    inner: Size
    pieces: Size
    width: Size
    outer_stride: Size
    row_stride: Size
    piece_stride: Size
    slabs: Size
    slab_rows: Size
    levels: Size
    """How many rows of partial parameter gradients a slab needs."""
    batch: Size
    ahead: Size
    """How many elements ahead to prefetch."""


class Columns(NamedTuple):
    """x is (outer, examples, rows, width), and parameters vary with all but rows.

    A statistic spans examples, rows, and `group` adjacent columns. Narrow rows are joined,
    `repeats` at a time, to fill the vectors. Each example then ends in `leftover` elements, which
    are a chunk of their own. A statistic has `members` elements.
    """

    examples: Size
    rows: Size
    width: Size
    repeats: Size
    leftover: Size
    members: Size
    group: Size
    tiles: Size
    tile_width: Size
    chunks: Size
    example_chunks: Size
    chunk_rows: Size
