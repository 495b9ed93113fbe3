"""Counts bytes, temporary memory and kernels in whole gradient steps compiled for an H100.

It has the same needs as `benchmarks.h100`. Nothing is run.
"""

import argparse
from typing import NamedTuple

import jax

from benchmarks import h100, models, networks, timing


class Cost(NamedTuple):
    moved: float
    """Bytes that the kernels read and write."""
    memory: float
    kernels: float

    def over(self, other: "Cost") -> "Cost":
        return Cost(*(ours / theirs for ours, theirs in zip(self, other, strict=True)))


def compile_step(network: networks.Network, *options) -> jax.stages.Compiled:
    step, arguments = network.step(*options)
    types = jax.eval_shape(arguments)
    with jax.default_device(h100.devices()[0]):
        return step.lower(*types).compile()


def cost(compiled: jax.stages.Compiled) -> Cost:
    moved = h100.traffic(compiled.as_text())
    return Cost(sum(moved.values()), compiled.memory_analysis().temp_size_in_bytes, len(moved))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=networks.SIZES, default="tuned")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--implementation", default="xla")
    options = parser.parse_args()
    timing.header("GB moved, MB temporary, kernels", *models.STYLES)
    for network in networks.NETWORKS:
        costs = {
            style: cost(
                compile_step(network, options.size, options.dtype, style, options.implementation)
            )
            for style in models.STYLES
        }
        cells = [
            f"{moved / 1e9:.1f}, {memory / 1e6:.0f}, {n}" for moved, memory, n in costs.values()
        ]
        ratios = [costs[style].over(costs["Flax"]) for style in ("swapped", "fused")]
        timing.row([network.name, *cells[:2], *(", ".join(f"{r:.2f}" for r in c) for c in ratios)])


if __name__ == "__main__":
    main()
