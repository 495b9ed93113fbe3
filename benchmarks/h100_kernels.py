"""Compiles the Mosaic kernels for an H100, and reports what the assembler made of them.

It has the same needs as `benchmarks.h100`.
"""

import collections
import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import h100, jax_contenders, timing
from benchmarks.cases import Case

WIDTHS = (64, 128, 320, 768, 1024, 1280, 2048, 4096, 5120, 8192, 16384)


def rows(layer: str, width: int) -> Case:
    """16,384 rows, or as many more as make 16 million elements."""
    return h100.case(layer, (max(2**14, 2**24 // width), width))


CASES = [
    *(rows(layer, width) for layer in ("layer", "rms") for width in WIDTHS),
    rows("add_rms", 4096),
    h100.case("group", (16, 64, 64, 320), activation="silu"),
    h100.case("group", (32, 32, 32, 640), activation="silu"),
]


class Report(NamedTuple):
    passes: float
    registers: list[int]
    """For a thread of each kernel."""
    spilled_bytes: int
    accesses: dict[int, int]
    """How many instructions load or store each number of bytes of global memory."""


def _printed_by(run: Callable[[], float]) -> tuple[float, str]:
    """The compiler prints from C++, past `sys.stdout`."""
    with tempfile.TemporaryFile("w+") as file, contextlib.ExitStack() as stack:
        for descriptor in (1, 2):
            stack.callback(os.close, saved := os.dup(descriptor))
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        result = run()
        file.seek(0)
        return result, file.read()


def report(case: Case) -> Report:
    """A process compiles a kernel once, so it can report on it only once."""
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")
    passes, text = _printed_by(lambda: h100.passes(case, jax_contenders.function(case, "mosaic")))
    accesses = re.findall(r"\b(?:ld|st)(?:\.global)?(?:\.nc)?(?:\.v(\d))?\.[busf](\d+)", text)
    return Report(
        passes,
        [int(count) for count in re.findall(r"Used (\d+) registers", text)],
        sum(map(int, re.findall(r"(\d+) bytes spill stores", text))),
        collections.Counter(int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses),
    )


if __name__ == "__main__":
    timing.header("Forward + backward", "Passes", "Registers", "Spilled bytes", "Accesses by bytes")
    for case in CASES:
        passes, registers, spilled, accesses = report(case)
        timing.row([case, f"{passes:.2f}", registers, spilled, dict(sorted(accesses.items()))])
