"""A model's variables by path. Each is an array, or a pytree that wraps one in metadata."""

from collections.abc import Mapping

import jax
import numpy as np
from flax.typing import PathParts

type Path = PathParts
type Leaf = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def name(path: Path) -> str:
    return "/".join(map(str, path)) or "(model)"


def is_abstract(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def arrays_in(variables: Mapping[Path, object]) -> dict[Path, Leaf]:
    """The array of each variable that holds exactly one."""
    held = {path: jax.tree.leaves(variable) for path, variable in variables.items()}
    return {
        path: leaves[0]
        for path, leaves in held.items()
        if len(leaves) == 1 and isinstance(leaves[0], Leaf.__value__)
    }


def with_arrays[Variable](
    variables: dict[Path, Variable], arrays: Mapping[Path, Leaf]
) -> dict[Path, Variable]:
    """The variables with these arrays in the place of the old ones, and the same metadata."""
    return variables | {
        path: jax.tree.unflatten(jax.tree.structure(variables[path]), [array])
        for path, array in arrays.items()
    }
