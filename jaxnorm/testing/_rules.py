"""Forward and reverse rules, in a form in which either can be compared with differences.

Along a direction v the differences give J v. A forward rule gives the same vector. A reverse rule
gives u^T J for a cotangent u, so there both sides are reduced to the one number u^T J v.
"""

import abc
import dataclasses

import numpy as np

from jaxnorm.testing._differences import Slope
from jaxnorm.testing._function import Function, Mode
from jaxnorm.testing._layout import Vector, epsilon, norm
from jaxnorm.testing._rounding import Evaluation
from jaxnorm.testing._site import Site


@dataclasses.dataclass(frozen=True)
class Gap:
    """A rule's result and the differences: a row per output entry, or one in reverse mode."""

    claimed: Vector
    numeric: Vector
    error: Vector  # Of the reference.
    allowed: Vector  # That error, and the rule's own rounding.

    @property
    def excess(self) -> Vector:
        return np.fmax(np.abs(self.claimed - self.numeric) - self.allowed, 0.0)

    @property
    def worst(self) -> int:
        distance = np.where(np.isinf(self.error), 0.0, np.abs(self.claimed - self.numeric))
        return int(np.argmax(self.excess if self.excess.any() else distance))


class Rule(abc.ABC):
    """The derivative of the `used` outputs with respect to the `active` inputs."""

    mode: Mode
    function: Function

    def __init__(self, site: Site, active: range, used: range) -> None:
        self.site = site
        self.inputs = site.function.inputs.entries(active)
        self.outputs = site.function.outputs.entries(used)

    @abc.abstractmethod
    def probe(self, direction: Vector) -> Vector:
        """The tangent or cotangent to apply the rule to."""

    @abc.abstractmethod
    def involved(self, direction: Vector) -> np.ndarray:
        """The numbers of the entries of the rule's result that this direction tests."""

    @abc.abstractmethod
    def terms(self, result: Vector, direction: Vector) -> Vector:
        """A result of the rule, as the terms that `combine` makes into rows."""

    @abc.abstractmethod
    def weigh(self, outputs: Vector) -> Vector:
        """A vector over all outputs, as the terms that `combine` makes into rows."""

    @abc.abstractmethod
    def combine(self, terms: Vector, errors: bool = False) -> Vector:
        """The rows that these terms, or bounds on their errors, add up to."""

    def evaluate(self, direction: Vector, wide: bool, dtype: np.dtype) -> Evaluation:
        return self.site.evaluate(self.function, self.probe(direction), wide, dtype)

    def actual(self, direction: Vector) -> Evaluation:
        """The rule as the user runs it."""
        return self.evaluate(direction, False, self.site.dtype)

    def exact(self, direction: Vector) -> Evaluation:
        """The rule at the reference's precision. It is allowed no coarser rounding than f is."""
        dtype = min(self.precision(direction), self.site.dtype, key=epsilon)
        return self.evaluate(direction, self.site.wide, dtype)

    def precision(self, direction: Vector) -> np.dtype:
        point = np.concatenate([self.site.point, self.probe(direction)])
        return self.function.precision(point, self.site.wide)

    def claim(self, evaluation: Evaluation, direction: Vector) -> Vector:
        return self.combine(self.terms(evaluation.value, direction))

    def project(self, outputs: Vector) -> Vector:
        return self.combine(self.weigh(outputs))

    def gap(self, evaluation: Evaluation, direction: Vector, slope: Slope) -> Gap:
        claimed, numeric = self.claim(evaluation, direction), self.project(slope.value)
        error = self.combine(self.weigh(slope.error), errors=True)

        def given(allowance: Vector) -> Gap:
            rounding = self.combine(self.terms(allowance, direction), errors=True)
            return Gap(claimed, numeric, error, error + rounding)

        return given(evaluation.allowance(lambda allowance: not given(allowance).excess.any()))


class Forward(Rule):
    mode = "fwd"

    def __init__(self, site: Site, active: range, used: range) -> None:
        super().__init__(site, active, used)
        self.function = site.function.forward(active)

    def probe(self, direction: Vector) -> Vector:
        return direction[self.inputs]

    def involved(self, direction: Vector) -> np.ndarray:
        return np.arange(self.outputs.start, self.outputs.stop)

    def terms(self, result: Vector, direction: Vector) -> Vector:
        return result[self.outputs]

    def weigh(self, outputs: Vector) -> Vector:
        return outputs[self.outputs]

    def combine(self, terms: Vector, errors: bool = False) -> Vector:
        return terms


class Reverse(Rule):
    mode = "rev"

    def __init__(self, site: Site, active: range, used: range, cotangent: Vector) -> None:
        super().__init__(site, active, used)
        self.function = site.function.reverse(active, used)
        self.cotangent = cotangent

    def probe(self, direction: Vector) -> Vector:
        return self.cotangent

    def involved(self, direction: Vector) -> np.ndarray:
        return np.flatnonzero(direction[self.inputs])

    def terms(self, result: Vector, direction: Vector) -> Vector:
        return _product(result, direction[self.inputs])

    def weigh(self, outputs: Vector) -> Vector:
        return _product(outputs[self.outputs], self.cotangent)

    def combine(self, terms: Vector, errors: bool = False) -> Vector:
        # The weights have random signs, so errors add like a random walk.
        return np.array([min(np.abs(terms).sum(), 3 * norm(terms)) if errors else terms.sum()])


def _product(values: Vector, weights: Vector) -> Vector:
    """A weight of 0 leaves an entry out, even one that is not finite."""
    return np.where(weights == 0, 0.0, values * weights)
