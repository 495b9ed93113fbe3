"""Many arrays of many dtypes, held on the host as one float64 vector."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

Vector = NDArray[np.float64]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The name and type of one real array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    weak: bool = False
    sharding: jax.sharding.Sharding | None = None

    def place(self, values: Vector, wide: bool) -> jax.typing.ArrayLike:
        """Make the array that the user would pass or, if `wide`, a float64 copy for the CPU."""
        array = values.reshape(self.shape).astype(np.float64 if wide else self.dtype, copy=False)
        if self.weak:
            return array.item()
        if self.sharding is None or (
            wide and not self.sharding.device_set <= {*jax.devices("cpu")}
        ):
            return array
        return jax.device_put(array, self.sharding)


class VectorLayout:
    """Where each leaf lies in the vector. A `range` of leaf numbers selects part of it."""

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self.leaves = tuple(leaves)
        self.all = range(len(self.leaves))
        self._offsets = [0, *itertools.accumulate(math.prod(leaf.shape) for leaf in self.leaves)]
        self.size = self._offsets[-1]

    def __getitem__(self, part: range) -> "VectorLayout":
        return VectorLayout(self.leaves[part.start : part.stop])

    def entries(self, part: range) -> slice:
        return slice(self._offsets[part.start], self._offsets[part.stop])

    def each(self) -> dict[str, range]:
        """Every leaf as a part of its own, by name."""
        return {leaf.name: range(number, number + 1) for number, leaf in enumerate(self.leaves)}

    def split(self, vector: NDArray) -> list[NDArray]:
        return [vector[start:stop] for start, stop in itertools.pairwise(self._offsets)]

    def map(self, function: Callable[[Leaf, Vector], ArrayLike], vector: Vector) -> Vector:
        """Apply `function` to each leaf's values. A scalar result fills the leaf."""
        result = np.empty(self.size)
        for leaf, values, out in zip(
            self.leaves, self.split(vector), self.split(result), strict=True
        ):
            out[:] = function(leaf, values)
        return result

    def round(self, vector: Vector) -> Vector:
        """The nearest vector that the leaves' dtypes can hold."""
        return self.map(lambda leaf, values: values.astype(leaf.dtype), vector)

    def largest(self, vector: Vector) -> Vector:
        """For each entry, the largest finite magnitude in its leaf."""
        return self.map(lambda _, values: magnitude(values).max(), vector)

    def locate(self, entry: int) -> tuple[str, tuple[int, ...]]:
        """The leaf's name and the index within it."""
        number = int(np.searchsorted(self._offsets, entry, side="right")) - 1
        leaf = self.leaves[number]
        return leaf.name, tuple(
            map(int, np.unravel_index(entry - self._offsets[number], leaf.shape))
        )


def join(arrays: Iterable[ArrayLike]) -> Vector:
    return np.concatenate([np.asarray(array).ravel() for array in arrays], dtype=np.float64)


def magnitude(vector: Vector) -> Vector:
    """Absolute values, with 0 for those that are not finite."""
    return np.where(np.isfinite(vector), np.abs(vector), 0.0)


def norm(vector: Vector) -> float:
    """The Euclidean norm, safe from overflow and underflow."""
    largest = np.abs(vector).max()
    return float(largest * np.linalg.norm(vector / largest) if 0 < largest < np.inf else largest)


def epsilon(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps)


def coarsest(dtypes: Iterable[np.dtype]) -> np.dtype:
    return max(dtypes, key=epsilon)
