"""Second-order checks of two hard group norms, with new data and directions for every seed.

Exits with 1 unless all pass.
"""

import argparse
import collections
import sys

from jaxnorm.testing import check_gradients
from tests.checker.gradient_corpus import GROUP_NORMS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of seeds")
    options = parser.parse_args()

    all_passed = True
    for dtype, case in GROUP_NORMS.items():
        verdicts = collections.Counter()
        for seed in range(options.start, options.start + options.count):
            report = check_gradients(case.f, case.arguments(dtype, seed), seed=seed)
            verdicts[report.verdict] += 1
            if not report:
                all_passed = False
                print(f"{dtype}, seed {seed}: {report}", file=sys.stderr)
        print(f"group norm, {dtype} {case.shapes[0]}: {dict(verdicts)}", flush=True)
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
