"""A few very long rows, too few to share among threads: each task takes a segment of every row.

The gradients of that segment of the parameters are then complete when its task ends.
"""

import jax

from jaxnorm._backends.numba.kernels import accumulators, rows
from jaxnorm._backends.numba.kernels.accumulators import Totals
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, each_buffer, store
from jaxnorm._backends.numba.kernels.memory import Buffer
from jaxnorm._backends.numba.kernels.staging import (
    IRValue,
    fori_loop,
    inlined,
    staged,
)
from jaxnorm._backends.numba.sizes import LANES, SEGMENT, Rows, Stage

_FINALIZE, _APPLY = int(Stage.FINALIZE), int(Stage.APPLY)


def _totals_of(args: KernelArgs, segment: IRValue) -> Totals:
    """The buffers for a segment's sums, within the scratch buffer, with a slot for each row."""
    leaves, tree = jax.tree.flatten(accumulators.zeros(args, segment))

    def vector(slot: int) -> Buffer:
        assert args.scratch is not None
        return args.scratch.after((segment * len(leaves) + slot) * LANES)

    return jax.tree.unflatten(tree, map(vector, range(len(leaves))))


_staged_totals_of = staged(_totals_of)


@staged
def _add_segments(args: KernelArgs, size: Rows[IRValue]) -> None:
    """Sums the totals of all segments into the first one's."""
    zero = size.width.constant(0)

    def add(segment: IRValue, totals: Totals) -> Totals:
        row_totals = _totals_of(args, segment)
        return accumulators.add(
            totals, each_buffer(lambda buffer: buffer.load(zero, size.middle), row_totals)
        )

    zeros = accumulators.zeros(args, accumulators.vector_of_zeros(zero))
    totals = fori_loop(divmod(size.width + (SEGMENT - 1), SEGMENT)[0], add, zeros)
    store(_totals_of(args, zero), zero, size.middle, totals)


@inlined
def task(args: KernelArgs, size: Rows[int], stage: int, segment: int) -> bool:
    """Runs one stage of one segment, or finalizes all the rows."""
    left, attempt, row_totals = segment * SEGMENT, stage & 1, _staged_totals_of(args, segment)
    right = min(left + SEGMENT, size.width)
    if stage == _APPLY:
        for row in range(size.middle):
            rows.apply(args, size, 0, row, left, right)
    elif stage < _FINALIZE:
        rows.clear_partials(args, left, right - left, None)
        for row in range(size.middle):
            rows.reduce(args, size, 0, row, 0, attempt, row_totals, row, left, right)
    else:
        _add_segments(args, size)
        return rows.finalize(args, size, 0, size.middle, attempt, row_totals)
    return False
