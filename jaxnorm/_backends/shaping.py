"""The steps of the XLA implementation that are best done differently on each platform."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxnorm._backends.elementwise import xp
from jaxnorm._maths.problem import Arrays

_STRIDES = (31, 23, 19, 17, 13, 11, 7, 5, 3, 2)
"""Primes, which do not fall in step with image borders or attention heads."""
_RUN = 8
"""Neighbours that are sampled together. A GPU reads 32 bytes to get at any one of them."""


class Shaping:
    """The plain form, which is the one that gets differentiated."""

    has_float64 = False

    def sample(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        """The elements from which a pivot is chosen."""
        return x

    def copies(self, tree: Any, count: int) -> tuple[Any, ...]:
        return (tree,) * count

    def sum(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        return terms.sum(axes, keepdims=True)

    def sums(self, terms: Callable[..., Any], arrays: Arrays, axes: Sequence[int]) -> Any:
        """The sums of the two parts of `terms(xp, arrays)`, each worked out from x on its own."""
        parts = tuple(
            terms(xp, arrays._replace(statistics=statistics))[index]
            for index, statistics in enumerate(self.copies(arrays.statistics, 2))
        )
        return jax.tree.map(lambda part: self.sum(part, axes), parts)


class Precise(Shaping):
    """Sums in float64, which a CPU has to spare.

    XLA adds long runs of terms in a row there, and after an outlier each one is rounded alike.
    """

    has_float64 = True

    def sum(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        if not axes:
            return terms
        with jax.enable_x64():
            return terms.astype("float64").sum(axes, keepdims=True).astype(terms.dtype)


def _can_cut(x: jax.Array, axis: int) -> bool:
    return isinstance(x.shape[axis], int) and jax.typeof(x).sharding.spec[x.ndim + axis] is None


def _every(x: jax.Array, axis: int, stride: int, run: int) -> jax.Array:
    """One in `stride` runs of elements along an axis."""
    if run == 1:
        return lax.slice_in_dim(x, stride // 2, None, stride, axis)
    before, count = x.shape[:axis], x.shape[axis] // run
    runs = _every(x[..., : count * run].reshape(*before, count, run), axis, stride, 1)
    return runs.reshape(*before, runs.shape[axis] * run)


class Frugal(Shaping):
    """Moves as little of an accelerator's memory as it can: three passes forward, five backward."""

    def sample(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        """One in k elements of each statistic, k up to sqrt(n) or about 32, to save a pass.

        The mean of such a sample lies within sqrt(k) standard deviations of the true one whatever
        the data, and within about two if a single outlier or run of them falls into it.
        """
        known = math.prod(x.shape[axis] for axis in axes if isinstance(x.shape[axis], int))
        budget = min(math.isqrt(known), 35)
        for axis in sorted((a for a in axes if _can_cut(x, a)), key=lambda a: -x.shape[a]):
            run, longest = 1, x.shape[axis]
            if axis == -1:
                # Neighbours may be outliers together, so no one run should carry the sample.
                run, longest = _RUN, min(math.isqrt(longest // 2), longest // _RUN)
            stride = next((k for k in _STRIDES if k <= min(budget, longest)), 1)
            if stride > 1:
                x, budget = _every(x, axis % x.ndim, stride, run), budget // stride
        return x

    def copies(self, tree: Any, count: int) -> tuple[Any, ...]:
        """Copies that XLA cannot tell are equal.

        What is computed from x and one copy is then recomputed from the next, in registers. XLA
        would rather compute it once, and pass it through memory in float32.
        """
        return lax.optimization_barrier((tree,) * count)

    def sum(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        """Sums over the pixels of a batch of images in two stages.

        One stage has too few outputs to fill a GPU, and XLA then leaves it unfused.
        """
        run = [axis for index, axis in enumerate(axes) if axis == axes[0] + index]
        if (
            not run
            or run[0] == -terms.ndim
            or run[-1] == -1
            or not all(_can_cut(terms, a) for a in run)
        ):
            return super().sum(terms, axes)
        before, after = terms.shape[: run[0]], terms.shape[run[-1] + 1 :]
        length = math.prod(terms.shape[axis] for axis in run)
        block = max((k for k in range(16, 257) if length % k == 0 and k < length), default=None)
        if block is None:
            return super().sum(terms, axes)
        blocks = terms.reshape(*before, length // block, block, *after).sum(len(before) + 1)
        blocks = lax.optimization_barrier(blocks).reshape(
            *before, length // block, *[1] * (len(run) - 1), *after
        )
        return super().sum(blocks, axes)
