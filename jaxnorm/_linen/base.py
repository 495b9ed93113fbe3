"""What the linen modules have in common.

Helpers are free functions, since every method of a module is a row in `tabulate`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import flax.linen as nn
import jax
from flax import errors

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._layers import norm
from jaxnorm._layers.settings import NormOptions


class Extras(NormOptions, nn.Module, kw_only=True):
    """Gives a module our options as keyword-only attributes."""


def error_context(module: nn.Module) -> AbstractContextManager[None]:
    path = "/".join(module.path)
    return checks.error_context(type(module).__name__ + (f" at {path}" if path else ""))


@contextmanager
def storing(*advice: str) -> Iterator[None]:
    """Adds the fix to Flax's error for statistics that are not mutable."""
    try:
        yield
    except errors.ModifyScopeVariableError as error:
        train = "To train, pass mutable=['batch_stats'] to apply."
        error.add_note(" ".join((train, "To evaluate, pass use_running_average=True.", *advice)))
        raise


def scale_and_bias(module: nn.Module, shape: Shape) -> tuple[jax.Array | None, jax.Array | None]:
    def offset_init(*args: object) -> jax.Array:
        # `with_partitioning` wraps the array in metadata, which is a pytree.
        return jax.tree.map(norm.initial_offset, module.scale_init(*args))

    scale = bias = None
    if module.use_scale:
        init = offset_init if module.zero_centered_scale else module.scale_init
        scale = module.param("scale", init, shape, module.param_dtype)
    if getattr(module, "use_bias", False):
        bias = module.param("bias", module.bias_init, shape, module.param_dtype)
    return scale, bias
