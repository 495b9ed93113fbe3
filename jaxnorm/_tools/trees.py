"""A model's variables by path, where each is an array or a box of metadata around one."""

from typing import Any, TypeAlias

import jax
import numpy as np

Path: TypeAlias = tuple[Any, ...]
Leaves: TypeAlias = dict[Path, Any]


def name(path: Path) -> str:
    return "/".join(map(str, path)) or "(model)"


def arrays_in(variables: Leaves) -> Leaves:
    """The array of each variable that holds just one."""
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    held = {path: jax.tree.leaves(variable) for path, variable in variables.items()}
    return {
        path: leaves[0]
        for path, leaves in held.items()
        if len(leaves) == 1 and isinstance(leaves[0], kinds)
    }


def with_arrays(variables: Leaves, arrays: Leaves) -> Leaves:
    """The variables, with these arrays in new boxes like the old."""
    return variables | {
        path: jax.tree.unflatten(jax.tree.structure(variables[path]), [array])
        for path, array in arrays.items()
    }
