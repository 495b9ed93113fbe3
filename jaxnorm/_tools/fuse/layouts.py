"""Tracks which element of one array each element of another holds, whatever the two are shaped as.

A layout gives the strides of a view, as in NumPy. It lists runs of the view's flat index, major
first. For a source of shape (2, 3):

    the source, or any reshape of it      ((6, 1),)
    its transpose                         ((3, 1), (2, 3))
    its broadcast to (2, 5, 3)            ((2, 3), (5, 0), (3, 1))

Runs are merged wherever they can be, so equal views have equal layouts.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxnorm._common.checks import Shape
from jaxnorm._common.graph import Node


class Inexpressible(Exception):
    """A value cannot be written in terms of x and its statistics."""


class Run(NamedTuple):
    size: int
    stride: int
    """In the source's flat index. It is 0 where the view repeats an element."""


type Layout = tuple[Run, ...]


def merge(runs: Iterable[Run]) -> Layout:
    merged: list[Run] = []
    for size, stride in runs:
        if size > 1 and merged and merged[-1].stride == size * stride:
            merged[-1] = Run(merged[-1].size * size, stride)
        elif size > 1:
            merged.append(Run(size, stride))
    return tuple(merged)


def identity(size: int) -> Layout:
    return merge([Run(size, 1)])


def covered(runs: Iterable[Run]) -> Layout:
    """The part of the source that these runs span, in the source's order."""
    return merge(sorted((run for run in runs if run.stride), key=lambda run: -run.stride))


def split(layout: Layout, shape: Sequence[int]) -> list[Layout]:
    """The runs of each axis of a view with this shape."""
    remaining, axes = list(layout), []
    for length in reversed(shape):
        runs: list[Run] = []
        while length > 1:
            size, stride = remaining.pop()
            taken = min(size, length)
            if max(size, length) % taken:
                raise Inexpressible
            if taken < size:
                remaining.append(Run(size // taken, stride * taken))
            runs.insert(0, Run(taken, stride))
            length //= taken
        axes.append(tuple(runs))
    return axes[::-1]


def transpose(layout: Layout, shape: Sequence[int], order: Sequence[int]) -> Layout:
    axes = split(layout, shape)
    return merge(run for axis in order for run in axes[axis])


def carry(layout: Layout, operand: Node, result: Node) -> Layout:
    """An operand's layout after a rearrangement, or after an operation's implicit broadcast."""
    before, after, params = operand.aval.shape, result.aval.shape, result.params
    order = params.get("permutation") or (result.primitive == "reshape" and params["dimensions"])
    if order:
        return transpose(layout, before, order)
    if operand.aval.size == result.aval.size:
        return layout
    places = params.get("broadcast_dimensions", range(len(before)))
    own = dict(zip(places, split(layout, before), strict=True))
    return merge(run for axis, size in enumerate(after) for run in own.get(axis) or [Run(size, 0)])


def reduce(layout: Layout, shape: Shape, axes: Sequence[int]) -> tuple[Layout, Layout]:
    """The layout that is left after a sum over these axes, and the runs that are summed."""
    runs = list(enumerate(split(layout, shape)))
    kept = merge(run for axis, own in runs if axis not in axes for run in own)
    return kept, tuple(run for axis, own in runs if axis in axes for run in own)


def refine(shape: Shape, layouts: Iterable[Layout]) -> Shape:
    """The shape with its axes split, until each lies within one run of every layout."""
    edges = {
        math.prod(run.size for run in layout[start:])
        for layout in layouts
        for start in range(len(layout))
    }
    refined: list[int] = []
    for axis, size in enumerate(shape):
        low = math.prod(shape[axis + 1 :])
        cuts = [low * size, *sorted((e for e in edges if low < e < low * size), reverse=True), low]
        if any(major % minor for major, minor in itertools.pairwise(cuts)):
            raise Inexpressible
        refined += (major // minor for major, minor in itertools.pairwise(cuts))
    return tuple(refined)


def per_axis(layout: Layout, shape: Shape) -> Layout:
    """One run for each axis of a shape from `refine`."""
    return tuple(runs[0] if runs else Run(1, 0) for runs in split(layout, shape))
