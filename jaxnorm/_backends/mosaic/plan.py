"""Views x as (slabs, rows, width), and deals its tiles out to blocks of 128 threads.

Mosaic GPU has no masked loads or stores. Where tiles do not divide an axis, the last one is moved
back to end with it. It then overlaps its neighbour, so both go to the same block.
"""

import math
from typing import Literal, NamedTuple

import jax

from jaxnorm._maths.problem import Arrays, Pass

THREADS = 128
WIDEST = 2**14
"""A forward pass holds a whole row in the registers of one block."""

_PER_THREAD = 8
"""Elements of a row that a thread takes from each tile: 16 bytes of bfloat16."""
_RESIDENT_TILES = 4
_BLOCKS = 4 * 132
"""Enough to fill an H100."""
_LONGEST_SUM = 32
"""Terms that a thread adds up in a row, in float32."""


class Cut(NamedTuple):
    """How one axis is cut."""

    size: int
    tile: int
    steps: int
    """Whole tiles for each block."""

    @property
    def blocks(self) -> int:
        return -(-(self.size // self.tile) // self.steps)

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile)

    @property
    def overlaps(self) -> bool:
        return self.size % self.tile != 0


class Plan(NamedTuple):
    kind: Literal["rows", "columns"]
    """Whether each statistic is one row, or is gathered from whole columns."""
    runs: tuple[slice, slice, slice]
    """The axes of x that make up the slabs, the rows and the width."""
    slabs: int
    rows: Cut
    columns: Cut
    threads: tuple[int, int]
    """Down a tile and across it. Where they make less than a block, the rest repeat them."""
    vector: int
    """Elements in one load, which has to be aligned in every row."""

    @property
    def resident(self) -> bool:
        """Whether x, dy and the sums for the parameters' gradients all fit in registers."""
        return self.columns.tiles <= _RESIDENT_TILES


def make(request: Pass, arrays: Arrays) -> Plan | None:
    """The plan, if the layout suits a kernel."""
    shape, axes = arrays.x.shape, request.problem.axes
    parameters = jax.tree.leaves((arrays.scale, arrays.bias))
    real = [axis for axis in range(len(shape)) if shape[axis] > 1]
    kept = [axis for axis in real if axis - len(shape) not in axes]
    varying = [axis for axis in real if any(array.shape[axis] > 1 for array in parameters)]
    reduced = [axis for axis in real if axis not in kept]

    def after(found: list[int], limit: int) -> int:
        return max((axis + 1 for axis in found if axis < limit), default=0)

    last = after(kept, len(shape))
    if all(axis >= last for axis in reduced) and math.prod(shape[last:]) <= WIDEST:
        return _rows(request, arrays, _runs(after(varying, last), last))
    last = after([axis for axis in reduced if axis not in varying], len(shape))
    if 0 < last < after(real, len(shape)):
        return _columns(arrays, _runs(after(kept + varying, last), last))
    return None


def _runs(first: int, second: int) -> tuple[slice, slice, slice]:
    return slice(first), slice(first, second), slice(second, None)


def _power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _tiling(
    x: jax.Array, runs: tuple[slice, slice, slice], across: int, depth: int
) -> tuple[int, Cut, Cut, tuple[int, int], int]:
    """Tiles with at most `across` threads in a row, and `depth` rows for each thread."""
    slabs, rows, width = (math.prod(x.shape[run]) for run in runs)
    per_thread = min(_PER_THREAD, _power_of_two(width))
    across = min(across, _power_of_two(width // per_thread))
    down = min(THREADS // across, _power_of_two(rows))
    height = min(down * depth, _power_of_two(rows))
    vector = math.gcd(width, 16 // x.dtype.itemsize)
    return slabs, Cut(rows, height, 1), Cut(width, across * per_thread, 1), (down, across), vector


def _rows(request: Pass, arrays: Arrays, runs: tuple[slice, slice, slice]) -> Plan:
    # The fewest threads for a row leave the fewest to add up: within a warp it takes no barrier.
    width = math.prod(arrays.x.shape[runs[2]])
    enough = (n for n in (8, 16, 32, 64) if n * _PER_THREAD * _RESIDENT_TILES >= width)
    plan = Plan("rows", runs, *_tiling(arrays.x, runs, next(enough, THREADS), depth=1))
    plan = plan._replace(columns=plan.columns._replace(steps=plan.columns.tiles))
    if {"dscale", "dbias"}.isdisjoint(request.wanted):
        return plan
    return _with_sums(plan, fewest_rows=8)


def _columns(arrays: Arrays, runs: tuple[slice, slice, slice]) -> Plan:
    return _with_sums(Plan("columns", runs, *_tiling(arrays.x, runs, 8, depth=2)), fewest_rows=128)


def _with_sums(plan: Plan, fewest_rows: int) -> Plan:
    """Each block writes sums over its rows, so more rows for a block mean less to write."""
    tiles = plan.slabs * plan.rows.tiles * plan.columns.blocks
    steps = max(-(-tiles // _BLOCKS), fewest_rows // plan.rows.tile)
    return plan._replace(rows=plan.rows._replace(steps=min(steps, _LONGEST_SUM)))
