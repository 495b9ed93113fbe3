"""From a mismatch along a random direction to the entry at fault and its likely cause."""

from collections.abc import Iterator

import numpy as np

from jaxnorm.testing._differences import Slope
from jaxnorm.testing._layout import Vector, epsilon, magnitude, norm
from jaxnorm.testing._rules import Gap, Rule


class Entry:
    """The comparison along a direction with all but one input entry set to zero."""

    def __init__(self, rule: Rule, direction: Vector, number: int) -> None:
        self.rule, self.number = rule, number
        self.direction = _only(direction, np.array([number]))
        self.slope = rule.site.slope(self.direction)
        self.gap = rule.gap(rule.exact(self.direction), self.direction, self.slope)

    @property
    def divisor(self) -> float:
        """What to divide the values by, to remove the random weights.

        In reverse mode the output that matters most gets the weight 1. If it is the only one that
        depends on this input, the values are then entries of the Jacobian, as in forward mode.
        """
        weights = self.rule.weigh(np.ones_like(self.slope.value))
        weight = weights[np.argmax(np.abs(self.rule.weigh(self.slope.value)))]
        return self.direction[self.number] * (weight or 1.0)

    def exceeds(self, typical: float) -> bool:
        """Whether the gap exceeds one rounding of this Jacobian column, and of a typical one."""
        size = max(norm(self.rule.weigh(self.slope.value)), typical * norm(self.direction))
        return norm(self.gap.excess) > epsilon(self.rule.site.dtype) * size


def search(rule: Rule, direction: Vector, slope: Slope, gap: Gap) -> Iterator[Entry]:
    """The entries most likely to show a fault.

    The mismatch is linear in the direction, so bisection finds one in log(size) differences.
    """
    site, row = rule.site, gap.worst
    miss = np.abs(_curve(rule, slope, row) - gap.numeric[row])
    step = slope.steps[np.argmin(np.where(np.isfinite(miss), miss, np.inf))]

    def mismatch(entries: np.ndarray) -> float:
        part = _only(direction, entries)
        path = site.function.along(site.point, part, site.wide)
        numeric = rule.project((path(step) - path(-step)) / (2 * step))
        return abs(rule.claim(rule.exact(part), part) - numeric)[row]

    entries = np.flatnonzero(direction)
    while entries.size > 1:
        entries = max(np.array_split(entries, 2), key=mismatch)
    yield Entry(rule, direction, entries[0])

    # An error that is spread over all entries stands out most in the largest.
    if rule.mode == "rev":
        gradient = magnitude(rule.exact(direction).value) * (direction[rule.inputs] != 0)
        yield Entry(rule, direction, rule.inputs.start + int(np.argmax(gradient)))


def looks_like_staircase(rule: Rule, slope: Slope, gap: Gap) -> bool:
    """Whether f seems to round internally, so that only large steps see its true slope."""
    claimed, numeric = gap.claimed[gap.worst], gap.numeric[gap.worst]
    curve = _curve(rule, slope, gap.worst)
    close = np.abs(curve - claimed) < 0.1 * min(abs(claimed - numeric), abs(claimed))
    matches_large_steps = np.any(close[:-2] & close[1:-1] & close[2:])
    starts_flat = curve[0] == 0 and curve.any() and rule.site.precision != np.float64
    return bool(matches_large_steps or starts_flat)


def likely_cause(entry: Entry, whole: Gap) -> str:
    rule, gap = entry.rule, entry.gap
    claimed, numeric = gap.claimed[gap.worst], gap.numeric[gap.worst]
    if not whole.claimed.any():
        return "The rule gives zero. Look for a stop_gradient, or a cotangent that is not returned."
    if abs(numeric) <= gap.error[gap.worst] and not np.any(np.abs(whole.numeric) > whole.error):
        return "The derivative is zero here and the rule is not."

    precision = rule.precision(entry.direction)
    is_slight = abs(claimed - numeric) < 16 * epsilon(precision) * abs(numeric)
    if is_slight and epsilon(precision) > epsilon(rule.site.dtype):
        return f"The rule rounds to {precision}, although f keeps {rule.site.dtype}."

    def explains(remainder: Vector) -> bool:
        return np.all(np.abs(remainder) <= whole.allowed + 1e-3 * whole.excess.max()).item()

    if rule.site.function.inputs.size > 1:
        factor = claimed / numeric
        if explains(whole.claimed - whole.numeric - (gap.claimed - gap.numeric)):
            return "Only this entry of the argument is wrong. Look at indices and edges."
        if explains(whole.claimed - factor * whole.numeric):
            return f"The rule is {factor:.6g} times the derivative throughout."
    return "A term of the rule is missing or wrong."


def _curve(rule: Rule, slope: Slope, row: int) -> Vector:
    return np.array([rule.project(central)[row] for central in slope.central])


def _only(direction: Vector, entries: np.ndarray) -> Vector:
    part = np.zeros_like(direction)
    part[entries] = direction[entries]
    return part
