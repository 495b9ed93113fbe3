"""Interleaved timing, so that every contender meets the same machine."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence

_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}
_AVX2 = {
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_BURST_SECONDS = 0.012


def _restart_with(variables: dict[str, str]) -> None:
    if not variables.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | variables)


def keep_freed_memory() -> None:
    """Restarts the process with glibc told to keep freed memory, or page faults swamp the times."""
    _restart_with(_ALLOCATOR)


def limit_to_avx2() -> None:
    """Restarts the process with XLA, PyTorch and the kernels told to leave AVX-512 alone."""
    from jaxnorm._backends.numba import machine

    _restart_with(_AVX2)
    triple = machine.processor()[0]
    machine.processor = lambda: (triple, "x86-64-v3", "+avx2,+fma,+f16c")


def queued(run: Callable[[], object], wait: Callable, calls: int) -> Callable[[], object]:
    """Several calls and one wait, so that a device need not idle while Python starts the next."""

    def together() -> object:
        for _ in range(calls - 1):
            run()
        wait(results := run())
        return results

    return together


def _burst(run: Callable[[], object]) -> float:
    times, start = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - start < _BURST_SECONDS:
        before = time.perf_counter()
        run()
        times.append(time.perf_counter() - before)
    # The first calls meet the previous contender's spinning threads and its data in the cache.
    return statistics.median(times[len(times) // 2 :])


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's seconds per call: the best of its bursts, which take turns."""
    for run in contenders.values():
        run()
    results = [{name: _burst(run) for name, run in contenders.items()} for _ in range(rounds)]
    return {name: min(result[name] for result in results) for name in contenders}


def row(cells: Iterable[object]) -> None:
    """Prints a line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    row(titles)
    row(["---"] * len(titles))


def summarize(columns: Iterable[Sequence[float]], blanks: int = 0) -> None:
    """Ends a table of ratios. `blanks` columns lie between its titles and these."""
    columns = list(columns)
    summaries = {
        "Geometric mean": statistics.geometric_mean,
        "Median": statistics.median,
        "Lowest": min,
    }
    for title, summary in summaries.items():
        row([title, *[""] * blanks, *(f"{summary(column):.2f}" for column in columns)])
