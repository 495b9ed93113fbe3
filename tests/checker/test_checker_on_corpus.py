"""A sample of the corpus. `python -m benchmarks.checker_corpus` runs all of it."""

import itertools

import jax
import pytest

from jaxnorm.testing import check_gradients
from tests.checker.gradient_corpus import DTYPES, FAULTY, ORDINARY, RIGHT

# For each kind of fault: a dtype, the checks that must fail, and words of the diagnosis.
_FAULTS = {
    "dropped term in rms_norm": ("float16", {"fwd", "rev"}, "term"),
    "1% error in softmax": ("bfloat16", {"fwd", "rev"}, "1.01 times"),
    "one wrong entry in entropy": ("float32", {"rev"}, "Only this entry"),
    "wrong forward mode in silu": ("float64", {"fwd"}, "rev passed"),
    "wrong reverse mode in silu": ("float16", {"rev"}, "fwd passed"),
    "NaN from a hidden branch": ("float32", {"rev"}, "not finite"),
    "wrong second order in silu": (
        "bfloat16",
        {"fwd-over-fwd", "rev-over-fwd", "fwd-over-rev", "rev-over-rev"},
        "No lower order fails",
    ),
}


def check(case, dtype, order=2):
    wide = dtype == "float64"
    with jax.enable_x64(wide), jax.default_device("cpu" if wide else None):
        return check_gradients(case.f, case.arguments(dtype), order=order, modes=case.modes)


def test_corpus_is_large_enough():
    assert min(len(RIGHT), len(FAULTY)) >= 30


@pytest.mark.parametrize(("name", "dtype"), [*zip(ORDINARY, itertools.cycle(DTYPES))])
def test_ordinary_operation_passes(name, dtype):
    report = check(ORDINARY[name], dtype, order=1)
    assert report.verdict == "pass", report


@pytest.mark.parametrize("name", ["relu", "tile"])
def test_second_derivative_may_vanish(name):
    report = check(ORDINARY[name], "float32")
    assert report.verdict == "pass", report
    assert {check.order for check in report.checks} == {1, 2}


@pytest.mark.parametrize("name", _FAULTS)
def test_fault_is_found_and_named(name):
    dtype, modes, words = _FAULTS[name]
    report = check(FAULTY[name], dtype)
    assert {check.mode for check in report.checks if check.verdict == "fail"} == modes
    assert words in report.worst.cause
