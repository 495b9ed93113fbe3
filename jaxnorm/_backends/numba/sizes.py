"""What a kernel is told: the variant that it is compiled for, and the sizes of one call."""

import enum
from typing import Literal, NamedTuple

from jaxnorm._maths.problem import Arrays, Problem

LANES = 16
BLOCK = 16
"""The most terms that are added in a row in float32, before moving to a wider or a fresh sum."""
STRETCH = 4096
"""How many parameter gradients one finishing task adds up."""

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
    FINISH = 8


class Schedule(NamedTuple):
    """How a call is shared among threads. Its sizes are these, then `Rows` or `Columns`."""

    units: int
    """Parts of x that share no statistic."""
    chunks: int
    """Parts of a unit that can be gathered at the same time, or 0 if it runs as a whole."""
    finishing: int
    """Tasks to run after all units."""
    grain: int
    """How many units a thread claims at once."""
    most_threads: int
    streams: int
    """Whether results are too large to be worth caching."""


class Rows(NamedTuple):
    """Statistics are indexed (outer, middle, inner), and each is `pieces` runs of `width`.

    Strides count pieces. Parameters of wide rows vary with outer and inner, and not with middle. A
    unit is a slab of `slab_rows` middle indices, taken `batch` statistics at a time.
    """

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
    """How many rows of partial parameter gradients a slab needs."""
    batch: int


class Columns(NamedTuple):
    """x is (outer, examples, rows, width), and parameters vary with all but rows.

    A statistic spans examples, rows, and `group` adjacent columns. Narrow rows are joined,
    `repeats` at a time, to fill the vectors.
    """

    examples: int
    rows: int
    width: int
    repeats: int
    group: int
    tiles: int
    tile_width: int
    chunks: int
    example_chunks: int
    chunk_rows: int
