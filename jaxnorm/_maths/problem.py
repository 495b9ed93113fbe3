"""The one problem that every normalization is, and the records of its arrays.

Every array in these records has the rank of `x` and broadcasts against it, but for `epsilon`, a
scalar. A field is `None` where the array is absent.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxnorm._maths.activations import Activation

Value: TypeAlias = Any
"""A JAX array, or a kernel's stand-in for one."""

Implementation: TypeAlias = Literal["xla", "numba", "mosaic", "autodiff"]

Spread: TypeAlias = Literal["variance", "mean_square", "norm", "std"]
"""What x is divided by: sqrt(var + eps), sqrt(mean(x^2) + eps), max(|x|, eps) or a given std."""


class Devices(NamedTuple):
    """The mapped axes over which statistics are pooled."""

    names: tuple[Hashable, ...]
    groups: tuple[tuple[int, ...], ...] | None


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is static about one call."""

    layer: str
    axes: tuple[int, ...]
    """The reduced axes, counted from the end, so that `vmap` only has to add a leading axis."""
    spread: Spread
    compute_dtype: np.dtype
    output_dtype: np.dtype | None
    """`None` where only the statistics are wanted."""
    summarize: bool = False
    """Whether the caller wants the `Summary`."""
    fixed: bool = False
    """Whether the statistics are given and independent of x, as in inference."""
    full_range: bool = True
    """Whether variances of any size matter. If not, epsilon hides those that are tiny."""
    devices: Devices | None = None
    activation: Activation | None = None
    implementation: Implementation | None = None

    @property
    def centered(self) -> bool:
        return self.spread in ("variance", "std")


class Summary(NamedTuple):
    """The moments of x, in a form that neither rounds away the mean nor overflows.

    The mean is `pivot + shift`, and the variance (or mean square) is `var * unit**2`. Only `shift`
    and `var` carry derivatives: any pivot and unit would do.
    """

    pivot: Value = None
    shift: Value = None
    unit: Value = None
    var: Value = None
    count: Value = None


class Statistics(NamedTuple):
    """What standardizes x, and all that the backward pass keeps beside x."""

    pivot: Value = None
    shift: Value = None
    rstd: Value = None
    weight: Value = None
    """The share of one element in its statistic."""
    prescale: Value = None
    """For a norm, whose inverse may be too small for the dtype: that is `prescale * rstd`."""


class Sums(NamedTuple):
    """The two reductions of the backward pass: sum(g) and sum(g * xhat)."""

    plain: Value = None
    weighted: Value = None


class Line(NamedTuple):
    """The part of dx that comes through the statistics: `offset + slope * xhat`."""

    offset: Value = None
    slope: Value = None


class Arrays(NamedTuple):
    """The operands or the results of a pass. A back end is given some and asked for others."""

    x: Value = None
    skip: Value = None
    """Added to x before it is normalized."""
    scale: Value = None
    bias: Value = None
    residual: Value = None
    """Added after it is normalized."""
    mask: Value = None
    epsilon: Value = None
    summary: Value = None
    statistics: Value = None
    y: Value = None
    total: Value = None
    """x + skip."""

    dy: Value = None
    dtotal: Value = None
    line: Value = None
    """What the cotangents of the returned moments add to dx."""
    sums: Value = None
    dx: Value = None
    dscale: Value = None
    dbias: Value = None
    dresidual: Value = None


@dataclasses.dataclass(frozen=True)
class Pass:
    """A request to a back end: the fields of `Arrays` to compute."""

    problem: Problem
    direction: Literal["forward", "backward"]
    wanted: tuple[str, ...]

    def __repr__(self) -> str:
        return f"{self.problem.layer}.{self.direction}"

    def select(self, results: Arrays) -> Arrays:
        return Arrays(**{name: getattr(results, name) for name in self.wanted})
