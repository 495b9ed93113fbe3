"""The reference: the slope of a path t -> f(t) at 0, with an error estimate for every entry.

On a ladder of steps h, each rung `ratio` times the one below,

    central(h) = (f(h) - f(-h)) / 2h        = slope + a h^2 + b h^4 + ...
    bend(h)    = (f(h) - 2 f(0) + f(-h)) / h = jump  + c h   + d h^3 + ...

where jump is the difference between the right and left slopes, 0 unless there is a kink.
Richardson extrapolation removes the powers of h from both. The error of an estimate is its change
from the rung below, plus the jump, plus the measured noise of f over h.

The ladder is climbed from the smallest step, and an estimate replaces the best so far only if it
is both tighter and consistent with it (Lepski's rule). Large steps that straddle a pole or a
narrow feature can agree with each other and be wrong; they cannot agree with the small ones.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxnorm.testing._layout import Vector, VectorLayout, magnitude, norm

_LARGEST_STEP = 0.5
# Uneven, because the rounding errors of evenly spaced points can fall on a line.
_NOISE_OFFSETS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31]) % 1


@dataclasses.dataclass(frozen=True)
class Slope:
    """An estimate for each entry of f. Where there is no slope, it is 0 with an infinite error."""

    value: Vector
    error: Vector
    kink: NDArray[np.bool_]
    steps: Vector
    central: list[Vector]  # The plain central difference at each step.

    @property
    def singular(self) -> NDArray[np.bool_]:
        return np.isinf(self.error)


def differentiate(
    path: Callable[[float], Vector],
    layout: VectorLayout,
    epsilon: float,
    least_noise: Vector | None = None,
    thorough: bool = False,
) -> Slope:
    """Differentiate a path that is computed to relative precision `epsilon`.

    `least_noise` is a lower bound on f's rounding error. `thorough` spends twice the
    evaluations to gain the last two digits.
    """
    ratio, depth = (2.0, 7) if thorough else (4.0, 3) if epsilon < 1e-10 else (2.0, 3)
    rungs = max(4, math.ceil(math.log(_LARGEST_STEP / epsilon ** (2 / 3), ratio)))
    steps = _LARGEST_STEP / ratio ** np.arange(rungs)[::-1]
    centre = path(0.0)
    noise = _noise(path, centre, 4 * steps[0], layout, epsilon)
    if least_noise is not None:
        # Noise far above rounding means a pole within the smallest step, so no step is usable.
        is_rough = noise * math.sqrt(epsilon) > least_noise
        noise = np.where(is_rough, np.inf, np.maximum(noise, least_noise))

    value, error = np.zeros_like(centre), np.full_like(centre, np.inf)
    slopes: list[Vector] = []
    bends: list[Vector] = []
    central, first_bends = [], []
    for rung, step in enumerate(steps):
        right, left = path(step), path(-step)
        slopes_below = slopes
        slopes = _extrapolate((right - left) / (2 * step), slopes, ratio, 2, depth)
        bends = _extrapolate((right + left - 2 * centre) / step, bends, ratio, 1, depth)
        central.append(slopes[0])
        if rung < 2:
            first_bends.append(np.abs(bends[0]))
        for level in range(1, len(slopes)):
            estimate = slopes[level]
            bound = np.abs(slopes[level - 1] - slopes_below[level - 1])
            bound += np.abs(bends[level]) / 2
            bound += noise * (1.5 / steps[rung - level])
            better = (bound < error) & (np.abs(estimate - value) <= 2 * (bound + error))
            np.copyto(value, estimate, where=better)
            np.copyto(error, bound, where=better)

    # As the step shrinks, a smooth path's bend shrinks with it, a kink's stays, and at a pole or
    # a jump either the bend or the central difference grows.
    visible, growth = 8 * noise / steps[0], ratio**0.25
    fine, coarse = first_bends
    bent = (fine > visible) & (fine * growth > coarse)
    steep = (np.abs(central[0]) > visible) & (np.abs(central[0]) > growth * np.abs(central[1]))
    pole = steep | (bent & (fine > growth * coarse)) | ~np.isfinite(error)
    singular = bent | pole
    value[singular], error[singular] = 0.0, np.inf
    return Slope(value, error + 4 * epsilon * np.abs(value), bent & ~pole, steps, central)


def input_scale(values: Vector, floor: float) -> Vector:
    """The size of each entry, but at least `floor` times a typical one; 0 if it is not finite."""
    sizes = magnitude(values)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.where(sizes > 0, np.maximum(sizes, floor * typical), typical) * np.isfinite(values)


def _extrapolate(
    first: Vector, below: list[Vector], ratio: float, power: int, depth: int
) -> list[Vector]:
    """One row of Neville's table. Level k is free of the first k of h^power, h^(power + 2), ..."""
    row = [first]
    for level, finer in enumerate(below[:depth]):
        row.append(finer + (finer - row[-1]) / (ratio ** (power + 2 * level) - 1))
    return row


def _noise(
    path: Callable[[float], Vector],
    centre: Vector,
    span: float,
    layout: VectorLayout,
    epsilon: float,
) -> Vector:
    """A bound on the rounding error of f: the residuals of a parabola fitted over a short span.

    The span lies to one side and leaves out 0, so that a kink or a jump there is not noise.
    """
    offsets = _NOISE_OFFSETS
    basis = np.linalg.qr(np.vander(offsets, 3), mode="complete").Q[:, 3:]
    samples = np.stack([path(span * offset) for offset in offsets])
    residuals = basis.T @ (samples - samples[0])
    measured = 1.25 * np.abs(residuals).mean(axis=0)  # The standard deviation, without squares.

    # Where f saturates, as 1 - tanh(x)^2 does, it is constant over the span, and yet only as
    # precise as the unsaturated entries beside it.
    def floor(_: object, values: Vector) -> Vector:
        sizes = magnitude(values)
        return np.maximum(sizes, norm(sizes) / math.sqrt(sizes.size))

    return np.maximum(4 * measured, epsilon / 2 * layout.map(floor, centre))
