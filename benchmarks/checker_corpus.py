"""Verdicts on the corpus of right and faulty functions, beside `jax.test_util.check_grads`.

Exits with 1 on any false verdict, or if over 5% are inconclusive.
"""

import argparse
import collections
import sys

import jax
import jax.test_util

from jaxnorm.testing import check_gradients
from tests.checker.gradient_corpus import DTYPES, FAULTY, RIGHT

GROUPS = {"right": (RIGHT, "pass"), "faulty": (FAULTY, "fail")}


def check_grads_verdict(case, args):
    try:
        jax.test_util.check_grads(jax.jit(case.f), args, order=2, modes=case.modes)
    except AssertionError:
        return "fail"
    return "pass"


def count_verdicts(cases, truth, dtype, seed):
    ours, theirs = collections.Counter(), collections.Counter()
    for name, case in cases.items():
        with jax.enable_x64(dtype == "float64"):
            args = case.arguments(dtype, seed)
            report = check_gradients(case.f, args, modes=case.modes, seed=seed)
            theirs[check_grads_verdict(case, args)] += 1
        ours[report.verdict] += 1
        if report.verdict != truth:
            print(f"{name}, {dtype}: {report}", file=sys.stderr)
    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print("| Functions | dtype | Correct | Inconclusive | False | `check_grads`: false |")
    print("|---|---|---|---|---|---|")
    total = false = inconclusive = 0
    for group in options.groups:
        cases, truth = GROUPS[group]
        lie = "fail" if truth == "pass" else "pass"
        for dtype in options.dtypes:
            ours, theirs = count_verdicts(cases, truth, dtype, options.seed)
            cells = f"{len(cases)} {group}", dtype, ours[truth], ours["inconclusive"], ours[lie]
            print("|", " | ".join(map(str, [*cells, theirs[lie]])), "|", flush=True)
            total += len(cases)
            false += ours[lie]
            inconclusive += ours["inconclusive"]
    return int(false > 0 or inconclusive > 0.05 * total)


if __name__ == "__main__":
    sys.exit(main())
