"""The `activation` argument."""

import functools
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxnorm._common.checks import InputError
from jaxnorm._common.graph import REARRANGEMENTS
from jaxnorm._functions import chain, purity
from jaxnorm._maths.activations import DEFAULT_PARAMETERS, FORMULAS, Activation

type ActivationLike = str | tuple[str, float] | Callable[[jax.Array], jax.Array] | None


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


class Reading(NamedTuple):
    """What tracing tells about a function."""

    activation: Activation | None = None
    """The same function for the kernels, if they can run it."""
    is_elementwise: bool = False


def read(function: Callable[[jax.Array], jax.Array], z: jax.core.ShapedArray) -> Reading:
    """Traces the function on an array of this type, unless that might have side effects."""
    if purity.belongs_to_jax(function):
        return _read_once(function, z)
    return _read(function, z) if purity.is_pure(function) else Reading()


def _read(function: Callable[[jax.Array], jax.Array], z: jax.core.ShapedArray) -> Reading:
    try:
        graph = chain.trace(function, z)
    except jax.errors.JAXTypeError:
        return Reading()  # It needs concrete values, which it gets outside `jit`.
    nodes = [node for step in graph.steps for node in step.results]
    is_elementwise = (
        [output.aval.shape for output in graph.outputs] == [z.shape]
        and not any(step.equation.effects for step in graph.steps)
        and all(chain.is_elementwise(node) or node.primitive in REARRANGEMENTS for node in nodes)
    )
    return Reading(chain.read(*graph.inputs, *graph.outputs), True) if is_elementwise else Reading()


_read_once = functools.lru_cache(256)(_read)
