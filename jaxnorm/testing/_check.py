"""The checks to run, and what they show when taken together."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxnorm.testing._compare import NOT_FINITE, Comparison
from jaxnorm.testing._flatten import argument_name, flatten
from jaxnorm.testing._function import Function, Mode
from jaxnorm.testing._layout import Vector, epsilon, magnitude
from jaxnorm.testing._report import Check, Report
from jaxnorm.testing._rounding import Evaluation, with_reference
from jaxnorm.testing._rules import Forward, Reverse, Rule
from jaxnorm.testing._site import Site, step_scale

_REPEATS = 6
"""Calls made to detect randomness. A small dropout mask can repeat a few times by chance."""


@np.errstate(all="ignore")
def check_gradients(
    f: Callable,
    args: Sequence[object],
    *,
    order: int = 2,
    modes: Sequence[Mode] = ("fwd", "rev"),
    seed: int = 0,
) -> Report:
    """Check the derivatives of `f` at `args` against float64 differences.

    Each argument, output, mode and order is checked separately. An order is not tried if the one
    below it fails.

    Args:
        f: A function of pytrees that returns a pytree.
        args: Its positional arguments. Leaves that are not floating-point are left alone.
        order: The highest order of derivative to check.
        modes: "fwd" for `jax.jvp`, "rev" for `jax.vjp`, or both. Higher orders try every chain.
        seed: Seeds the random directions and cotangents.

    Returns:
        A report, whose `verdict` is "pass", "fail" or "inconclusive".

    Example:
        >>> import jax, jax.numpy as jnp
        >>> x = jnp.array([0.5, 1.0, 2.0])
        >>> check_gradients(jnp.sin, (x,)).verdict
        'pass'
        >>> square = jax.custom_jvp(lambda x: x**2)
        >>> square.defjvps(lambda tangent, y, x: x * tangent)
        >>> check_gradients(square, (x,)).worst.cause
        'The rule is 0.5 times the derivative throughout.'
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"order must be an integer of at least 1, but is {order!r}.")
    if not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(f'modes must be ("fwd",), ("rev",) or ("fwd", "rev"), but is {modes!r}.')
    function, point, positions = flatten(f, args)
    arguments = {argument_name(f, position): part for position, part in positions.items()}

    def report(wide: bool) -> Report:
        # A child stream: if the user's data came from this seed, directions would parallel it.
        random = np.random.default_rng(seed).spawn(1)[0]
        scale, dtype = step_scale(function, point, wide), function.precision(point, wide=False)
        outputs = function.outputs.each()
        root = Site(function, point, scale, arguments, outputs, wide, dtype, random, point.size)
        checks = [check for mode in modes for check in _check_values(root, mode)]
        sites = [root]
        for level in range(order):
            if level:
                sites = [new for site in sites for mode in modes for new in site.derivatives(mode)]
            checks += [check for site in sites for check in _check_site(site, modes)]
            if any(check.verdict == "fail" for check in checks):
                break
        checks = [_add_context(check, checks) for check in checks]
        return Report(tuple(checks), str(dtype), str(root.precision))

    with _advice_on_modes():
        result = with_reference(function, point, report)
    # f and its rules are traced separately, so if f is random, a correct rule looks wrong.
    if not result and (change := _find_change(function, point, modes[0], ", ".join(arguments))):
        return dataclasses.replace(result, checks=(change,))
    return result


def assert_gradients(
    f: Callable,
    args: Sequence[object],
    *,
    order: int = 2,
    modes: Sequence[Mode] = ("fwd", "rev"),
    seed: int = 0,
) -> None:
    """Run `check_gradients`, and raise an AssertionError with its report unless it passes.

    Example:
        >>> import jax.numpy as jnp
        >>> assert_gradients(jnp.tanh, (jnp.array([-1.0, 0.5]),))
    """
    __tracebackhide__ = True
    report = check_gradients(f, args, order=order, modes=modes, seed=seed)
    if not report:
        raise AssertionError(str(report))


def _find_change(function: Function, point: Vector, mode: Mode, argument: str) -> Check | None:
    """An inconclusive check, if repeated calls of f differ by more than a few roundings."""
    try:
        first = function.uncompiled(point)
    except Exception:  # Some functions run under jit only. Their checks stand.
        return None
    size = function.outputs.largest(first)
    tolerance = 4 * epsilon(function.precision(point, wide=False)) * size
    for _ in range(_REPEATS):
        again = function.uncompiled(point)
        distance = magnitude(again - first)
        if np.any(distance > tolerance):
            entry = int(np.argmax(distance - tolerance))
            output, index = function.outputs.locate(entry)
            return Check(
                "inconclusive",
                order=0,
                mode=mode,
                argument=argument,
                output=output,
                output_index=index,
                analytic=float(again[entry]),
                numeric=float(first[entry]),
                reference_error=float(distance[entry]),
                error=float(distance[entry] / size[entry]),
                tolerance=float(tolerance[entry]),
                cause=(
                    "f is not deterministic: two calls gave these two values. Draw random numbers "
                    "outside f, or from a fixed key."
                ),
            )
    return None


def _check_values(site: Site, mode: Mode) -> Iterator[Check]:
    """Fail a custom rule that returns another value than f does."""
    function = site.function
    expected = function(site.point, wide=False)
    actual = Evaluation(function.value_under(mode), site.point, False, site.dtype, site.random)
    excess = actual.excess(expected)
    if excess.any():
        entry = int(np.argmax(excess))
        output, index = function.outputs.locate(entry)
        size = function.outputs.largest(expected)[entry]
        yield Check(
            "fail",
            order=0,
            mode=mode,
            argument=", ".join(site.arguments),
            output=output,
            output_index=index,
            analytic=float(actual.value[entry]),
            numeric=float(expected[entry]),
            reference_error=0.0,
            error=float(abs(actual.value - expected)[entry] / size),
            tolerance=float(actual.allowance()[entry]),
            cause="The custom rule returns another value than f itself does.",
        )


def _check_site(site: Site, modes: Sequence[Mode]) -> list[Check]:
    cotangents = {name: site.cotangent(used) for name, used in site.outputs.items()}
    findings = []
    for argument, active in site.arguments.items():
        # A direction for each leaf keeps a large gradient from hiding a small one. At higher
        # orders each direction costs a gradient per step, so an argument gets only one.
        leaves = site.function.inputs.each().items()
        parts = {argument: active} if site.modes else {n: p for n, p in leaves if p.start in active}
        for name, part in parts.items():
            direction = site.direction(part)
            if not direction.any():
                continue
            slope = site.slope(direction)
            # Higher orders share one compiled rule among the arguments.
            variables = site.function.inputs.all if site.modes else active
            for output, used in site.outputs.items():
                # Without the singular outputs, the rest can still show a fault.
                regular = ~slope.singular[site.function.outputs.entries(used)]
                for mode in modes:
                    rule: Rule = (
                        Forward(site, variables, used)
                        if mode == "fwd"
                        else Reverse(site, variables, used, cotangents[output] * regular)
                    )
                    comparison = Comparison(rule, direction, slope, name, output)
                    findings.append(_Finding(argument, comparison))
    if not findings:
        raise ValueError("args holds no finite value, so there is nothing to check.")
    return [finding.conclude(findings) for finding in findings]


class _Finding:
    """A check, with what `conclude` needs to weigh it against the others at its site."""

    def __init__(self, argument: str, comparison: Comparison) -> None:
        self.check = comparison.check()
        self.argument, self.output = argument, comparison.output
        self.singular, self.vanishes = comparison.singular, comparison.vanishes
        self.size, self.precision = comparison.size, comparison.rule.site.precision
        self.noise_floor = comparison.uncertainty / comparison.resolution
        outputs = comparison.rule.outputs
        self.constant = not any(central[outputs].any() for central in comparison.slope.central)

    def conclude(self, findings: list["_Finding"]) -> Check:
        """The check, made inconclusive where it proves nothing, as when zero matches zero."""
        check = self.check
        if check.cause == NOT_FINITE and any(other.singular for other in findings):
            cause = "The rule is not finite, perhaps from a pole or kink in another argument."
        elif check.verdict != "pass" or not self.vanishes:
            return check
        elif check.order == 1 and all(o.vanishes for o in findings if o.argument == self.argument):
            cause = (
                f"The derivative with respect to {self.argument} is zero, as far as "
                f"{self.precision} differences can tell, so any rule that gives zero would pass. "
                f"Check the outputs before they are summed, or close over this argument."
            )
        elif self.constant or any(
            o.size >= self.noise_floor for o in findings if o.output == self.output
        ):
            return check
        else:
            cause = "This output's derivative is zero to within its noise, which shows nothing."
        return dataclasses.replace(check, verdict="inconclusive", cause=cause)


def _add_context(check: Check, checks: list[Check]) -> Check:
    if check.verdict != "fail" or check.order == 0:
        return check
    peers = [other for other in checks if other.order == check.order]
    passing = {other.mode for other in peers} - {o.mode for o in peers if o.verdict != "pass"}
    notes = [check.cause]
    if passing:
        notes.append(f"The modes disagree: {' and '.join(sorted(passing))} passed.")
    if check.order > 1:
        notes.append("No lower order fails.")
    return dataclasses.replace(check, cause=" ".join(notes))


@contextlib.contextmanager
def _advice_on_modes() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        # JAX has no exception class for a missing mode.
        message = str(error).lower()
        if "forward-mode" in message:
            raise TypeError('f has no forward-mode derivative. Pass modes=("rev",).') from error
        if "reverse-mode" in message:
            raise TypeError('f has no reverse-mode derivative. Pass modes=("fwd",).') from error
        raise
