"""One check: a rule against the reference along one direction.

The rule is run twice. The float64 run, `exact`, is compared with finite differences, which tests
the formula to many digits whatever the user's dtype. The run in the user's dtype and on the user's
device, `actual`, is then compared with `exact`. They may differ by what rounding explains.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxnorm.testing._differences import Slope
from jaxnorm.testing._layout import Vector, epsilon, magnitude, norm
from jaxnorm.testing._locate import Entry, likely_cause, looks_like_staircase, search
from jaxnorm.testing._report import Check, Verdict
from jaxnorm.testing._rounding import beyond_rounding
from jaxnorm.testing._rules import Rule

NOT_FINITE = (
    "The rule is not finite although f is smooth here. Look for 0 * inf, as when jnp.where hides "
    "a branch that is not finite."
)
_STAIRCASE = "Small steps and large steps give different slopes: f seems to round internally."


@dataclasses.dataclass
class Comparison:
    rule: Rule
    direction: Vector
    slope: Slope
    argument: str
    output: str

    def __post_init__(self) -> None:
        rule, site = self.rule, self.rule.site
        self.actual, self.exact = rule.actual(self.direction), rule.exact(self.direction)
        self.gap = rule.gap(self.exact, self.direction, self.slope)
        self.involved = rule.involved(self.direction)
        self.singular = bool(self.slope.singular[rule.outputs].any())
        self.size = norm(self.slope.value[rule.outputs])
        self.uncertainty = norm(self.slope.error[rule.outputs])
        # To count, differences must resolve a third of their dtype's digits, or all of the user's.
        self.resolution = max(epsilon(site.precision) ** (1 / 3), epsilon(site.dtype))
        self.vanishes = self.size <= self.uncertainty and not self.singular

    def check(self) -> Check:
        return self._formula() or self._singularity() or self._rounding() or self._resolution()

    def _formula(self) -> Check | None:
        """Compares `exact` with the differences. Here and below, `None` means no objection."""
        rule, direction = self.rule, self.direction
        broken = ~np.isfinite(self.exact.value[self.involved])
        if broken.any() and not self.singular:
            return self._at(self.involved[np.argmax(broken)], "fail", NOT_FINITE)
        if not self.gap.excess.any():
            return None
        if looks_like_staircase(rule, self.slope, self.gap):
            return self._along("inconclusive", _STAIRCASE)

        # The formula is inexact, but perhaps by less than the user's dtype can tell, as when it
        # holds a rounded constant. A single entry shows that more sharply than a sum over all.
        for entry in search(rule, direction, self.slope, self.gap):
            if entry.exceeds(self.size / norm(direction)):
                if looks_like_staircase(rule, entry.slope, entry.gap):
                    return self._entry(entry, "inconclusive", _STAIRCASE)
                return self._entry(entry, "fail", likely_cause(entry, self.gap))
        rounded = rule.evaluate(direction, rule.site.wide, rule.site.dtype)
        if rule.gap(rounded, direction, self.slope).excess.any():
            return self._along("fail", "The rule is wrong along this direction. Is it linear?")
        return None

    def _singularity(self) -> Check | None:
        if not self.singular:
            return None
        entry = self.rule.outputs.start + int(np.argmax(self.slope.singular[self.rule.outputs]))
        output, index = self.rule.site.function.outputs.locate(entry)
        if self.slope.kink[entry]:
            cause = "A kink: the left and right slopes differ. Move the inputs off it."
        else:
            cause = "A pole, a jump or a value that is not finite. Move the inputs away from it."
        unknown = dict.fromkeys(["analytic", "numeric", "error", "tolerance"], np.nan)
        if self.rule.mode == "fwd":
            unknown["analytic"] = float(self.actual.value[entry])
        return dataclasses.replace(
            self._along("inconclusive", cause),
            output=output,
            output_index=index,
            reference_error=np.inf,
            differences=tuple(float(central[entry]) for central in self.slope.central),
            **unknown,  # type: ignore[arg-type]
        )

    def _rounding(self) -> Check | None:
        """Compares `actual` with `exact`."""
        exact, dtype = self.exact, self.rule.site.dtype
        excess = beyond_rounding(self.actual, exact, self.involved)
        if not excess.any():
            return None
        worst = self.involved[np.argmax(excess)]
        size = magnitude(exact.value[self.involved]).max()
        # Even in a correct rule, intermediate powers can exceed float16's maximum of 65,504.
        limit = float(jnp.finfo(dtype).max)
        if np.isinf(excess).any() and (limit < 1e5 or size > np.sqrt(limit)):
            cause = f"The rule is right in float64 but not finite in {dtype}: a likely overflow."
            return self._at(worst, "inconclusive", cause)

        # Deep in saturation, a rule such as 1 - tanh(x)^2 gives 0 however x is nudged. Smaller
        # inputs show the size of the terms that cancel, and so how much rounding can lose.
        shrunk = exact.point.copy()
        shrunk[: self.rule.site.original_size] /= 16
        terms = exact.function.outputs.largest(exact.function(shrunk, exact.wide))[self.involved]
        if np.all(np.maximum(excess, size) <= 4 * epsilon(dtype) * terms):
            return self._at(worst, "inconclusive", f"f saturates: {dtype} loses its derivative.")
        cause = (
            f"The rule is right in float64 on the CPU and not in {dtype} on this device. Look for "
            f"an overflow, an underflow, or a kernel or branch that only this case takes."
        )
        return self._at(worst, "fail", cause)

    def _resolution(self) -> Check:
        """Passes, unless the comparisons were too coarse to have shown a fault."""
        site = self.rule.site
        if self.vanishes:
            return dataclasses.replace(self._along("pass"), error=0.0)
        if self.uncertainty > self.resolution * self.size:
            reason = "f is too rough or too flat here"
            if site.precision != np.float64:
                reason = f"f rounds to {site.precision} internally"
            return self._along("inconclusive", f"The differences are too uncertain: {reason}.")
        # With only a few entries, the derivative could be this small by chance.
        exact, actual = self.exact.value[self.involved], self.actual.value[self.involved]
        if exact.size >= 8 and norm(actual - exact) > norm(exact) / 2:
            cause = f"The formula is right, but rounding in {site.dtype} swamps the derivative."
            return self._along("inconclusive", cause)
        return self._along("pass")

    def _along(self, verdict: Verdict, cause: str = "", row: int | None = None) -> Check:
        """Describe the comparison along the whole direction."""
        rule, gap = self.rule, self.gap
        row = gap.worst if row is None else row
        terms = rule.weigh(self.slope.value)
        size = np.abs(terms).max() if rule.mode == "fwd" else norm(terms)
        exact, actual = self.exact.value[self.involved], self.actual.value[self.involved]
        allowance = rule.terms(self.actual.allowance(draws=0), self.direction)
        return self._describe(
            verdict,
            cause,
            self.slope,
            row,
            analytic=rule.claim(self.actual, self.direction)[row],
            error=np.abs(actual - exact).max() / np.abs(exact).max()
            + np.abs(gap.claimed - gap.numeric).max() / size,
            tolerance=gap.allowed[row] + rule.combine(allowance, errors=True)[row],
        )

    def _at(self, entry: int, verdict: Verdict, cause: str) -> Check:
        """Describe one entry of the rule's result: an output in forward mode, else an input."""
        rule = self.rule
        if rule.mode == "fwd":
            return self._along(verdict, cause, row=entry - rule.outputs.start)
        return self._entry(Entry(rule, self.direction, rule.inputs.start + entry), verdict, cause)

    def _entry(self, entry: Entry, verdict: Verdict, cause: str) -> Check:
        row = entry.gap.worst
        analytic = self.rule.claim(self.rule.actual(entry.direction), entry.direction)[row]
        numeric = entry.gap.numeric[row]
        size = np.fmax(abs(analytic), abs(numeric))
        check = self._describe(
            verdict,
            cause,
            entry.slope,
            row,
            analytic,
            error=abs(analytic - numeric) / size,
            tolerance=entry.gap.allowed[row] + epsilon(self.rule.site.dtype) * size,
            divisor=entry.divisor,
        )
        argument, index = self.rule.site.function.inputs.locate(entry.number)
        return dataclasses.replace(check, argument=argument, index=index)

    def _describe(
        self,
        verdict: Verdict,
        cause: str,
        slope: Slope,
        row: int,
        analytic: float,
        error: float,
        tolerance: float,
        divisor: float = 1.0,
    ) -> Check:
        rule, site = self.rule, self.rule.site
        output, output_index = self.output, None
        if rule.mode == "fwd":
            output, output_index = site.function.outputs.locate(rule.outputs.start + row)
        return Check(
            verdict=verdict,
            order=len(site.modes) + 1,
            mode="-over-".join([rule.mode, *site.modes]),
            argument=self.argument,
            output=output,
            analytic=float(analytic / divisor),
            numeric=float(rule.project(slope.value)[row] / divisor),
            reference_error=float(rule.combine(rule.weigh(slope.error), True)[row] / abs(divisor)),
            error=float(error),
            tolerance=float(tolerance / abs(divisor)),
            output_index=output_index,
            cause=cause,
            steps=tuple(slope.steps.tolist()),
            differences=tuple(float(rule.project(each)[row] / divisor) for each in slope.central),
        )
