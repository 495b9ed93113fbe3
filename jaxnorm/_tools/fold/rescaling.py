"""Reading from a jaxpr which inputs to rescale so that one value is rescaled, and nothing else.

A rescaling is described by `channels`: integers at a value's rank, which broadcast to it and say
which factor each element gets. The walk carries them backwards through linear operations.
"""

import collections
import dataclasses
import itertools
import math
import operator
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, primitives


@dataclasses.dataclass(eq=False)
class Value:
    """An input or a constant, or else what `operation` makes of `operands`."""

    aval: Any
    operation: str | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    operands: tuple["Value", ...] = ()
    uses: int = 0


class Graph:
    """A jaxpr with `jit` and `checkpoint` inlined. All other nested code is one opaque operation.

    A `jit` named in `marks` stays whole too, and `marked` lists the operands of each call to it.
    """

    def __init__(self, jaxpr: Any, marks: Container[str]) -> None:
        self._marks = marks
        self.marked: dict[str, list[tuple[Value, ...]]] = collections.defaultdict(list)
        self.inputs = [Value(aval) for aval in jaxpr.in_avals]
        self.outputs = self._inline(jaxpr, self.inputs)

    def _inline(self, jaxpr: Any, inputs: Iterable[Value]) -> list[Value]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = {constant: Value(constant.aval) for constant in jaxpr.constvars}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Any) -> list[Value]:
            return [Value(a.aval) if isinstance(a, Literal) else values[a] for a in atoms]

        for equation in jaxpr.eqns:
            results = self._results(equation, tuple(read(equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _results(self, equation: Any, operands: tuple[Value, ...]) -> Iterable[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive is primitives.jit_p and params["name"] in self._marks:
            self.marked[params["name"]].append(operands)
        elif primitive in (primitives.jit_p, primitives.remat_p):
            return self._inline(params["jaxpr"], operands)
        elif primitive.name in ("sharding_constraint", "reshard", "copy", "name"):
            return operands
        for operand in operands:
            operand.uses += 1
        return [Value(out.aval, primitive.name, params, operands) for out in equation.outvars]


class Obstacle(Exception):
    """Why a value cannot be rescaled."""


class Rescaling(NamedTuple):
    channels: np.ndarray
    limit: float = math.inf
    """The largest value that fits every dtype on the way."""


def absorb(value: Value, wanted: Rescaling, free: Container[Value]) -> dict[Value, Rescaling]:
    """The inputs among `free` that rescale `value` as wanted, each with a rescaling of its own."""
    if value.uses > 1:
        kind = "the result of " + value.operation if value.operation else "an array"
        raise Obstacle(f"{kind} before it is also used elsewhere")
    dtype = value.aval.dtype
    # Rounding to anything narrower is quantization, which depends on the scale.
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise Obstacle(f"its input passes through {dtype}")
    channels, limit = wanted.channels, min(wanted.limit, float(jnp.finfo(dtype).max))

    def through(operand: Value) -> dict[Value, Rescaling]:
        return absorb(operand, Rescaling(_narrow(channels, operand), limit), free)

    if value.operation is None:
        if value not in free:
            raise Obstacle("its input does not come from a parameter of one layer alone")
        return {value: Rescaling(channels, limit)}
    if value.operation in ("add", "sub"):
        if any(term.aval.ndim == 0 for term in value.operands):
            raise Obstacle("a scalar is added before it")
        return through(value.operands[0]) | through(value.operands[1])
    if value.operation == "mul":
        try:
            return through(value.operands[0])
        except Obstacle:
            return through(value.operands[1])
    operand, channels = _step_back(value, channels)
    return absorb(operand, Rescaling(channels, limit), free)


def _place(channels: np.ndarray, operand: Value, axes: dict[int, int]) -> np.ndarray:
    """Moves each axis that `channels` varies along to the operand's axis that `axes` names."""
    varying = [axis for axis, size in enumerate(channels.shape) if size != 1]
    shape = operand.aval.shape
    if not all(axis in axes and shape[axes[axis]] == channels.shape[axis] for axis in varying):
        raise Obstacle("its channels are not the output features of the layer before it")
    padded = channels.squeeze()[(..., *[None] * (len(shape) - len(varying)))]
    return np.moveaxis(padded, range(len(varying)), [axes[axis] for axis in varying])


def _narrow(channels: np.ndarray, operand: Value) -> np.ndarray:
    return _place(channels, operand, {axis: axis for axis in range(operand.aval.ndim)})


def _step_back(value: Value, channels: np.ndarray) -> tuple[Value, np.ndarray]:
    operand, params = value.operands[0] if value.operands else value, value.params
    match value.operation:
        case "convert_element_type":
            return operand, channels
        case "reshape" | "squeeze" if value.operation == "squeeze" or not params["dimensions"]:
            return operand, _reshape(channels, value.aval.shape, operand.aval.shape)
        case "rev":
            return operand, np.flip(channels, params["dimensions"])
        case "transpose":
            axes = dict(enumerate(params["permutation"]))
        case "broadcast_in_dim":
            axes = {axis: source for source, axis in enumerate(params["broadcast_dimensions"])}
        case "conv_general_dilated":
            operand, numbers = value.operands[1], params["dimension_numbers"]
            axes = {numbers.out_spec[1]: numbers.rhs_spec[0]}
        case "dot_general":
            operand, axes = _dot_factor(value, channels)
        case _:
            raise Obstacle(f"its input comes from {value.operation}, not from a kernel")
    return operand, _place(channels, operand, axes)


def _dot_factor(value: Value, channels: np.ndarray) -> tuple[Value, dict[int, int]]:
    """The operand that the channels come from. The result has batch, left, then right axes."""
    contracted, batch = value.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(operand.aval.ndim) if axis not in (*summed, *shared)]
        for operand, summed, shared in zip(value.operands, contracted, batch, strict=True)
    )
    start = len(batch[0]) + len(left)
    if math.prod(channels.shape[len(batch[0]) : start]) > 1:
        return value.operands[0], dict(enumerate((*batch[0], *left)))
    return value.operands[1], dict(enumerate(batch[1])) | dict(enumerate(right, start))


def _reshape(channels: np.ndarray, shape: tuple[int, ...], source: tuple[int, ...]) -> np.ndarray:
    """Finds the run of the source's axes that holds just the run that `channels` varies along."""
    varying = [axis for axis, size in enumerate(channels.shape) if size != 1]
    if not varying:
        return channels.reshape((1,) * len(source))
    first, end = varying[0], varying[-1] + 1
    edges = list(itertools.accumulate(source, operator.mul, initial=1))
    wanted = math.prod(shape[:first]), math.prod(shape[:end])
    if not set(wanted) <= set(edges):
        raise Obstacle("a reshape before it mixes its channels with other axes")
    start, stop = map(edges.index, wanted)
    run = np.broadcast_to(channels.reshape(channels.shape[first:end]), shape[first:end])
    return run.reshape((1,) * start + source[start:stop] + (1,) * (len(source) - stop))
