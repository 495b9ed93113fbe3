"""Times single layers on a GPU, beside Flax, PyTorch and a device copy.

A share is the least that a layer could move (x and y forward; x, dy and dx backward; and a fused
sum's two arrays) over what a device copy moves in the same time. Backward is the time of both
passes less that of the forward pass.
"""

import argparse
import dataclasses

import jax
import torch

from benchmarks import cases, jax_contenders, layers, timing, torch_contenders
from benchmarks.cases import Case

_KERNELS = "mosaic" if jax.default_backend() == "gpu" else "numba"


def _shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*(min(size, 8) for size in shape[:-1]), 64)


def _layer(case: Case, calls: int) -> None:
    arrays = jax_contenders.operands(case)
    forwards = {
        "jaxnorm": jax_contenders.function(case, None),
        _KERNELS: jax_contenders.function(case, _KERNELS),
        "Flax": jax_contenders.module(case, "linen", False),
    }
    cotangent = jax_contenders.noise(jax.eval_shape(forwards["jaxnorm"], arrays), seed=1)
    runs = {"copy": jax_contenders.stream(arrays["x"], False, calls)}
    for backward in (False, True):
        found = {
            name: jax_contenders.runner(forward, arrays, cotangent, backward, True, calls)
            for name, forward in forwards.items()
        }
        for name, compiled in {"PyTorch": False, "torch.compile": True}.items():
            found[name] = torch_contenders.runner(
                case, arrays, cotangent, backward, compiled, calls
            )
        runs |= {(name, backward): run for name, run in found.items()}
    layers.check_agreement(case, found)

    times = timing.race(runs, rounds=3)
    one_pass = times["copy"] / 2
    ideal = (4, 4) if case.layer == "add_rms" else (2, 3)
    for name in found:
        forward, both = times[name, False], times[name, True]
        shares = ideal[0] * one_pass / forward, ideal[1] * one_pass / (both - forward)
        speed = f"{both / calls * 1e3:.3f}", f"{times['Flax', True] / both:.2f}"
        timing.row([case, name, *speed, *(f"{share:.0%}" for share in shares)])
    timing.row([case, f"copy: {arrays['x'].nbytes * calls / one_pass / 1e9:.0f} GB/s", *[""] * 4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reduced", action="store_true")
    parser.add_argument("--check", action="store_true", help="only look for the GPU")
    options = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}\n")
    if not options.reduced and not (jax.default_backend() == "gpu" and torch.cuda.is_available()):
        raise SystemExit("JAX and PyTorch both need a CUDA GPU. Without one, pass --reduced.")
    if options.check:
        return

    chosen = cases.suites()["gpu"]
    if options.reduced:
        chosen = [dataclasses.replace(chosen[0], shape=_shrunk(chosen[0].shape))]
    titles = "Both passes, ms", "Speed over Flax's", "Share forward", "Share backward"
    timing.header("Case", "Contender", *titles)
    for case in chosen:
        _layer(case, calls=20)


if __name__ == "__main__":
    main()
