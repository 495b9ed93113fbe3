"""The result of a gradient check, as fields, text, a table and a plot."""

import dataclasses
import html
import math
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Verdict = Literal["pass", "inconclusive", "fail"]
_SEVERITY = {"pass": 0, "inconclusive": 1, "fail": 2}


@dataclasses.dataclass(frozen=True)
class Check:
    """One derivative of one output with respect to one argument, in one mode.

    Attributes:
        verdict: "pass", "fail" or "inconclusive".
        order: The order of the derivative; 0 for the value computed during differentiation.
        mode: "fwd" or "rev" or, at a higher order, a chain such as "fwd-over-rev".
        argument: The path of the argument, such as `params['bias']`.
        output: The path of the output, such as `output[1].mean`.
        analytic: What the rule gave, in the user's dtype on the user's device.
        numeric: What the differences gave.
        reference_error: The estimated error of `numeric`.
        tolerance: The gap between `analytic` and `numeric` that this and rounding explain.
        error: The rule's largest error over the size of the derivative; 0 if both vanish.
        index: The argument's worst entry. If None, the values are along a random direction.
        output_index: The output's worst entry. If None, the values are for a random cotangent.
        cause: The likely cause of a verdict other than "pass".
        steps: The steps taken, relative to the size of each input.
        differences: The plain central difference at each step.
    """

    verdict: Verdict
    order: int
    mode: str
    argument: str
    output: str
    analytic: float
    numeric: float
    reference_error: float
    tolerance: float
    error: float
    index: tuple[int, ...] | None = None
    output_index: tuple[int, ...] | None = None
    cause: str = ""
    steps: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    differences: tuple[float, ...] = dataclasses.field(default=(), repr=False)

    @property
    def derivative(self) -> str:
        """What was compared, such as `d output[2] / d x[2]`."""
        output = _subscript(self.output, self.output_index)
        return f"d {output} / d {_subscript(self.argument, self.index)}" if self.order else output

    def __str__(self) -> str:
        numbers = (
            f"analytic {self.analytic:.7g}, numeric {self.numeric:.7g} "
            f"+- {self.reference_error:.1g}"
        )
        heading = f"{self.derivative}, order {self.order}, {self.mode}"
        if self.order and self.index is None:
            heading += ", along a random direction"
        return "\n  ".join(filter(None, [heading, numbers, self.cause]))


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `check_gradients`.

    Attributes:
        checks: One `Check` for each order, mode, argument and output.
        dtype: The dtype that the rule was held to: the coarsest that f computes in.
        reference_dtype: "float64", unless f rounds internally or does not run in float64.
    """

    checks: tuple[Check, ...]
    dtype: str
    reference_dtype: str

    @property
    def worst(self) -> Check:
        """The check that decides the verdict: of the lowest order, then with the largest error."""

        def badness(check: Check) -> tuple[int, int, float]:
            severity = _SEVERITY[check.verdict]
            error = math.inf if math.isnan(check.error) else check.error
            return severity, -check.order if severity else 0, error

        return max(self.checks, key=badness)

    @property
    def verdict(self) -> Verdict:
        """The verdict of the worst check: "pass", "fail" or "inconclusive"."""
        return self.worst.verdict

    def __bool__(self) -> bool:
        """Whether it passed, so that `assert check_gradients(...)` does not always hold."""
        return self.verdict == "pass"

    def __repr__(self) -> str:
        if self:
            return self._summary()
        worst = self.worst
        lines = [self._summary(), str(worst)]
        alike = (c for c in self.checks if (c.verdict, c.order) == (worst.verdict, worst.order))
        others = [*dict.fromkeys(c.argument for c in alike if c.argument != worst.argument)]
        if others:
            lines.append("Also: " + ", ".join(others[:4] + ["..."] * (len(others) > 4)))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(tag: str, *cells: object) -> str:
            return "".join(
                ["<tr>", *(f"<{tag}>{html.escape(str(c))}</{tag}>" for c in cells), "</tr>"]
            )

        titles = "verdict", "order", "mode", "derivative", "analytic", "numeric", "reference error"
        rows = [row("th", *titles, "likely cause")]
        for check in sorted(self.checks, key=lambda check: -_SEVERITY[check.verdict]):
            labels = check.verdict, check.order, check.mode, check.derivative
            numbers = (
                f"{check.analytic:.7g}",
                f"{check.numeric:.7g}",
                f"{check.reference_error:.1g}",
            )
            rows.append(row("td", *labels, *numbers, check.cause))
        return f"<table><caption>{html.escape(self._summary())}</caption>{''.join(rows)}</table>"

    def plot(self, check: Check | None = None, ax: "Axes | None" = None) -> "Axes":
        """Plot the gap between the rule and a central difference against the step.

        As the step shrinks, the gap of a right rule falls below the tolerance, and that of a wrong
        one levels off above it. Needs matplotlib.

        Args:
            check: The check to plot; by default the worst.
            ax: The axes to draw on; by default those of a new figure.
        """
        check = check or self.worst
        gaps = [abs(difference - check.analytic) for difference in check.differences]
        if not any(map(math.isfinite, gaps)):
            raise ValueError(f"There are no finite differences to plot for {check}")
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        ax.plot(check.steps, gaps, marker="o", label="|central difference - analytic|")
        levels = (
            ("tolerance", check.tolerance, "--"),
            ("reference error", check.reference_error, ":"),
        )
        for label, level, style in levels:
            if 0 < level < math.inf:
                ax.axhline(level, color="gray", linestyle=style, label=label)
        ax.set_xscale("log")
        if any(0 < gap < math.inf for gap in gaps):
            ax.set_yscale("log", nonpositive="mask")
        title = f"{check.verdict}: {check.derivative}, order {check.order}, {check.mode}"
        ax.set(xlabel="step, relative to the input", ylabel="error", title=title)
        ax.legend()
        return ax

    def _summary(self) -> str:
        count = sum(check.verdict == self.verdict for check in self.checks)
        return (
            f"{self.verdict}: {count} of {len(self.checks)} checks, "
            f"{self.dtype} against {self.reference_dtype} differences"
        )


def _subscript(name: str, index: tuple[int, ...] | None) -> str:
    return f"{name}{list(index)}" if index else name
