"""Asking which implementation a call gets."""

from collections.abc import Callable

import jax
import numpy as np

from jaxnorm._common import omissions
from jaxnorm._dispatch import choice, transforms
from jaxnorm._dispatch.choice import Choice


def which_implementation(
    function: Callable[..., object], /, *args: object, **kwargs: object
) -> list[Choice]:
    """The implementation of each distinct pass in `function(*args, **kwargs)`, and the reason.

    The function may be one of jaxnorm's, a model's `apply` or a whole training step. It is lowered
    as `jax.jit` would lower it, and not run. Arrays and `jax.ShapeDtypeStruct`s among the arguments
    are traced, and all else is static. Forward-mode and higher derivatives always run on XLA, and
    are not listed. Under `fuse`, a layer's name tells what was fused into it, and what was left
    as it is comes first, with the reason.

    Example:
        >>> import jaxnorm
        >>> with jax.default_device("cpu"):
        ...     print(*which_implementation(jaxnorm.layer_norm, np.ones((2, 8), "float32")))
        layer_norm forward on float32[2, 8]: xla (x is small, and XLA fuses it with its neighbours)
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    traced = [index for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)]

    def flat(*leaves: object) -> object:
        args, kwargs = jax.tree.unflatten(tree, leaves)
        return function(*args, **kwargs)

    with choice.recording(record := choice.Record()), omissions.collected() as omitted:
        jax.jit(transforms.partial(flat, leaves, traced)).lower(
            *(leaves[index] for index in traced)
        )
    left = (Choice(o.what, "forward", o.shape, o.dtype, "autodiff", o.reason) for o in omitted)
    return [*dict.fromkeys(left), *record.choices]
