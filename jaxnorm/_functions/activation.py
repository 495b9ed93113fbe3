"""The `activation` argument."""

import numbers
from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxnorm._common.checks import InputError
from jaxnorm._maths.activations import DEFAULT_PARAMETERS, FORMULAS, Activation

ActivationLike: TypeAlias = str | tuple[str, float] | Callable[[jax.Array], jax.Array] | None


def parse(value: object) -> tuple[Activation | None, Callable[[jax.Array], jax.Array] | None]:
    """Splits the argument into an activation to fuse and a function to apply afterwards."""
    if value is None:
        return None, None
    if callable(value):
        name = next((name for name in FORMULAS if getattr(jax.nn, name) is value), None)
        return (None, value) if name is None else parse(name)
    match value:
        case "swish":
            return parse("silu")
        case str(name) if name in FORMULAS:
            return Activation(name, DEFAULT_PARAMETERS.get(name, 0.0)), None
        case (str(name), numbers.Real() as parameter) if name in DEFAULT_PARAMETERS:
            return Activation(name, float(parameter)), None
    raise InputError(
        f"activation must be one of {', '.join(FORMULAS)}; a pair such as ('leaky_relu', 0.2) or "
        f"('elu', 0.5); or a function. It is {value!r}."
    )
