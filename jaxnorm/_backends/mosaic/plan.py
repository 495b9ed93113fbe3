"""Views x as a stack of matrices, (planes, rows, width), and assigns their tiles to thread blocks.

Mosaic GPU has no masked loads or stores. Where tiles do not divide an axis, the last one is moved
back to end where the axis does. It then overlaps its neighbour, so both go to the same block.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax

from jaxnorm._maths.problem import Arrays, Pass

THREADS = 128
"""In a block: one warpgroup."""
WIDEST = 2**14
"""The longest row, since a forward pass holds a whole row in the registers of one block."""

_PER_THREAD = 8
"""Elements of a row that a thread takes from each tile: 16 bytes of bfloat16."""
_TILES_IN_REGISTERS = 4
_BLOCKS = 4 * 132
"""Four for each of an H100's multiprocessors."""
_FEWEST_ROWS = 8
_LONGEST_SUM = 32
"""The most terms in one thread's running float32 sum, which bounds its rounding error."""


class AxisTiling(NamedTuple):
    """How one axis is cut into tiles, and those are shared among blocks."""

    size: int
    tile: int
    """The length of a tile."""
    tiles_per_block: int
    """The last block may have fewer, and also takes the overlapping tile."""

    @property
    def blocks(self) -> int:
        return -(-(self.size // self.tile) // self.tiles_per_block)

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile)

    @property
    def overlaps(self) -> bool:
        return self.size % self.tile != 0


class View(NamedTuple):
    """The axes of x in three consecutive runs, which merge into planes, rows and width."""

    second: int
    third: int
    """The axes at which the second and the third run start."""
    interleaved: bool = False
    """Whether the rows come before the planes in memory."""

    def runs(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """The shape in three parts, in the order of memory."""
        return shape[: self.second], shape[self.second : self.third], shape[self.third :]

    def swap[Item](self, parts: Sequence[Item]) -> tuple[Item, ...]:
        """Goes from the order of memory to (planes, rows, width), or back."""
        return (parts[1], parts[0], parts[2]) if self.interleaved else tuple(parts)

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.swap([math.prod(run) for run in self.runs(shape)])


class Plan(NamedTuple):
    kind: Literal["rows", "columns"]
    """Whether each statistic is one row, or is reduced from whole columns."""
    view: View
    planes: int
    rows: AxisTiling
    columns: AxisTiling
    threads: tuple[int, int]
    """Threads down a tile and across it. Any others in the block duplicate their work."""
    vector: int
    """Elements in one vector load. It divides the width, so that loads are aligned in every row."""

    @property
    def fits_in_registers(self) -> bool:
        """Whether x, dy and the sums for the parameters' gradients all fit in registers."""
        return self.columns.tiles <= _TILES_IN_REGISTERS


def make(request: Pass, arrays: Arrays) -> Plan | None:
    """The plan, if the layout suits a kernel."""
    shape, axes = arrays.x.shape, request.problem.axes
    parameters = jax.tree.leaves((arrays.scale, arrays.bias))
    nontrivial = [axis for axis in range(len(shape)) if shape[axis] > 1]
    kept = [axis for axis in nontrivial if axis - len(shape) not in axes]
    varying = [axis for axis in nontrivial if any(array.shape[axis] > 1 for array in parameters)]
    reduced = [axis for axis in nontrivial if axis not in kept]

    def after(found: list[int], limit: int) -> int:
        """The axis after the last one found below the limit, or 0."""
        return max((axis + 1 for axis in found if axis < limit), default=0)

    def row_count(view: View) -> int:
        """Parameters are constant down the rows, so more rows mean fewer partial sums."""
        return view.sizes(shape)[1]

    # The last axis always belongs to the width, so a run of rows has to end before it.
    ends = [axis + 1 for axis in reduced if axis not in varying and axis < nontrivial[-1]]
    columns = max(
        (View(after(kept + varying, end), end) for end in ends), key=row_count, default=None
    )
    last = after(kept, len(shape))
    if all(axis >= last for axis in reduced) and math.prod(shape[last:]) <= WIDEST:
        per_example = View(after(varying, last), last)
        per_head = View(min([*varying, last]), last, interleaved=True)
        rows = max(per_example, per_head, key=row_count)
        if columns is None or not parameters or row_count(rows) >= _FEWEST_ROWS:
            return _rows(request, arrays, rows)
    return None if columns is None else _columns(arrays, columns)


def _power_of_two(limit: int) -> int:
    """The largest one up to the limit."""
    return 1 << (max(limit, 1).bit_length() - 1)


def _tiling(
    x: jax.Array, view: View, across: int, rows_per_thread: int
) -> tuple[int, AxisTiling, AxisTiling, tuple[int, int], int]:
    """The fields of a `Plan` from `planes` on, with at most `across` threads to a row."""
    planes, rows, width = view.sizes(x.shape)
    per_thread = min(_PER_THREAD, _power_of_two(width))
    across = min(across, _power_of_two(width // per_thread))
    down = min(THREADS // across, _power_of_two(rows))
    height = min(down * rows_per_thread, _power_of_two(rows))
    vector = math.gcd(width, 16 // x.dtype.itemsize)
    return (
        planes,
        AxisTiling(rows, height, 1),
        AxisTiling(width, across * per_thread, 1),
        (down, across),
        vector,
    )


def _rows(request: Pass, arrays: Arrays, view: View) -> Plan:
    # Use as few threads as can hold a row: a reduction within one warp needs no barrier.
    width = view.sizes(arrays.x.shape)[2]
    enough = (n for n in (8, 16, 32, 64) if n * _PER_THREAD * _TILES_IN_REGISTERS >= width)
    plan = Plan("rows", view, *_tiling(arrays.x, view, next(enough, THREADS), rows_per_thread=1))
    plan = plan._replace(columns=plan.columns._replace(tiles_per_block=plan.columns.tiles))
    if {"dscale", "dbias"}.isdisjoint(request.wanted):
        return plan
    return _with_column_sums(plan, fewest_rows=_FEWEST_ROWS)


def _columns(arrays: Arrays, view: View) -> Plan:
    return _with_column_sums(
        Plan("columns", view, *_tiling(arrays.x, view, 8, rows_per_thread=2)), fewest_rows=128
    )


def _with_column_sums(plan: Plan, fewest_rows: int) -> Plan:
    """Gives each block more rows, since every block writes out one row of partial sums."""
    tiles = plan.planes * plan.rows.tiles * plan.columns.blocks
    per_block = max(-(-tiles // _BLOCKS), fewest_rows // plan.rows.tile)
    return plan._replace(rows=plan.rows._replace(tiles_per_block=min(per_block, _LONGEST_SUM)))
