"""`fuse` for functions of NNX modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx
from flax.nnx.transforms.general import merge_inputs, split_inputs

from jaxnorm._maths.problem import Implementation
from jaxnorm._tools.fuse import core
from jaxnorm._tools.fuse.rewrite import Rewriter

_TAG = "jaxnorm.fuse"


def fuse[**Arguments, Result](
    function: Callable[Arguments, Result], *, implementation: Implementation | None = None
) -> Callable[Arguments, Result]:
    """`jaxnorm.fuse` for a function that takes NNX modules, or for a module or its method.

    As under NNX's own transforms, what the function does to the modules among its arguments, such
    as updating running averages or drawing random numbers, is done to the caller's.

    Example:
        >>> from flax import nnx
        >>> model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> forward = fuse(lambda model, x: nnx.relu(model(x)))
        >>> y = forward(model, jnp.array([[1.0], [3.0]]))
        >>> print(model.mean[...])
        [1.]
    """
    core.check(function, implementation)
    rewriter = Rewriter()
    # A module that is called, or whose method is, has to be carried as an argument too.
    target: Callable[..., Any] = function
    bound: tuple[object, ...] = ()
    if isinstance(function, nnx.Module):
        target, bound = type(function).__call__, (function,)
    elif inspect.ismethod(function) and isinstance(function.__self__, nnx.Module):
        target, bound = function.__func__, (function.__self__,)

    pure = merge_inputs(lambda args, kwargs: target(*args, **kwargs), ctxtag=_TAG)
    lifted = split_inputs(functools.partial(core.run, rewriter, pure), ctxtag=_TAG)

    @functools.wraps(function, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with core.using(implementation):
            return lifted((*bound, *args), kwargs)

    return fused
