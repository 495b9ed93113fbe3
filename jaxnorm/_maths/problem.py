"""A description that fits every normalization, and the records that hold its arrays.

Every array in these records has the rank of `x` and broadcasts against it, but for `epsilon`, a
scalar. A field is `None` where the array is absent.
"""

import dataclasses
from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from jaxnorm._maths.activations import Activation
from jaxnorm._maths.namespace import Operand

type Implementation = Literal["xla", "numba", "mosaic", "autodiff"]

type Denominator = Literal["variance", "mean_square", "norm", "std"]
"""What x is divided by: sqrt(var + eps), sqrt(mean(x^2) + eps), max(|x|, eps) or a given std."""


class Devices(NamedTuple):
    """The mapped axes over which statistics are pooled."""

    names: tuple[Hashable, ...]
    groups: tuple[tuple[int, ...], ...] | None


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about one call that is known at trace time."""

    layer: str
    axes: tuple[int, ...]
    """The reduced axes, counted from the end, so that `vmap` only has to add a leading axis."""
    denominator: Denominator
    compute_dtype: np.dtype
    output_dtype: np.dtype | None
    """`None` where only the statistics are wanted."""
    returns_moments: bool = False
    """Whether the caller wants the `ShiftedMoments`."""
    fixed: bool = False
    """Whether the statistics are given and independent of x, as in inference."""
    full_range: bool = True
    """Whether tiny variances must be right. False where epsilon is known to outweigh them."""
    devices: Devices | None = None
    activation: Activation | None = None
    implementation: Implementation | None = None

    @property
    def centered(self) -> bool:
        return self.denominator in ("variance", "std")


class Origin(NamedTuple):
    """What a sweep for the moments measures from: it sums x - pivot, and that over the prescale."""

    pivot: Operand = None
    inverse_prescale: Operand = None


class ShiftedMoments(NamedTuple):
    """The moments of x, in a form that neither rounds away the mean nor overflows.

    The mean is `pivot + shift`. The variance, or the mean square, is `scaled_var * prescale**2`.
    Only `shift` and `scaled_var` carry derivatives, as any pivot and prescale would do.
    """

    pivot: Operand = None
    shift: Operand = None
    prescale: Operand = None
    scaled_var: Operand = None
    count: Operand = None


class GivenStatistics(NamedTuple):
    """Statistics that the caller supplies: a mean, and a variance or a standard deviation."""

    mean: Operand = None
    var: Operand = None
    std: Operand = None


class SavedStatistics(NamedTuple):
    """What turns x into xhat, and so what the backward pass keeps beside x.

    xhat = ((x * downscale - pivot) - shift) * rstd
    """

    pivot: Operand = None
    shift: Operand = None
    rstd: Operand = None
    """One over the denominator of `x * downscale`."""
    element_weight: Operand = None
    """The derivative of the squared denominator by the sum of squares.

    That is 1 / n for a variance. For an L2 norm it is 1, or 0 where epsilon is the larger.
    """
    downscale: Operand = None
    """For an L2 norm only: 1, or a small power of two where 1 / norm would underflow."""


class Sums(NamedTuple):
    """The two reductions that dx needs."""

    sum_g: Operand = None
    sum_g_xhat: Operand = None


class DxCoefficients(NamedTuple):
    """The part of dx that comes through the statistics is `offset + slope * xhat`."""

    offset: Operand = None
    slope: Operand = None


class Arrays(NamedTuple):
    """The operands or the results of a pass. A back end is given some and asked for others."""

    x: Operand = None
    pre_residual: Operand = None
    """Added to x before it is normalized, as in `add_layer_norm`."""
    scale: Operand = None
    bias: Operand = None
    residual: Operand = None
    """Added after x is normalized."""
    mask: Operand = None
    epsilon: Operand = None
    given: GivenStatistics | None = None
    origin: Origin | None = None
    moments: ShiftedMoments | None = None
    statistics: SavedStatistics | None = None
    y: Operand = None
    x_plus_residual: Operand = None
    """x + pre_residual."""

    dy: Operand = None
    d_x_plus_residual: Operand = None
    dx_coefficients: DxCoefficients | None = None
    """As far as they are known. A pass is given the terms from the cotangents of the moments."""
    sums: Sums | None = None
    dx: Operand = None
    dscale: Operand = None
    dbias: Operand = None
    dresidual: Operand = None


type Result = Literal[
    "y", "x_plus_residual", "moments", "statistics", "sums", "dx", "dscale", "dbias", "dresidual"
]
"""The fields of `Arrays` that a back end can be asked for."""


@dataclasses.dataclass(frozen=True)
class Pass:
    """A request to a back end: the fields of `Arrays` to compute."""

    problem: Problem
    direction: Literal["forward", "backward"]
    wanted: tuple[Result, ...]
    linear: bool = False
    """Whether this is one of the two linear maps that higher derivatives are made of."""

    def __repr__(self) -> str:
        return f"{self.problem.layer}.{self.direction}"

    def wanting(self, name: Result) -> "Pass":
        """The same request, and one more result."""
        return dataclasses.replace(self, wanted=tuple(dict.fromkeys((*self.wanted, name))))

    def select(self, results: Arrays) -> Arrays:
        return Arrays(**{name: getattr(results, name) for name in self.wanted})
