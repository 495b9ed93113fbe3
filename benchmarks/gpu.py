"""Tests and times jaxnorm on an NVIDIA GPU, within fifteen minutes.

The conformance suite runs first, on XLA and on the Mosaic kernels. Then whole steps are timed
beside Flax's, and single layers beside Flax, PyTorch, torch.compile and a device copy.
Whatever does not fit in the time is named, and makes the exit status 1.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_SUITE = [f"tests/core/test_{name}.py" for name in ("accuracy", "fused", "functions", "gradients")]
_SUITE_SECONDS = 230
_STEPS_SECONDS = 400
_TOTAL_SECONDS = 890


def _stage(title: str, arguments: list[str], seconds: float) -> bool:
    """Each stage has a process of its own, so that a hung or crashed kernel stops no other."""
    print(f"\n# {title}\n", flush=True)
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        start_new_session=True,
    )
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        print(f"\n{title}: stopped unfinished after {seconds:.0f} s.")
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--reduced", action="store_true", help="a few small cases, which also run on a CPU"
    )
    reduced = parser.parse_args().reduced
    end = time.monotonic() + _TOTAL_SECONDS
    if not reduced and not _stage("Device", ["-m", "benchmarks.gpu_times", "--check"], 60):
        return 1
    chosen = ["-k", "test_moments"] if reduced else ["-n", "auto", "-k", "not accelerator"]
    suite = _stage(
        "Conformance", ["-m", "pytest", "-q", "-m", "", *chosen, *_SUITE], _SUITE_SECONDS
    )
    smallest = ["--size", "tiny", "--only", "Masked"] * reduced
    steps = _stage("Whole steps", ["-m", "benchmarks.gpu_steps", *smallest], _STEPS_SECONDS)
    arguments = ["-m", "benchmarks.gpu_times", *["--reduced"] * reduced]
    layers = _stage("Single layers", arguments, end - time.monotonic())
    return 0 if suite and steps and layers else 1


if __name__ == "__main__":
    sys.exit(main())
