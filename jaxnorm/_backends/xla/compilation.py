"""What the XLA implementation does differently once it knows where it will run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxnorm._common import elementwise
from jaxnorm._maths.namespace import Namespace
from jaxnorm._maths.problem import Arrays

_SMALL = 4096
"""Under this many elements, XLA on a CPU adds up to 32 terms of each axis in one long run."""
_RUN = 16


@dataclasses.dataclass(frozen=True)
class Compilation:
    """What is known of the program. Until lowering nothing is, and the plain form is used."""

    device: Literal["cpu", "accelerator"] | None = None
    partitioned: bool = True
    """Whether an axis of x may be split among devices, so that a reshape could gather it."""

    @property
    def xp(self) -> Namespace:
        return elementwise.default_xp if self.device == "cpu" else elementwise.xp

    def stored[Tree](self, statistics: Tree, tag: ArrayLike = 2) -> Tree:
        """The same values, which XLA on a CPU then computes once, and not again for each element.

        It drops barriers there, but never repeats a division. The divisor is 1 unless the value is
        NaN. XLA shares no work between copies with different tags, and waits for an array tag.
        """
        if self.device != "cpu":
            return statistics
        return jax.tree.map(
            lambda v: v / jnp.where(v != v, jnp.asarray(tag, v.dtype), 1), statistics
        )

    def barrier[Tree](self, tree: Tree) -> Tree:
        """Keeps XLA on an accelerator from fusing, or sharing work, across these arrays."""
        return lax.optimization_barrier(tree) if self.device == "accelerator" else tree

    def sum(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        """Sums in stages where one would be inaccurate or slow. The axes are negative."""
        if self.device is not None and axes and isinstance(terms.size, int) and terms.size > 0:
            small = terms.size < _SMALL
            terms = (self._in_short_runs if small else self._over_pixels)(terms, axes)
        return terms.sum(axes, keepdims=True)

    def sums[Tree](
        self,
        terms: Callable[[Namespace, Arrays], Tree],
        arrays: Arrays,
        axes: Sequence[int],
        costly: bool = False,
    ) -> Tree:
        """The sum of each array in the tree `terms(xp, arrays)`.

        XLA passes work that the terms share through memory, in float32. A term that gets its own
        copy of the statistics repeats that work in registers. `costly` tells that there is much.
        """
        parts, tree = jax.tree.flatten(terms(self.xp, arrays))
        held, copies = (arrays.statistics, arrays.origin), []
        if self.device == "accelerator" and costly:
            copies = self.barrier([held] * len(parts))
        elif self.device == "cpu" and not _is_short(arrays.x.shape[-1:]):
            copies = [self.stored(held, 3 + index) for index in range(len(parts))]
        for index, (statistics, origin) in enumerate(copies):
            own = arrays._replace(statistics=statistics, origin=origin)
            parts[index] = jax.tree.leaves(terms(self.xp, own))[index]
        return jax.tree.unflatten(tree, [self.sum(part, axes) for part in parts])

    def _in_short_runs(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        """After an outlier, every term of a long run is rounded the same way."""
        limit = 2 * _RUN
        while math.prod(terms.shape[axis] for axis in axes) > limit:
            *others, axis = (axis for axis in axes if terms.shape[axis] > 1)
            if terms.shape[axis] > _RUN and not self.partitioned:
                window = [_RUN if each == axis else 1 for each in range(-terms.ndim, 0)]
                zero = np.zeros((), terms.dtype)
                terms = lax.reduce_window(terms, zero, lax.add, window, window, "SAME")
            elif others:
                terms = _unmerged(terms.sum(axis, keepdims=True))
            else:
                break
            limit = _RUN
        return terms

    def _over_pixels(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        """A first stage within each image, for group and instance norm with channels last."""
        pixels = [axis for index, axis in enumerate(axes) if axis == axes[0] + index]
        if pixels[0] == -terms.ndim or pixels[-1] == -1:
            return terms
        if self.device == "cpu":
            # With a group's channels in the same stage, the pixels are added in one long run.
            grouped = len(axes) > len(pixels)
            return _unmerged(terms.sum(pixels, keepdims=True)) if grouped else terms
        # One stage has too few results to fill a GPU, and XLA then leaves it unfused.
        before, after = terms.shape[: pixels[0]], terms.shape[pixels[-1] + 1 :]
        length = math.prod(terms.shape[axis] for axis in pixels)
        block = max((k for k in range(16, 257) if length % k == 0 and k < length), default=None)
        if block is None or self.partitioned:
            return self.barrier(terms.sum(pixels[-1], keepdims=True)) if pixels[1:] else terms
        blocks = terms.reshape(*before, length // block, block, *after).sum(len(before) + 1)
        return self.barrier(blocks).reshape(*before, -1, *[1] * len(pixels[1:]), *after)


def _is_short(shape: tuple[int, ...]) -> bool:
    """Whether a last axis is too short for XLA's fused sums on a CPU to be fast, as in a group."""
    return all(isinstance(size, int) and size < _RUN for size in shape)


def _unmerged(sums: jax.Array) -> jax.Array:
    """The same values. On a CPU this keeps two stages of a sum apart, where a barrier does not."""
    return jnp.where(sums == 0, 0, sums)
