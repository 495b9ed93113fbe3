"""The record of sums that the reduce phase accumulates for a statistic."""

from typing import NamedTuple, TypeAlias

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, each_buffer, store
from jaxnorm._backends.numba.kernels.memory import Count
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue, Tree
from jaxnorm._backends.numba.sizes import LANES
from jaxnorm._maths.problem import Arrays


class MomentSums(NamedTuple):
    """Sums of d^0, d^1 and d^2 in float64, where d = (x - pivot) / prescale.

    No square of a float32 overflows or underflows there, so only float64 input has a prescale.
    """

    zeroth: IRValue | None
    """Present with a mask."""
    first: IRValue | None
    """Present with centring."""
    second: IRValue


Totals: TypeAlias = MomentSums | Arrays
"""In a backward pass, `Arrays` with whichever of `sums`, `dscale` and `dbias` are wanted."""


def zeros(args: KernelArgs, anchor: IRValue, element: ir.Type | None = None) -> Totals:
    """A vector of zeros for each sum that the variant takes."""
    element = element or (DOUBLE if args.computes_statistics else args.compute)
    zero = anchor.constant(0, ir.VectorType(element, LANES))
    if args.computes_statistics:
        masked, centered = args.inputs.mask is not None, args.variant.problem.centered
        return MomentSums(zero if masked else None, zero if centered else None, zero)
    buffers = Arrays(sums=args.results.sums)
    # The parameter gradients of wide rows are summed across statistics, in memory.
    if args.variant.layout != "wide rows":
        buffers = buffers._replace(dscale=args.results.dscale, dbias=args.results.dbias)
    return each_buffer(lambda _: zero, buffers)


def add(totals: Tree, sums: Tree) -> Tree:
    """Adds partial sums to float64 totals."""
    return jax.tree.map(lambda total, part: total + lanes.convert(part, DOUBLE), totals, sums)


def store_parameter_gradients(args: KernelArgs, at: IRValue, count: Count, totals: Totals) -> None:
    if isinstance(totals, Arrays):
        store((args.results.dscale, args.results.dbias), at, count, (totals.dscale, totals.dbias))
