"""`fuse` itself: traces a function, and runs what the rewriter makes of it."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import checks, omissions
from jaxnorm._functions import marks
from jaxnorm._maths.problem import Implementation
from jaxnorm._tools.fuse.rewrite import Findings, Rewriter

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, flax.__file__))
_TRACED = object()
"""Stands for a result that the jaxpr computes."""


def fuse[**Arguments, Result](
    function: Callable[Arguments, Result], *, implementation: Implementation | None = None
) -> Callable[Arguments, Result]:
    """The same function, with every norm in it run as jaxnorm's and fused with its neighbours.

    It finds batch, layer, RMS, group and instance norm in the function's jaxpr, whichever library
    they come from and however they are written. Each takes in the add before it, or the add and the
    activation after it. The result equals the function in exact arithmetic, and so do its
    derivatives. `which_implementation` tells what was fused, and what was left and why.

    Wrap the forward function, and then differentiate, `jit` and shard as before.

    Args:
        function: Any function that `jax.jit` could trace. No argument has to be marked as static:
            NumPy's floating arrays become JAX's, and all else is passed as it is.
            For NNX modules, use `jaxnorm.nnx.fuse`.
        implementation: As for `batch_norm`. A call of jaxnorm's that names one keeps it.

    Example:
        >>> def by_hand(x):
        ...     return (x - x.mean()) / jnp.sqrt((x * x).mean() - x.mean() ** 2 + 1e-6)
        >>> with jnp.printoptions(precision=3):
        ...     print(fuse(by_hand)(jnp.array([40000.0, 40001.0, 40002.0, 40003.0])))
        [-1.342 -0.447  0.447  1.342]
    """
    check(function, implementation)
    rewriter = Rewriter()

    @functools.wraps(function, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with using(implementation):
            return run(rewriter, function, *args, **kwargs)

    return fused


def check(function: object, implementation: Implementation | None) -> None:
    with checks.error_context("fuse"):
        checks.implementation(implementation)
        if not callable(function):
            raise checks.InputTypeError(
                f"function must be callable, but is {type(function).__name__}. Pass the forward "
                "function, such as model.apply, and not its result."
            )


def using(implementation: Implementation | None) -> contextlib.AbstractContextManager[object]:
    """As `use_implementation`, but None keeps the choice that is in force."""
    return checks.default_implementation(checks.implementation(implementation))


def _on_device(argument: object) -> object:
    """NumPy would compute `x * x` or `x.mean()` itself, and the jaxpr would not show it."""

    def is_data(leaf: object) -> bool:
        return isinstance(leaf, np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)

    if not any(map(is_data, jax.tree.leaves(argument))):
        return argument
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_data(leaf) else leaf, argument)


def run[Result](
    rewriter: Rewriter, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """The function's arrays are constants of its trace, and results that are no arrays pass by."""
    leaves: list[Any] = []
    trees = []
    named = {name: _on_device(value) for name, value in kwargs.items()}
    function = functools.partial(function, *map(_on_device, args), **named)

    def traced() -> list[jax.Array]:
        found, tree = jax.tree.flatten(function())
        trees.append(tree)
        leaves.extend(_TRACED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in found)
        return [leaf for leaf in found if isinstance(leaf, jax.core.Tracer)]

    try:
        with marks.marking(True), jax.disable_jit(False):
            jaxpr = jax.make_jaxpr(traced)()
    except flax.errors.TraceContextError as error:
        error.add_note(
            "fuse: the function changes an NNX module. Use jaxnorm.nnx.fuse, and pass the module "
            "as an argument rather than in a closure or a partial."
        )
        raise
    results = iter(rewriter.run(jaxpr, (), findings := Findings()))
    omissions.report(findings.omissions)
    if not findings.norms:
        left = "".join(f" {omission.reason}." for omission in findings.omissions[:1])
        warnings.warn(
            f"fuse: no norm was found.{left} Wrap the forward function rather than its gradient, "
            "as in jax.grad(jaxnorm.fuse(loss)).",
            skip_file_prefixes=_LIBRARIES,
        )
    filled = [next(results) if leaf is _TRACED else leaf for leaf in leaves]
    return jax.tree.unflatten(trees[0], filled)
