"""What a kernel is told: the variant that it is compiled for, and the sizes of one call.

`plan.py` has a worked example of each layout.
"""

import enum
from typing import Literal, NamedTuple

from jaxnorm._maths.problem import Arrays, Origin, Problem

LANES = 16
"""Elements in a SIMD vector, on every processor."""
BLOCK = 16
"""The most terms in one running float32 sum. Longer sums are blocked, to bound their error."""
MOST_SUMS = 3
"""How many sums a sweep takes at most, for each statistic."""
SEGMENT = 8192
"""How many elements of a long row, or of its parameters' gradients, one task takes."""

DTYPES = {
    "bool": "i8",
    "bfloat16": "i16",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
"""The dtypes that the kernels read and write, each with the LLVM type that stores it."""


Layout = Literal["rows", "pieces", "wide rows", "columns"]
"""In the first three, the scale has one value per statistic, per piece and per element of a row."""


class Variant(NamedTuple):
    """Everything that one compiled kernel depends on. It serves every shape."""

    layout: Layout
    splits_rows: bool
    """Whether rows are cut into segments, because they are too few to share among threads."""
    direction: str
    problem: Problem
    input_dtypes: Arrays
    """The name of each array's dtype."""
    result_dtypes: Arrays
    checks_bounds: bool

    @property
    def reduces(self) -> bool:
        results = self.result_dtypes
        return any((results.statistics, results.sums, results.dscale, results.dbias))

    @property
    def has_scratch(self) -> bool:
        """Whether several tasks reduce one statistic, and so need memory that they all see."""
        return (self.layout == "columns" or self.splits_rows) and self.reduces

    @property
    def measured_dtype(self) -> str:
        """That of the array whose statistics are taken."""
        return self.result_dtypes.x_plus_residual or self.input_dtypes.x

    @property
    def origin_dtypes(self) -> Origin:
        """The dtypes of what a first attempt at the statistics hands to a second."""
        statistics = self.result_dtypes.statistics
        if statistics is None:
            return Origin()
        # float16 has so little range that its squares always fit.
        overflows = self.measured_dtype == "bfloat16" or statistics.rstd == "float64"
        return Origin(statistics.pivot, statistics.rstd if overflows else None)


class Stage(enum.IntEnum):
    """What a task does. In the first four, the lowest bit is the number of the attempt."""

    REDUCE = 0
    REDUCE_AGAIN = 1
    FINALIZE = 2
    FINALIZE_AGAIN = 3
    APPLY = 4
    WHOLE = 6
    """All of the above, for one work item."""
    SUM_SLABS = 8
    """Adds up the partial gradients of the parameters that slabs of wide rows left."""


class Schedule[Integer](NamedTuple):
    """How a call is shared among threads. A kernel gets these, then `Rows` or `Columns`.

    In all three, `Integer` is `int` in a plan, and `IRValue` while a kernel is being compiled.
    """

    work_items: Integer
    """How many parts x has that share no statistic, and so need no synchronization."""
    chunks: Integer
    """How many parts of a work item can run in parallel, or 0 if it is not divided."""
    slab_sum_tasks: Integer
    """How many `SUM_SLABS` tasks follow the work items."""
    grain: Integer
    """How many work items a thread claims at once."""
    most_threads: Integer
    nontemporal: Integer
    """1 if the results are so large that stores should bypass the cache."""


class Rows[Integer](NamedTuple):
    """Statistics are indexed (outer, middle, inner). Each covers `pieces` runs of `width` elements.

    Strides count pieces. Parameters of wide rows vary with outer and inner, and not with middle. A
    work item is a slab: `slab_rows` consecutive middle indices.
    """

    middle: Integer
    inner: Integer
    pieces: Integer
    width: Integer
    outer_stride: Integer
    row_stride: Integer
    piece_stride: Integer
    slabs: Integer
    """For each outer index."""
    slab_rows: Integer
    levels: Integer
    """Rows of partial parameter gradients for each slab: its total, and perhaps one block's."""
    rows_at_once: Integer
    """How many statistics are finalized together, one in each lane."""
    prefetch_distance: Integer


class Columns[Integer](NamedTuple):
    """x is (outer, examples, rows, width), and parameters vary with all but rows.

    A statistic spans examples, rows, and `group` adjacent columns. A work item is a tile of
    columns, and a chunk is up to `chunk_rows` of its rows, all from one example.
    """

    examples: Integer
    rows: Integer
    width: Integer
    repeats: Integer
    """How many narrow rows of x are joined into one row here, to fill the vectors."""
    leftover: Integer
    """Elements at the end of each example that make no whole row. They are a chunk of their own."""
    members: Integer
    """Elements in one statistic."""
    group: Integer
    tiles: Integer
    tile_width: Integer
    chunks: Integer
    example_chunks: Integer
    chunk_rows: Integer
    strip_rows: Integer
    """How many rows of one vector's columns are summed with their constants in registers."""
    apply_rows: Integer
    """The same for the apply phase."""
