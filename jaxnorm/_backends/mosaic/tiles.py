"""Tiles in a block's registers: their layout, their loads and stores, and the launch.

Every buffer has rank 3, and broadcasts against the plan's view of x.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._backends.mosaic.plan import THREADS, Cut, Plan
from jaxnorm._maths.namespace import Operand
from jaxnorm._maths.problem import Arrays

DOWN, ACROSS = 0, 1
_WARP = 32


@functools.cache
def _layout(threads: tuple[int, int], vector: int) -> Any:
    """Neighbouring threads hold neighbouring vectors of a row, so that their loads coalesce."""
    down, across = threads
    lanes_across = min(across, _WARP)
    lanes_down = min(down, _WARP // lanes_across)
    spare_lanes = _WARP // (lanes_down * lanes_across)
    spare_warps = THREADS // (down * across * spare_lanes)

    def repeated(times: int) -> tuple[Any, ...]:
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
    """A place in x. Each pair is (down, across)."""

    plan: Plan
    slab: Operand
    block: tuple[Operand, Operand]
    index: tuple[Operand, Operand] = (0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.plan.rows.tile, self.plan.columns.tile

    @property
    def layout(self) -> Any:
        return _layout(self.plan.threads, self.plan.vector)

    def _cut(self, axis: int) -> Cut:
        return self.plan.columns if axis == ACROSS else self.plan.rows

    def at(self, axis: int, index: Operand) -> "Tile":
        down, across = self.index
        return dataclasses.replace(self, index=(down, index) if axis == ACROSS else (index, across))

    def loop(self, axis: int, step: Callable[["Tile", Any], Any], state: Any = None) -> Any:
        """Runs `state = step(tile, state)` over the block's tiles along an axis."""
        cut, block = self._cut(axis), self.block[axis]
        first = block * cut.steps
        count: Operand = cut.steps
        if cut.blocks * cut.steps != cut.tiles:
            count = jnp.where(block == cut.blocks - 1, cut.tiles - first, count)
        if isinstance(count, int) and count == 1:
            return step(self.at(axis, first), state)
        return lax.fori_loop(
            0, count, lambda index, state: step(self.at(axis, first + index), state), state
        )

    def _start(self, axis: int) -> Operand:
        cut, start = self._cut(axis), self.index[axis] * self.shape[axis]
        if not cut.overlaps:
            return start
        return (min if isinstance(start, int) else jnp.minimum)(start, cut.size - cut.tile)

    def _span(self, axis: int) -> Any:
        return pl.ds(self._start(axis), self.shape[axis])

    def fresh(self, axis: int) -> Operand:
        """Where the tile does not overlap the one before it, or `None` for everywhere."""
        repeated = self.index[axis] * self.shape[axis] - self._start(axis)
        if not self._cut(axis).overlaps or (isinstance(repeated, int) and repeated == 0):
            return None
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout) >= repeated

    def spread(self, values: Any, along: int) -> Any:
        """Repeats each vector of a tree along an axis of the tile."""

        def spread(value: jax.Array) -> jax.Array:
            value = plgpu.layout_cast(value, self.layout.reduce(along))
            return plgpu.layout_cast(
                lax.broadcast_in_dim(value, self.shape, (1 - along,)), self.layout
            )

        return jax.tree.map(spread, values)

    def full(self, value: Operand) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, jnp.float32), self.layout)

    def load(self, buffers: Any) -> Any:
        """The tile of each buffer of a tree, in float32, or boolean for a mask."""

        def load(buffer: Any) -> jax.Array:
            slabs, *sizes = self.plan.view.swap(buffer.shape)
            spans = [self._span(axis) if sizes[axis] > 1 else 0 for axis in (DOWN, ACROSS)]
            index = self.plan.view.swap((self.slab if slabs > 1 else 0, *spans))
            repeats = [axis for axis in (DOWN, ACROSS) if sizes[axis] == 1]
            if len(repeats) == 2:
                return self.full(_widen(buffer[index]))
            layout = self.layout.reduce(repeats[0]) if repeats else self.layout
            value = _widen(read(buffer.at[index], layout))
            return self.spread(value, repeats[0]) if repeats else value

        return jax.tree.map(
            lambda buffer: load(buffer) != 0 if buffer.dtype == jnp.int8 else load(buffer), buffers
        )

    def store(self, buffers: Any, values: Any) -> None:
        """Stores those of the values that have a buffer."""
        self._store(buffers, values, self._span(DOWN), self._span(ACROSS))

    def store_per_row(self, buffers: Any, values: Any) -> None:
        self._store(buffers, values, self._span(DOWN), 0)

    def store_column_sums(self, buffers: Any, totals: Any) -> None:
        """A buffer has one row for each block. XLA adds them up, so no atomics are needed."""
        sums = jax.tree.map(self._sum_down, totals)
        self._store(buffers, sums, self.block[DOWN], self._span(ACROSS))

    def _store(self, buffers: Any, values: Any, down: Any, across: Any) -> None:
        index = self.plan.view.swap((self.slab, down, across))

        def store(buffer: Any, value: Operand) -> None:
            if buffer is not None:
                write(buffer.at[index], value.astype(buffer.dtype))

        jax.tree.map(store, buffers, values, is_leaf=lambda buffer: buffer is None)

    def _sum_down(self, value: jax.Array) -> jax.Array:
        """Warps can add up vectors of four float32 at most. Longer ones are dealt out anew."""
        if self.plan.vector <= 4 or self.plan.threads[DOWN] == 1:
            return value.sum(DOWN)

        def deal(shared: Any) -> jax.Array:
            write(shared, value)
            _barrier()
            dealt = read(shared, _layout(self.plan.threads, 4))
            _barrier()
            return dealt

        return pl.run_scoped(deal, plgpu.SMEM(self.shape, jnp.float32)).sum(DOWN)


def _barrier() -> None:
    """Waits for the block's other threads. `commit_smem` would too, but only from Hopper on."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _widen(value: jax.Array) -> jax.Array:
    return (value.astype(jnp.int32) if value.dtype == jnp.int8 else value).astype(jnp.float32)


def read(buffer: Any, layout: Any) -> jax.Array:
    # The signature is another in JAX 0.10, where no kernel runs.
    return plgpu.load(buffer, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def write(buffer: Any, value: jax.Array) -> None:
    if value.size == 1:  # One element can be stored only as a scalar.
        buffer[(0,) * value.ndim] = functools.reduce(jnp.sum, [0] * value.ndim, value)
    elif hasattr(plgpu, "store"):  # From JAX 0.12, an assignment has to be a coalesced one.
        plgpu.store(buffer, value, optimized=False)
    else:
        buffer[...] = value


def launch(
    name: str,
    plan: Plan,
    body: Callable[..., None],
    inputs: Arrays,
    results: Any,
    scratch: Any = (),
) -> Any:
    """Runs `body(tile, inputs, results, *scratch)` on the buffers, once for each block."""
    operands, input_tree = jax.tree.flatten(inputs)
    types, result_tree = jax.tree.flatten(results)
    grid = plan.slabs, plan.rows.blocks, plan.columns.blocks

    def block(*buffers: Any) -> None:
        # One flat grid, as only the first axis of a CUDA grid may pass 65,535.
        rest, place = lax.axis_index("block"), []
        for size in reversed(grid):
            place.append(lax.rem(rest, jnp.int32(size)))
            rest = lax.div(rest, jnp.int32(size))
        across, down, slab = place
        split, end = len(operands), len(operands) + len(types)
        body(
            Tile(plan, slab, (down, across)),
            jax.tree.unflatten(input_tree, buffers[:split]),
            jax.tree.unflatten(result_tree, buffers[split:end]),
            *buffers[end:],
        )

    # Barriers around every store are needed only to order the ones that overlap.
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
    # The interpreter and the compiler both count in 32 bits.
    with jax.enable_x64(False):
        return jax.tree.unflatten(result_tree, kernel(*operands))
