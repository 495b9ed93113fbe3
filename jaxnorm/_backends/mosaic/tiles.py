"""Tiles in a block's registers: their layout, their loads and stores, and the launch.

Every buffer has rank 3, and broadcasts against the plan's view of x.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._backends.mosaic.plan import THREADS, AxisTiling, Plan
from jaxnorm._maths.problem import Arrays

DOWN, ACROSS = 0, 1
_WARP = 32

type Index = int | jax.Array
type _Selection = Index | slice | pl.Slice


@functools.cache
def _layout(threads: tuple[int, int], vector: int) -> Any:
    """Which thread holds which element of a tile.

    Neighbouring threads hold neighbouring vectors of a row, so that their loads coalesce.
    """
    down, across = threads
    lanes_across = min(across, _WARP)
    lanes_down = min(down, _WARP // lanes_across)
    spare_lanes = _WARP // (lanes_down * lanes_across)
    spare_warps = THREADS // (down * across * spare_lanes)

    def repeated(times: int) -> tuple[plgpu.Replicated, ...]:
        return (plgpu.Replicated(times),) if times > 1 else ()

    tiles = (down, across * vector), (lanes_down, lanes_across * vector), (vector,)
    found = mgpu.TiledLayout(
        plgpu.Tiling(tiles),
        warp_dims=(*repeated(spare_warps), -5, -4),
        lane_dims=(*repeated(spare_lanes), -3, -2),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(found.tiling, found.warp_dims, found.lane_dims, found.vector_dim)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The position of one tile of x, and of the block that owns it. Pairs are (down, across)."""

    plan: Plan
    plane: Index
    block: tuple[Index, Index]
    index: tuple[Index, Index] = (0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.plan.rows.tile, self.plan.columns.tile

    @property
    def layout(self) -> Any:
        return _layout(self.plan.threads, self.plan.vector)

    def _tiling(self, axis: int) -> AxisTiling:
        return self.plan.columns if axis == ACROSS else self.plan.rows

    def at(self, axis: int, index: Index) -> "Tile":
        down, across = self.index
        return dataclasses.replace(self, index=(down, index) if axis == ACROSS else (index, across))

    def loop[Tree](self, axis: int, step: Callable[["Tile", Tree], Tree], state: Tree) -> Tree:
        """Runs `state = step(tile, state)` over the block's tiles along an axis."""
        tiling, block = self._tiling(axis), self.block[axis]
        first = block * tiling.tiles_per_block
        count: Index = tiling.tiles_per_block
        if tiling.blocks * tiling.tiles_per_block != tiling.tiles:
            count = jnp.where(block == tiling.blocks - 1, tiling.tiles - first, count)
        if isinstance(count, int) and count == 1:
            return step(self.at(axis, first), state)
        return lax.fori_loop(
            0, count, lambda index, state: step(self.at(axis, first + index), state), state
        )

    def _start(self, axis: int) -> Index:
        tiling, start = self._tiling(axis), self.index[axis] * self.shape[axis]
        if not tiling.overlaps:
            return start
        return (min if isinstance(start, int) else jnp.minimum)(start, tiling.size - tiling.tile)

    def _slice(self, axis: int) -> slice | pl.Slice:
        return pl.ds(self._start(axis), self.shape[axis])

    def unseen(self, axis: int) -> jax.Array | None:
        """A mask of the elements that the previous tile did not cover, or `None` if that is all."""
        repeated = self.index[axis] * self.shape[axis] - self._start(axis)
        if not self._tiling(axis).overlaps or (isinstance(repeated, int) and repeated == 0):
            return None
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout) >= repeated

    def broadcast[Tree](self, values: Tree, along: int) -> Tree:
        """Repeats each vector of a tree along an axis of the tile."""

        def broadcast(value: jax.Array) -> jax.Array:
            value = plgpu.layout_cast(value, self.layout.reduce(along))
            return plgpu.layout_cast(
                lax.broadcast_in_dim(value, self.shape, (1 - along,)), self.layout
            )

        return jax.tree.map(broadcast, values)

    def full(self, value: float | jax.Array) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, jnp.float32), self.layout)

    def load[Tree](self, buffers: Tree) -> Tree:
        """The tile of each buffer of a tree, in float32, or boolean for a mask."""

        def load(buffer: jax.Ref) -> jax.Array:
            planes, *sizes = self.plan.view.swap(buffer.shape)
            slices = [self._slice(axis) if sizes[axis] > 1 else 0 for axis in (DOWN, ACROSS)]
            index = self.plan.view.swap((self.plane if planes > 1 else 0, *slices))
            repeats = [axis for axis in (DOWN, ACROSS) if sizes[axis] == 1]
            if len(repeats) == 2:
                return self.full(_widen(buffer[index]))
            layout = self.layout.reduce(repeats[0]) if repeats else self.layout
            value = _widen(read(buffer.at[index], layout))
            return self.broadcast(value, repeats[0]) if repeats else value

        return jax.tree.map(
            lambda buffer: load(buffer) != 0 if buffer.dtype == jnp.int8 else load(buffer), buffers
        )

    def store[Tree](self, buffers: Tree, values: Tree) -> None:
        """Stores those of the values that have a buffer."""
        self._store(buffers, values, self._slice(DOWN), self._slice(ACROSS))

    def store_per_row[Tree](self, buffers: Tree, values: Tree) -> None:
        self._store(buffers, values, self._slice(DOWN), 0)

    def store_column_sums[Tree](self, buffers: Tree, totals: Tree) -> None:
        """Writes this block's row of partial sums. XLA adds the rows, so no atomics are needed."""
        sums = jax.tree.map(self._sum_down, totals)
        self._store(buffers, sums, self.block[DOWN], self._slice(ACROSS))

    def _store[Tree](
        self,
        buffers: Tree,
        values: Tree,
        down: _Selection,
        across: _Selection,
    ) -> None:
        index = self.plan.view.swap((self.plane, down, across))

        def store(buffer: jax.Ref | None, value: jax.Array) -> None:
            if buffer is not None:
                write(buffer.at[index], value.astype(buffer.dtype))

        jax.tree.map(store, buffers, values, is_leaf=lambda buffer: buffer is None)

    def _sum_down(self, value: jax.Array) -> jax.Array:
        """Mosaic reduces across warps only for vectors of up to four float32.

        Longer ones first change to such a layout, by way of shared memory.
        """
        if self.plan.vector <= 4 or self.plan.threads[DOWN] == 1:
            return value.sum(DOWN)

        def relayout(shared: jax.Ref) -> jax.Array:
            write(shared, value)
            _barrier()
            result = read(shared, _layout(self.plan.threads, 4))
            _barrier()
            return result

        return pl.run_scoped(relayout, plgpu.SMEM(self.shape, jnp.float32)).sum(DOWN)


def _barrier() -> None:
    """Waits for the block's other threads. `commit_smem` would too, but only from Hopper on."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _widen(value: jax.Array) -> jax.Array:
    return (value.astype(jnp.int32) if value.dtype == jnp.int8 else value).astype(jnp.float32)


def read(buffer: Any, layout: Any) -> jax.Array:
    # mypy may see JAX 0.10's signature, but the kernels never run on that version.
    return plgpu.load(buffer, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def write(buffer: jax.Ref, value: jax.Array) -> None:
    if value.size == 1:  # One element can be stored only as a scalar.
        buffer[(0,) * value.ndim] = functools.reduce(jnp.sum, [0] * value.ndim, value)
    elif hasattr(plgpu, "store"):  # From JAX 0.12, plain assignment rejects uncoalesced stores.
        plgpu.store(buffer, value, optimized=False)  # type: ignore[arg-type]
    else:
        buffer[...] = value


def launch[Tree](
    name: str,
    plan: Plan,
    body: Callable[..., None],
    inputs: Arrays,
    results: Tree,
    scratch: Sequence[pl.MemoryRef] = (),
) -> Tree:
    """Runs `body(tile, inputs, results, *scratch)` on the buffers, once for each block."""
    operands, input_tree = jax.tree.flatten(inputs)
    types, result_tree = jax.tree.flatten(results)
    grid = plan.planes, plan.rows.blocks, plan.columns.blocks

    def block(*buffers: jax.Ref) -> None:
        # One flat grid, as only the first axis of a CUDA grid may pass 65,535.
        rest, place = lax.axis_index("block"), []
        for size in reversed(grid):
            place.append(lax.rem(rest, jnp.int32(size)))
            rest = lax.div(rest, jnp.int32(size))
        across, down, plane = place
        split, end = len(operands), len(operands) + len(types)
        body(
            Tile(plan, plane, (down, across)),
            jax.tree.unflatten(input_tree, buffers[:split]),
            jax.tree.unflatten(result_tree, buffers[split:end]),
            *buffers[end:],
        )

    # Mosaic puts barriers around every store. Only overlapping tiles need them.
    parameters = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=not plan.columns.overlaps,
    )
    kernel = plgpu.kernel(
        block,
        out_type=types,
        scratch_types=scratch,
        compiler_params=parameters,
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name=f"jaxnorm_{name}",
    )
    # The interpreter and the compiler both expect 32-bit indices.
    with jax.enable_x64(False):
        return jax.tree.unflatten(result_tree, kernel(*operands))
