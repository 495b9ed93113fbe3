"""The record of sums that the reduce phase accumulates for a statistic."""

from typing import NamedTuple

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes
from jaxnorm._backends.numba.kernels.arguments import KernelArgs, each_buffer, store
from jaxnorm._backends.numba.kernels.memory import Count
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue
from jaxnorm._backends.numba.sizes import LANES
from jaxnorm._maths import formulas
from jaxnorm._maths.problem import Arrays, Sums


class MomentSums(NamedTuple):
    """Sums of d^0, d^1 and d^2, where d = (x - pivot) / prescale."""

    zeroth: IRValue | None
    """Present with a mask."""
    first: IRValue | None
    """Present with centring."""
    second: IRValue


type Totals = MomentSums | Arrays
"""In a backward pass, `Arrays` with some of `sums`, `dscale` and `dbias`."""


def zeros(args: KernelArgs, zero: IRValue) -> Totals:
    """`zero` for each sum that a sweep takes.

    Where the scale is constant along a sweep, the sums for dscale and dbias also serve dx, through
    `finish`. Only a mask makes the terms of sum(g) differ from those of dbias.
    """
    masked, results = args.inputs.mask is not None, args.results
    if args.computes_statistics:
        centered = args.variant.problem.centered
        return MomentSums(zero if masked else None, zero if centered else None, zero)
    sum_g, sum_g_xhat = results.sums or Sums()
    if args.variant.layout == "wide rows":
        # Their parameters' gradients are summed across statistics, in memory.
        wanted = Arrays(sums=results.sums)
    else:
        wanted = Arrays(
            sums=Sums(sum_g if masked else None),
            dscale=results.dscale or sum_g_xhat,
            dbias=results.dbias or (None if masked else sum_g),
        )
    return each_buffer(lambda _: zero, wanted)


def vector_of_zeros(anchor: IRValue, element: ir.Type = DOUBLE, count: int = LANES) -> IRValue:
    return anchor.constant(0, ir.VectorType(element, count))


def per_statistic(args: KernelArgs, zero: IRValue) -> Totals:
    """`zero` for each sum that `finish` returns."""
    if args.computes_statistics:
        return zeros(args, zero)
    return each_buffer(lambda _: zero, Arrays(sums=args.results.sums))


def finish(args: KernelArgs, at: IRValue, count: Count, totals: Totals) -> Totals:
    """Given all sums for the parameters at `at`, stores their gradients and applies their scale."""
    if isinstance(totals, MomentSums) or args.variant.layout == "wide rows":
        return totals
    store((args.results.dscale, args.results.dbias), at, count, (totals.dscale, totals.dbias))
    if args.results.sums is None:
        return Arrays()
    sum_dz = None
    if args.results.sums.sum_g is not None:
        sum_dz = totals.dbias if args.inputs.mask is None else (totals.sums or Sums()).sum_g
    scale = each_buffer(lambda part: lanes.convert(part.load(at, count), DOUBLE), args.inputs.scale)
    return Arrays(sums=formulas.scaled(Sums(sum_dz, totals.dscale), scale))


def add[Tree](totals: Tree, sums: Tree) -> Tree:
    """Adds partial sums to float64 totals."""
    return jax.tree.map(lambda total, part: total + lanes.convert(part, DOUBLE), totals, sums)
