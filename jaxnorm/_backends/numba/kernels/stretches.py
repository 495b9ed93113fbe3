"""A few very long rows: too few to share among threads, so each task takes a stretch of them all.

The gradients of a stretch of parameters are then complete when its task ends.
"""

from typing import Any

import jax

from jaxnorm._backends.numba.kernels import rows, steps
from jaxnorm._backends.numba.kernels.memory import Buffer
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue, loop, repeat, staged
from jaxnorm._backends.numba.kernels.steps import Call
from jaxnorm._backends.numba.sizes import LANES, STRETCH, Rows, Stage

_SETTLE, _EMIT = int(Stage.SETTLE), int(Stage.EMIT)


def _stash_of(call: Call, stretch: IRValue) -> Any:
    """Where a stretch leaves its totals: in the scratch buffer, a lane for each row."""
    leaves, tree = jax.tree.flatten(steps.zeros(call, stretch))

    def vector(slot: int) -> Buffer:
        return call.scratch.after((stretch * len(leaves) + slot) * LANES)

    return jax.tree.unflatten(tree, map(vector, range(len(leaves))))


_stash = staged(_stash_of)


@staged
def _add_stretches(call: Call, size: Rows) -> None:
    """Leaves the totals of all stretches in the first one's stash."""
    zero = size.width.constant(0)

    def add(stretch: IRValue, totals: Any) -> Any:
        stash = _stash_of(call, stretch)
        return steps.add(
            totals, steps.each_buffer(lambda buffer: buffer.load(zero, size.middle), stash)
        )

    totals = repeat(
        divmod(size.width + (STRETCH - 1), STRETCH)[0], add, steps.zeros(call, zero, DOUBLE)
    )
    steps.store(_stash_of(call, zero), zero, size.middle, totals)


@loop
def task(call: Any, size: Any, stage: int, stretch: int) -> bool:
    """Runs one stage of one stretch, or settles all the rows."""
    left, attempt, stash = stretch * STRETCH, stage & 1, _stash(call, stretch)
    right = min(left + STRETCH, size.width)
    if stage == _EMIT:
        for row in range(size.middle):
            rows.emit(call, size, 0, row, left, right)
    elif stage < _SETTLE:
        rows.clear_partials(call, left, right - left, None)
        for row in range(size.middle):
            rows.gather(call, size, 0, row, 0, attempt, stash, row, left, right)
    else:
        _add_stretches(call, size)
        return rows.settle(call, size, 0, size.middle, attempt, stash)
    return False
