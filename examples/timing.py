"""Interleaved timing, so that every function meets the same machine."""

import statistics
import time

import jax


def median_times(functions, arguments, rounds: int = 30) -> list[float]:
    """The median milliseconds of each function, after a call that compiles it. They take turns."""

    def once(function) -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        return 1e3 * (time.perf_counter() - start)

    times = [[once(function) for function in functions] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]
