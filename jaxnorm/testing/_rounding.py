"""What rounding can do to a result, measured by moving the inputs a few units in the last place.

That draws every rounding error anew and tips the kinks that rounding could tip, while a wrong
formula stays as wrong as it was. So the spread of the results bounds the first and not the second.
"""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from jaxnorm.testing._function import Function
from jaxnorm.testing._layout import Vector, epsilon, magnitude
from jaxnorm.testing._runtime import NoFloat64Error

_Result = TypeVar("_Result")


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
        self._spread = np.zeros_like(self.value)
        # XLA flushes subnormal numbers to zero, but float16 is computed in float32 and keeps them.
        info = jnp.finfo(dtype)
        underflow = float(info.smallest_subnormal if info.nexp < 8 else info.tiny)
        self._least = 4 * (epsilon(dtype) * function.outputs.largest(self.value) + underflow)

    def allowance(
        self, suffices: Callable[[Vector], bool] = lambda _: False, draws: int = 32
    ) -> Vector:
        """The error allowed in each entry. Draws only add to it, so they stop once it suffices."""
        while True:
            allowance = self._least + 2 * self._spread
            if self._draws >= draws or suffices(allowance):
                return allowance
            self._draws += 1
            nudge = 2 * epsilon(self.dtype) * self._random.uniform(-1, 1, self.point.size)
            change = self.function(self.point * (1 + nudge), self.wide) - self.value
            self._spread = np.maximum(self._spread, self.function.outputs.largest(change))

    def excess(self, expected: Vector, entries: np.ndarray | slice = slice(None)) -> Vector:
        """How far each entry is from `expected` beyond its allowance.

        An entry that is not finite is infinitely far, unless the expected one is not finite either.
        """
        difference = (self.value - expected)[entries]
        distance = magnitude(difference)
        allowance = self.allowance(lambda bound: bool(np.all(distance <= bound[entries])))[entries]
        lost = np.isfinite(expected[entries]) & ~np.isfinite(difference)
        return np.where(lost, np.inf, np.maximum(distance - allowance, 0.0))


def with_reference(function: Function, point: Vector, work: Callable[[bool], _Result]) -> _Result:
    """Call `work(wide)`, with `wide` true if float64 can stand for the function.

    It cannot if the function refuses float64, or computes something else in it, as one does that
    draws random numbers in the dtype at hand. The user's own dtype then has to serve.
    """
    dtype = function.precision(point, wide=False)
    actual = Evaluation(function, point, False, dtype, np.random.default_rng(0))
    with contextlib.suppress(NoFloat64Error):
        if not actual.excess(function(point, wide=True)).any():
            return work(True)
    return work(False)
