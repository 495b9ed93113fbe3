"""Merges adjacent axes of x that play the same part, as TFLite compares up to rank 4 only."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax

from jaxnorm._maths.problem import Arrays, Pass


def with_merged_axes(
    run: Callable[[Pass, Arrays], Arrays], request: Pass, arrays: Arrays, results: Arrays
) -> Arrays:
    """`run(request, arrays)` at a lower rank. `results` has the types that it must return."""
    shapes = [array.shape for array in jax.tree.leaves(arrays) if array.ndim]

    def role(axis: int) -> tuple[bool, ...]:
        """Whether the axis is reduced, and which arrays are broadcast along it."""
        return axis in request.problem.axes, *(shape[axis] == 1 for shape in shapes)

    runs = [list(axes) for _, axes in itertools.groupby(range(-arrays.x.ndim, 0), role)]

    def merged(array: jax.Array) -> jax.Array:
        if not array.ndim:
            return array
        return array.reshape([math.prod(array.shape[axis] for axis in axes) for axes in runs])

    reduced = (i for i, axes in enumerate(runs, -len(runs)) if axes[0] in request.problem.axes)
    problem = dataclasses.replace(request.problem, axes=tuple(reduced))
    found = run(dataclasses.replace(request, problem=problem), jax.tree.map(merged, arrays))
    return jax.tree.map(lambda array, kind: array.reshape(kind.shape), found, results)
