"""Times whole gradient steps on a GPU: with no norm, with Flax's, and with each of jaxnorm's forms.

Each of jaxnorm's cells is its time over Flax's, then the time that its norms add over the time that
Flax's add.
"""

import argparse
import concurrent.futures

import jax
import numpy as np

from benchmarks import networks, timing

_CALLS = 4


def _check_agreement(name: str, found, expected) -> None:
    """Compares the loss and the gradient's norm, as styles name their parameters differently."""

    def summary(results):
        (loss, _), gradients = jax.device_get(results)
        return loss, np.linalg.norm([np.linalg.norm(g.ravel()) for g in jax.tree.leaves(gradients)])

    np.testing.assert_allclose(summary(found), summary(expected), rtol=0.03, err_msg=name)


def measure(network: networks.Network, size: str, dtype: str, contenders: dict) -> dict[str, float]:
    """The seconds that each contender's step takes."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {}
        for name, options in contenders.items():
            step, types = network.step(size, dtype, *options)
            jobs[name] = pool.submit(step.lower(*types).compile), networks.arguments(types)
        runs = {
            name: timing.queued(
                lambda step=job.result(), args=args: step(*args),  # noqa: B008
                jax.block_until_ready,
                _CALLS,
            )
            for name, (job, args) in jobs.items()
        }
    for name in list(runs)[2:]:
        _check_agreement(f"{network.name}, {name}", runs[name](), runs["Flax"]())
    return {name: seconds / _CALLS for name, seconds in timing.race(runs, rounds=3).items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=networks.SIZES, default="tuned")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--only", default="", help="a part of a network's name")
    options = parser.parse_args(arguments)
    kernels = "mosaic" if jax.default_backend() == "gpu" else "numba"
    contenders = {"No norm": ("none",), "Flax": ("Flax",)} | {
        f"{style.title()}, {name}": (style, name)
        for name in ("xla", kernels)
        for style in ("swapped", "fused")
    }
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    timing.header("Step", "No norm, ms", "Flax, ms", *list(contenders)[2:])
    for network in networks.NETWORKS:
        if options.only in network.name:
            none, flax, *ours = measure(network, options.size, options.dtype, contenders).values()
            ratios = (f"{t / flax:.2f}, {(t - none) / (flax - none):.2f}" for t in ours)
            timing.row([network.name, f"{none * 1e3:.2f}", f"{flax * 1e3:.2f}", *ratios])


if __name__ == "__main__":
    main()
