"""Finds the parameters to rescale so that one array is rescaled by channel, and nothing else is.

It walks back through the graph, from that array to the model's inputs, along linear operations.
"""

import itertools
import math
import operator
from collections.abc import Container
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnorm._common.graph import Node


class NotFoldable(Exception):
    """Says why a norm cannot be folded."""


class Rescaling(NamedTuple):
    """How to multiply an array by one factor for each channel."""

    channels: np.ndarray
    """For each element, the index of its factor. It has the array's rank, and broadcasts to it."""
    limit: float = math.inf
    """The largest value that fits every dtype on the way."""


def find_rescalings(node: Node, wanted: Rescaling, free: Container[Node]) -> dict[Node, Rescaling]:
    """Which of the `free` inputs to rescale, and how, so that `node` is rescaled as wanted."""
    if node.uses > 1:
        kind = "the result of " + node.primitive if node.primitive else "an array"
        raise NotFoldable(f"{kind} before it is also used elsewhere")
    dtype = node.aval.dtype
    # A cast to integers or to 8 bits is quantization, whose result depends on the scale.
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise NotFoldable(f"its input passes through {dtype}")
    channels, limit = wanted.channels, min(wanted.limit, float(jnp.finfo(dtype).max))

    def through(operand: Node) -> dict[Node, Rescaling]:
        return find_rescalings(operand, Rescaling(_same_axes(channels, operand), limit), free)

    if node.primitive is None:
        if node not in free:
            raise NotFoldable("its input does not come from a parameter of one layer alone")
        return {node: Rescaling(channels, limit)}
    if node.primitive in ("add", "sub"):
        if any(term.aval.ndim == 0 for term in node.operands):
            raise NotFoldable("a scalar is added before it")
        return through(node.operands[0]) | through(node.operands[1])
    if node.primitive == "mul":
        try:
            return through(node.operands[0])
        except NotFoldable:
            return through(node.operands[1])
    operand, channels = _step_back(node, channels)
    return find_rescalings(operand, Rescaling(channels, limit), free)


def _move_axes(channels: np.ndarray, operand: Node, axes: dict[int, int]) -> np.ndarray:
    """The operand's channels, where `axes` maps the result's axes to the operand's."""
    varying = [axis for axis, size in enumerate(channels.shape) if size != 1]
    shape = operand.aval.shape
    if not all(axis in axes and shape[axes[axis]] == channels.shape[axis] for axis in varying):
        raise NotFoldable("its channels are not the output features of the layer before it")
    padded = channels.squeeze()[(..., *[None] * (len(shape) - len(varying)))]
    return np.moveaxis(padded, range(len(varying)), [axes[axis] for axis in varying])


def _same_axes(channels: np.ndarray, operand: Node) -> np.ndarray:
    """For the operand of an element-wise operation, which must span the channels too."""
    return _move_axes(channels, operand, {axis: axis for axis in range(operand.aval.ndim)})


def _step_back(node: Node, channels: np.ndarray) -> tuple[Node, np.ndarray]:
    """The one operand to rescale in the place of the result, and its channels."""
    operand, params = node.operands[0] if node.operands else node, node.params
    match node.primitive:
        case "convert_element_type":
            return operand, channels
        case "reshape" | "squeeze" if node.primitive == "squeeze" or not params["dimensions"]:
            return operand, _undo_reshape(channels, node.aval.shape, operand.aval.shape)
        case "rev":
            return operand, np.flip(channels, params["dimensions"])
        case "transpose":
            axes = dict(enumerate(params["permutation"]))
        case "broadcast_in_dim":
            axes = {axis: source for source, axis in enumerate(params["broadcast_dimensions"])}
        case "conv_general_dilated":
            operand, numbers = node.operands[1], params["dimension_numbers"]
            axes = {numbers.out_spec[1]: numbers.rhs_spec[0]}
        case "dot_general":
            operand, axes = _dot_operand(node, channels)
        case _:
            raise NotFoldable(f"its input comes from {node.primitive}, not from a kernel")
    return operand, _move_axes(channels, operand, axes)


def _dot_operand(node: Node, channels: np.ndarray) -> tuple[Node, dict[int, int]]:
    """The operand that the channels come from, and the map from the result's axes to its own.

    The result of `dot_general` has the batch axes, then the left operand's, then the right one's.
    """
    contracted, batch = node.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(operand.aval.ndim) if axis not in (*summed, *shared)]
        for operand, summed, shared in zip(node.operands, contracted, batch, strict=True)
    )
    start = len(batch[0]) + len(left)
    if math.prod(channels.shape[len(batch[0]) : start]) > 1:
        return node.operands[0], dict(enumerate((*batch[0], *left)))
    return node.operands[1], dict(enumerate(batch[1])) | dict(enumerate(right, start))


def _undo_reshape(
    channels: np.ndarray, shape: tuple[int, ...], source: tuple[int, ...]
) -> np.ndarray:
    """The channels of an array of shape `source` that was reshaped to `shape`.

    The axes along which they vary must come from whole axes of the source.
    """
    varying = [axis for axis, size in enumerate(channels.shape) if size != 1]
    if not varying:
        return channels.reshape((1,) * len(source))
    first, end = varying[0], varying[-1] + 1
    edges = list(itertools.accumulate(source, operator.mul, initial=1))
    wanted = math.prod(shape[:first]), math.prod(shape[:end])
    if not set(wanted) <= set(edges):
        raise NotFoldable("a reshape before it mixes its channels with other axes")
    start, stop = map(edges.index, wanted)
    run = np.broadcast_to(channels.reshape(channels.shape[first:end]), shape[first:end])
    return run.reshape((1,) * start + source[start:stop] + (1,) * (len(source) - stop))
