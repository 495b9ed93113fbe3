"""Choosing the implementation for a whole block of code."""

import contextlib
from collections.abc import Iterator

from jaxnorm._common import checks
from jaxnorm._maths.problem import Implementation


@contextlib.contextmanager
def use_implementation(name: Implementation | None) -> Iterator[None]:
    """Sets what `implementation=None` means, for all that this thread calls inside the block.

    A layer or a call that names its own implementation keeps it. A jitted function is traced once
    for each name. `@use_implementation(name)` decorates a function.

    Args:
        name: As in `batch_norm`. Under "autodiff" a jaxpr holds plain operations only, as exporters
            and FLOP counters need. None restores the automatic choice.

    Example:
        >>> import jaxnorm
        >>> with use_implementation("autodiff"):
        ...     print(*jaxnorm.which_implementation(jaxnorm.layer_norm, jnp.ones((2, 8))))
        layer_norm forward on float32[2, 8]: autodiff (asked for)
    """
    with checks.error_context("use_implementation"):
        checks.implementation(name)
    with checks.default_implementation(name):
        yield
