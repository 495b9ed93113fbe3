"""What rounding can do to a result, measured by moving the inputs a few units in the last place.

Such a nudge changes every rounding error, and crosses any kink that rounding could cross, but a
wrong formula stays as wrong as it was. So the variation of the results bounds rounding alone.
"""

import contextlib
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxnorm.testing._function import Function
from jaxnorm.testing._layout import Vector, epsilon, magnitude
from jaxnorm.testing._runtime import NoFloat64Error


class Evaluation:
    """The value of a function at a point, and the error that `dtype` allows it."""

    def __init__(
        self,
        function: Function,
        point: Vector,
        wide: bool,
        dtype: np.dtype,
        random: np.random.Generator,
    ) -> None:
        self.function, self.point, self.wide, self.dtype = function, point, wide, dtype
        self.value = function(point, wide)
        self._random = random
        self._draws = 0
        self._variation = np.zeros_like(self.value)
        # XLA flushes subnormal numbers to zero, but float16 is computed in float32 and keeps them.
        info = jnp.finfo(dtype)
        underflow = float(info.smallest_subnormal if info.nexp < 8 else info.tiny)
        self._least = 4 * (epsilon(dtype) * function.outputs.largest(self.value) + underflow)

    def allowance(
        self, suffices: Callable[[Vector], bool] = lambda _: False, draws: int = 32
    ) -> Vector:
        """The error allowed in each entry. Each random nudge can only raise it, so stop early."""
        while True:
            allowance = self._least + 2 * self._variation
            if self._draws >= draws or suffices(allowance):
                return allowance
            self._draws += 1
            change = self.function(self.nudged(2 * epsilon(self.dtype)), self.wide) - self.value
            self.allow(self.function.outputs.largest(change))

    def allow(self, variation: Vector) -> None:
        """Allow for a variation that rounding was seen to cause."""
        self._variation = np.maximum(self._variation, variation)

    def nudged(self, radius: float) -> Vector:
        return self.point * (1 + self._random.uniform(-radius, radius, self.point.size))

    def excess(self, expected: Vector, entries: np.ndarray | slice = slice(None)) -> Vector:
        """How far each entry is from `expected` beyond its allowance.

        An entry that is not finite is infinitely far, unless the expected one is not finite either.
        """
        difference = (self.value - expected)[entries]
        distance = magnitude(difference)
        allowance = self.allowance(lambda bound: bool(np.all(distance <= bound[entries])))[entries]
        lost = np.isfinite(expected[entries]) & ~np.isfinite(difference)
        return np.where(lost, np.inf, np.maximum(distance - allowance, 0.0))


def beyond_rounding(actual: Evaluation, exact: Evaluation, entries: np.ndarray | slice) -> Vector:
    """How far the user's run is from the float64 one, beyond what rounding explains."""
    excess = actual.excess(exact.value, entries)
    if not excess.any():
        return excess

    # In a saturated softmax or a long sum of equal terms, small nudges round the same way each
    # time. So try larger ones, as long as they change the result by under a tenth. A wrong
    # formula's error then changes by about a tenth too, while a rounding error changes entirely.
    function, error = actual.function, actual.value - exact.value
    largest = function.outputs.largest
    reach = np.maximum(largest(exact.value), largest(error)) / 10
    variation, radius = np.zeros_like(error), 4 * epsilon(actual.dtype)
    for _ in range(32):
        point = function.inputs.round(actual.nudged(radius))
        expected = function(point, exact.wide)
        if np.all((largest(expected - exact.value) <= reach)[entries]):
            variation = np.maximum(variation, largest(function(point, False) - expected - error))
            radius = min(4 * radius, 1 / 16)
        else:
            radius /= 2
    actual.allow(variation + exact.allowance() / 2)
    return actual.excess(exact.value, entries)


def with_reference[Result](
    function: Function, point: Vector, work: Callable[[bool], Result]
) -> Result:
    """Call `work(wide)`, with `wide` true if float64 can stand for the function.

    It cannot if the function refuses float64, or computes something else in it, as one does that
    draws random numbers in the dtype at hand. The user's own dtype then has to serve.
    """
    random = np.random.default_rng(0)
    actual = Evaluation(function, point, False, function.precision(point, False), random)
    with contextlib.suppress(NoFloat64Error):
        exact = Evaluation(function, point, True, function.precision(point, True), random)
        if not beyond_rounding(actual, exact, slice(None)).any():
            return work(True)
    return work(False)
