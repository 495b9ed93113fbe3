"""What the XLA implementation does differently once it knows where it will run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
from jax import lax

from jaxnorm._backends.elementwise import xp
from jaxnorm._maths.problem import Arrays

Tree = TypeVar("Tree")

_SMALL = 4096
"""Under this many elements, XLA on a CPU adds up to 32 terms of each axis in one long run."""


@dataclasses.dataclass(frozen=True)
class Compilation:
    """What is known of the program. Until lowering nothing is, and the plain form is used."""

    device: Literal["cpu", "accelerator"] | None = None
    partitioned: bool = True
    """Whether an axis of x may be split among devices, so that a reshape could gather it."""

    def barrier(self, tree: Tree) -> Tree:
        """Keeps XLA on an accelerator from fusing, or sharing work, across these arrays."""
        return lax.optimization_barrier(tree) if self.device == "accelerator" else tree

    def sum(self, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
        """Sums in stages where one would be inaccurate or slow. The axes are negative."""
        for stage in self._early_stages(terms, axes):
            # Without the barrier, XLA would merge the stages again.
            terms = lax.optimization_barrier(stage(terms))
        return terms.sum(axes, keepdims=True)

    def sums(
        self, terms: Callable[..., Any], arrays: Arrays, axes: Sequence[int], apart: bool = False
    ) -> Any:
        """The sum of each array in the tree `terms(xp, arrays)`.

        XLA passes costly work that the terms share through memory, in float32. With `apart`, each
        term gets its own copy of the statistics, and so repeats that work in registers.
        """
        parts, tree = jax.tree.flatten(terms(xp, arrays))
        if apart and self.device == "accelerator":
            copies = self.barrier([arrays.statistics] * len(parts))
            parts = [
                jax.tree.leaves(terms(xp, arrays._replace(statistics=statistics)))[index]
                for index, statistics in enumerate(copies)
            ]
        return jax.tree.unflatten(tree, [self.sum(part, axes) for part in parts])

    def _early_stages(
        self, terms: jax.Array, axes: Sequence[int]
    ) -> list[Callable[[jax.Array], jax.Array]]:
        def over(*axes: int) -> Callable[[jax.Array], jax.Array]:
            return lambda terms: terms.sum(axes, keepdims=True)

        if self.device is None or not isinstance(terms.size, int):
            return []
        long = [axis for axis in axes if terms.shape[axis] > 1]
        if self.device == "cpu" and terms.size < _SMALL:
            # After an outlier, every term of a long run is rounded the same way.
            return [over(axis) for axis in long[:0:-1]]
        # The pixels of each image, as in group and instance norm with channels last.
        pixels = [axis for index, axis in enumerate(axes) if axis == axes[0] + index]
        if not pixels or pixels[0] == -terms.ndim or pixels[-1] == -1:
            return []
        if self.device == "cpu":
            return [over(*pixels)] if set(long) - set(pixels) else []
        # One stage has too few results to fill a GPU, and XLA then leaves it unfused.
        length = math.prod(terms.shape[axis] for axis in pixels)
        block = max((k for k in range(16, 257) if length % k == 0 and k < length), default=None)
        if block is None or self.partitioned:
            return [over(pixels[-1])] if len(pixels) > 1 else []

        def in_blocks(terms: jax.Array) -> jax.Array:
            before, after = terms.shape[: pixels[0]], terms.shape[pixels[-1] + 1 :]
            blocks = terms.reshape(*before, length // block, block, *after).sum(len(before) + 1)
            return blocks.reshape(*before, length // block, *[1] * (len(pixels) - 1), *after)

        return [in_blocks]
