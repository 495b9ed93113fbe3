"""What the linen modules have in common.

Helpers are free functions, since every method of a module is a row in `tabulate`.
"""

from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._functions.activation import ActivationLike
from jaxnorm._layers import norm as common
from jaxnorm._maths.problem import Implementation


class Extras(nn.Module, kw_only=True):
    """The attributes that every normalization of activations adds to Flax's."""

    activation: ActivationLike = None
    zero_centered_scale: bool = False
    implementation: Implementation | None = None


def error_context(module: nn.Module) -> AbstractContextManager[None]:
    path = "/".join(module.path)
    return checks.error_context(type(module).__name__ + (f" at {path}" if path else ""))


def scale_and_bias(module: Any, shape: Shape) -> dict[str, Any]:
    def offset_init(*args: object) -> object:
        # Partitioning puts the array in a box.
        return jax.tree.map(common.initial_offset, module.scale_init(*args))

    scale = bias = None
    if module.use_scale:
        init = offset_init if module.zero_centered_scale else module.scale_init
        scale = module.param("scale", init, shape, module.param_dtype)
    if getattr(module, "use_bias", False):
        bias = module.param("bias", module.bias_init, shape, module.param_dtype)
    return {"scale": scale, "bias": bias}
