"""The buffers that a kernel is given, and which phases they call for.

Both directions have the same three phases. Reduce: take sums over each statistic's elements.
Finalize: turn those into the statistic. Apply: write y or dx, element by element. A variant leaves
out the phases that it does not need.
"""

import dataclasses
from collections.abc import Callable

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes, memory
from jaxnorm._backends.numba.kernels.memory import Buffer, Count
from jaxnorm._backends.numba.kernels.staging import DOUBLE, IRValue
from jaxnorm._backends.numba.sizes import Variant
from jaxnorm._maths.problem import Arrays, Origin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelArgs:
    """The arguments of one call. The records hold a `Buffer` for each array that is present."""

    inputs: Arrays
    results: Arrays
    scratch: Buffer | None
    """Partial sums, where several tasks reduce one statistic."""
    origins: Origin
    """What a second attempt at each statistic should measure from."""
    nontemporal: IRValue
    """Whether stores of arrays as large as x should bypass the cache."""
    variant: Variant = dataclasses.field(metadata={"static": True})

    @property
    def compute(self) -> ir.Type:
        return memory.STORAGE[self.variant.problem.compute_dtype.name]

    @property
    def computes_statistics(self) -> bool:
        return self.results.statistics is not None

    @property
    def summed(self) -> ir.Type:
        """What a block's sums are taken in. For the moments it is wider than x, if anything is."""
        widens = self.computes_statistics and self.variant.measured_dtype == "float32"
        return DOUBLE if widens else self.compute

    @property
    def applies_in_reduce(self) -> bool:
        """With fixed statistics dx needs no sums, so the sweep that takes them writes it too."""
        return self.variant.problem.fixed and self.variant.reduces

    @property
    def has_apply_phase(self) -> bool:
        return not self.applies_in_reduce and any(
            (self.results.y, self.results.dx, self.results.dresidual)
        )

    def load[Tree](self, buffers: Tree, at: IRValue, count: Count) -> Tree:
        """Reads each buffer of a tree, in the compute dtype."""

        def load(buffer: Buffer) -> IRValue:
            value = buffer.load(at, count)
            return value if buffer.dtype == "bool" else lanes.convert(value, self.compute)

        return each_buffer(load, buffers)


def each_buffer[Tree](function: Callable[[Buffer], object], buffers: Tree) -> Tree:
    return jax.tree.map(function, buffers, is_leaf=lambda node: isinstance(node, Buffer))


def store(buffers: object, at: IRValue, count: Count, values: object) -> None:
    """Stores those of the values that have a buffer."""

    def store(buffer: Buffer | None, value: IRValue) -> None:
        if buffer is not None:
            buffer.store(at, count, value)

    jax.tree.map(store, buffers, values, is_leaf=lambda node: isinstance(node, Buffer | None))
