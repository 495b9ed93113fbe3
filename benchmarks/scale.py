"""Time per element as arrays grow, and an array of more than 2^31 elements. It needs 18 GB."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from benchmarks import jax_contenders, timing
from benchmarks.cases import Case

_WIDTH, _PERIOD, _COPIES = 1024, 1001, 2098


def _growth() -> None:
    timing.header(
        "Forward + backward, ns per element",
        "Size",
        "Ten times the size",
        "Stream: size",
        "Ten times",
    )
    for layer, shape in {
        "batch": (32, 56, 56, 128),
        "layer": (16, 1024, 768),
        "group": (8, 64, 64, 320),
    }.items():
        case = Case("", layer, shape, "float32", "float32")
        runs, sizes = {}, {}
        for factor in (1, 10):
            grown = dataclasses.replace(case, shape=(factor * shape[0], *shape[1:]))
            arrays, forward = jax_contenders.operands(grown), jax_contenders.function(grown, None)
            runs[0, factor] = jax_contenders.runner(forward, arrays, arrays["x"] + 1, True, True)
            runs[1, factor] = jax_contenders.stream(arrays["x"], True)
            sizes[factor] = math.prod(grown.shape)
        times = timing.race(runs, 3)
        cells = (f"{times[key] / sizes[key[1]] * 1e9:.2f}" for key in sorted(times))
        timing.row([f"{layer}, {sizes[1] / 1e6:.0f} M elements", *cells])


def _huge() -> None:
    """Copies of one block have the block's own statistics, so the block is the reference."""
    block = jax.random.normal(jax.random.key(0), (_PERIOD, _WIDTH), "bfloat16")
    x = jnp.broadcast_to(block, (_COPIES, _PERIOD, _WIDTH))
    scale = jnp.linspace(0.5, 1.5, _WIDTH)

    def step(function, implementation, x):
        def forward(x, scale):
            return jax.tree.leaves(function(x, scale, implementation=implementation))[0]

        y, pull_back = jax.vjp(forward, x, scale)
        # A cotangent far from parallel to y, in no memory of its own.
        dx, dscale = pull_back(jnp.abs(y))
        return [y[0], y[-1], dx[0], dx[-1], dscale / len(x)]

    for function in (jaxnorm.batch_norm, jaxnorm.layer_norm):
        run = jax.jit(step, static_argnums=(0, 1))
        pairs = zip(run(function, "numba", x), run(function, "xla", block[None]), strict=True)
        error = max(
            float(np.abs(np.float64(a) - np.float64(b)).max() / np.abs(np.float64(b)).max())
            for a, b in pairs
        )
        print(f"{function.__name__} of {x.size:,} bfloat16 elements: off by {error:.0e}")
        if not error <= 2**-7:
            raise SystemExit("That is more than one rounding.")


if __name__ == "__main__":
    timing.keep_freed_memory()
    _huge()
    print()
    _growth()
