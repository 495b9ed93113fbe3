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
    step, types = network.step(*options)
    with jax.default_device(h100.devices()[0]):
        return step.lower(*types).compile()


def cost(compiled: jax.stages.Compiled) -> Cost:
    moved = h100.traffic(compiled.as_text())
    return Cost(sum(moved.values()), compiled.memory_analysis().temp_size_in_bytes, len(moved))


def costs(network: networks.Network, size: str, dtype: str, styles, implementation="xla") -> dict:
    return {s: cost(compile_step(network, size, dtype, s, implementation)) for s in styles}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=networks.SIZES, default="tuned")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--implementation", default="xla")
    options = parser.parse_args()
    titles = "No norm", "Flax", "Swapped, over Flax", "Fused, over Flax"
    timing.header("GB moved, MB temporary, kernels", *titles)
    for network in networks.NETWORKS:
        none, flax, *ours = costs(
            network, options.size, options.dtype, models.STYLES, options.implementation
        ).values()
        plain = (f"{c.moved / 1e9:.1f}, {c.memory / 1e6:.0f}, {c.kernels}" for c in (none, flax))
        ratios = (", ".join(f"{ratio:.2f}" for ratio in each.over(flax)) for each in ours)
        timing.row([network.name, *plain, *ratios])


if __name__ == "__main__":
    main()
