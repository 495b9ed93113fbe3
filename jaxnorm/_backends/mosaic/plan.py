"""Views x as (slabs, rows, width), and deals its tiles out to blocks of 128 threads.

Mosaic GPU has no masked loads or stores. Where tiles do not divide an axis, the last one is moved
back to end with it. It then overlaps its neighbour, so both go to the same block.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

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
_FEWEST_ROWS = 8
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


class View(NamedTuple):
    """The axes of x in three runs: the slabs, the rows and the width."""

    second: int
    third: int
    """The axes at which those runs start."""
    interleaved: bool = False
    """Whether the rows come before the slabs in memory."""

    def runs(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """In the order of memory."""
        return shape[: self.second], shape[self.second : self.third], shape[self.third :]

    def swap(self, parts: Sequence[Any]) -> tuple[Any, ...]:
        """Goes from the order of memory to (slabs, rows, width), or back."""
        return (parts[1], parts[0], parts[2]) if self.interleaved else tuple(parts)

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.swap([math.prod(run) for run in self.runs(shape)])


class Plan(NamedTuple):
    kind: Literal["rows", "columns"]
    """Whether each statistic is one row, or is gathered from whole columns."""
    view: View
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

    def depth(view: View) -> int:
        """Parameters are constant down the rows, so more rows mean fewer partial sums."""
        return view.sizes(shape)[1]

    # Columns need a width, so the last axis is never one of their rows.
    ends = [axis + 1 for axis in reduced if axis not in varying and axis < real[-1]]
    columns = max((View(after(kept + varying, end), end) for end in ends), key=depth, default=None)
    last = after(kept, len(shape))
    if all(axis >= last for axis in reduced) and math.prod(shape[last:]) <= WIDEST:
        per_example = View(after(varying, last), last)
        per_head = View(min([*varying, last]), last, interleaved=True)
        rows = max(per_example, per_head, key=depth)
        if columns is None or not parameters or depth(rows) >= _FEWEST_ROWS:
            return _rows(request, arrays, rows)
    return None if columns is None else _columns(arrays, columns)


def _power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _tiling(
    x: jax.Array, view: View, across: int, depth: int
) -> tuple[int, Cut, Cut, tuple[int, int], int]:
    """Tiles with at most `across` threads in a row, and `depth` rows for each thread."""
    slabs, rows, width = view.sizes(x.shape)
    per_thread = min(_PER_THREAD, _power_of_two(width))
    across = min(across, _power_of_two(width // per_thread))
    down = min(THREADS // across, _power_of_two(rows))
    height = min(down * depth, _power_of_two(rows))
    vector = math.gcd(width, 16 // x.dtype.itemsize)
    return slabs, Cut(rows, height, 1), Cut(width, across * per_thread, 1), (down, across), vector


def _rows(request: Pass, arrays: Arrays, view: View) -> Plan:
    # The fewest threads for a row leave the fewest to add up: within a warp it takes no barrier.
    width = view.sizes(arrays.x.shape)[2]
    enough = (n for n in (8, 16, 32, 64) if n * _PER_THREAD * _RESIDENT_TILES >= width)
    plan = Plan("rows", view, *_tiling(arrays.x, view, next(enough, THREADS), depth=1))
    plan = plan._replace(columns=plan.columns._replace(steps=plan.columns.tiles))
    if {"dscale", "dbias"}.isdisjoint(request.wanted):
        return plan
    return _with_sums(plan, fewest_rows=_FEWEST_ROWS)


def _columns(arrays: Arrays, view: View) -> Plan:
    return _with_sums(Plan("columns", view, *_tiling(arrays.x, view, 8, depth=2)), fewest_rows=128)


def _with_sums(plan: Plan, fewest_rows: int) -> Plan:
    """Each block writes sums over its rows, so more rows for a block mean less to write."""
    tiles = plan.slabs * plan.rows.tiles * plan.columns.blocks
    steps = max(-(-tiles // _BLOCKS), fewest_rows // plan.rows.tile)
    return plan._replace(rows=plan.rows._replace(steps=min(steps, _LONGEST_SUM)))
