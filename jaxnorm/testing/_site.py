"""A function at a point: the place where its first derivative is checked."""

import dataclasses
import functools

import numpy as np

from jaxnorm.testing._differences import Slope, differentiate, input_scale
from jaxnorm.testing._function import Function, Mode
from jaxnorm.testing._layout import Vector, epsilon, join, magnitude
from jaxnorm.testing._rounding import Evaluation


@dataclasses.dataclass
class Site:
    """The user's function or, to check a higher order, one of its derivatives.

    Attributes:
        function: The function to differentiate.
        point: Its inputs.
        scale: The size of a full step in each input.
        arguments: The input leaves of each argument, by name.
        outputs: The output leaves that are checked together, by name.
        wide: Whether the reference runs in float64.
        dtype: The dtype whose rounding errors the rules are allowed.
        random: The source of directions and cotangents.
        original_size: How many entries of the point are the user's, before any tangent.
        modes: The modes that led here from the user's function, outermost first.
    """

    function: Function
    point: Vector
    scale: Vector
    arguments: dict[str, range]
    outputs: dict[str, range]
    wide: bool
    dtype: np.dtype
    random: np.random.Generator
    original_size: int
    modes: tuple[Mode, ...] = ()
    _latest: dict[tuple, Evaluation] = dataclasses.field(default_factory=dict, init=False)

    @property
    def precision(self) -> np.dtype:
        """The dtype that limits the reference."""
        return self.function.precision(self.point, self.wide)

    def direction(self, part: range) -> Vector:
        """A random direction that moves only the given input leaves."""
        entries = self.function.inputs.entries(part)
        direction = np.zeros_like(self.point)
        scale = self.scale[entries]
        direction[entries] = self.function.inputs[part].round(scale * self._draw(scale.size))
        return direction

    def cotangent(self, part: range) -> Vector:
        outputs = self.function.outputs[part]
        return outputs.round(self._draw(outputs.size))

    def slope(self, direction: Vector) -> Slope:
        path = self.function.along(self.point, direction, self.wide)
        return differentiate(path, self.function.outputs, epsilon(self.precision), self._noise)

    def evaluate(self, rule: Function, probe: Vector, wide: bool, dtype: np.dtype) -> Evaluation:
        """Apply a rule to a tangent or cotangent. Consecutive checks often share the result."""
        key, point = (rule, wide, dtype), join([self.point, probe])
        latest = self._latest.get(key)
        if latest is None or not np.array_equal(latest.point, point, equal_nan=True):
            self._latest[key] = Evaluation(rule, point, wide, dtype, self.random)
        return self._latest[key]

    def derivatives(self, mode: Mode) -> list["Site"]:
        """The sites one order higher. The tangent or cotangent becomes one more argument."""
        inputs = self.function.inputs.all
        if mode == "fwd":
            rule = self.function.forward(inputs)
            return [self._above(mode, rule, self.direction(inputs), self.outputs)]
        return [
            self._above(
                mode, self.function.reverse(inputs, part), self.cotangent(part), {name: inputs}
            )
            for name, part in self.outputs.items()
        ]

    def _above(
        self, mode: Mode, rule: Function, probe: Vector, outputs: dict[str, range]
    ) -> "Site":
        name = ("tangent" if mode == "fwd" else "cotangent") + "'" * len(self.modes)
        leaves = range(len(self.function.inputs.leaves), len(rule.inputs.leaves))
        return dataclasses.replace(
            self,
            function=rule,
            point=join([self.point, probe]),
            scale=join([self.scale, np.abs(probe)]),
            arguments={**self.arguments, name: leaves},
            outputs=outputs,
            modes=(mode, *self.modes),
        )

    @functools.cached_property
    def _noise(self) -> Vector | None:
        """Noise that shows only when all inputs move.

        Where terms cancel, their rounding errors can be correlated along one direction, and so
        escape measurement. This bound is generous, so it is used only in float64.
        """
        if self.precision != np.float64:
            return None
        evaluation = Evaluation(self.function, self.point, self.wide, self.precision, self.random)
        return evaluation.allowance(draws=4)

    def _draw(self, size: int) -> Vector:
        # Away from 0, which would hide an entry, and not of one size, which would hide a rule
        # that ignores or squares its cotangent.
        uniform = self.random.uniform(-0.5, 0.5, size)
        return uniform + np.copysign(0.5, uniform)


def step_scale(function: Function, point: Vector, wide: bool) -> Vector:
    """A full step is each input's size, so that no step crosses a pole or kink at 0.

    The exception is a tiny leaf that hardly affects f, such as a bias of 1e-12, whose steps are 1.
    """
    scale = function.inputs.map(lambda _, values: input_scale(values, floor=1e-3), point)
    value = function(point, wide)
    for part in function.inputs.each().values():
        entries = function.inputs.entries(part)
        if 0 < scale[entries].max() < 1e-3:
            moved = point.copy()
            moved[entries] += scale[entries] * np.linspace(0.25, 0.5, scale[entries].size)
            change = magnitude(function(moved, wide) - value)
            if np.all(change <= 1e-3 * function.outputs.largest(value)):
                scale[entries] = scale[entries] > 0
    return scale
