"""Times single layers beside Flax, PyTorch and a plain stream over memory.

Every figure but the first is a contender's time over jaxnorm's, so above 1 jaxnorm is faster.
"""

import argparse

import jax
import numpy as np

from benchmarks import cases, jax_contenders, timing, torch_contenders
from benchmarks.cases import Case

_OUTLIER = 20
"""Beyond this ratio XLA has compiled Flax's layer badly, which would flatter the means."""


def _contenders(case: Case, options: argparse.Namespace, backward: bool) -> dict:
    arrays = jax_contenders.operands(case)
    ours, flax = jax_contenders.pair(case, options.interface, options.implementation)
    if options.exported:
        ours, flax = (jax_contenders.exported(forward, arrays) for forward in (ours, flax))
    cotangent = jax_contenders.noise(jax.eval_shape(ours, arrays), seed=1)
    found = {
        name: jax_contenders.runner(forward, arrays, cotangent, backward, not options.eager)
        for name, forward in {"jaxnorm": ours, "Flax": flax}.items()
    }
    found["PyTorch"] = torch_contenders.runner(case, arrays, cotangent, backward, False)
    if options.torch_compile:
        found["torch.compile"] = torch_contenders.runner(case, arrays, cotangent, backward, True)
    check_agreement(case, found)
    return found | {"Stream": jax_contenders.stream(arrays["x"], backward)}


def check_agreement(case: Case, contenders: dict) -> None:
    """The peers round intermediates to half precision, so this only catches a different job."""
    tolerance = 0.1 if "16" in case.dtype else 1e-3

    def fetch(leaf):
        return torch_contenders.as_numpy(leaf[-1:] if leaf.shape == case.shape else leaf)

    results = {
        name: [fetch(leaf) for leaf in jax.tree.leaves(run())] for name, run in contenders.items()
    }
    for name, leaves in results.items():
        for ours, theirs in zip(results["jaxnorm"], leaves, strict=True):
            if "16" in case.dtype and "torch" in name.lower() and ours.shape[1:] != case.shape[1:]:
                continue  # It sums parameter gradients in half precision, and is 10% off or more.
            difference = np.linalg.norm(ours - theirs) / np.linalg.norm(ours)
            if not difference <= tolerance:
                raise SystemExit(f"{case}: {name} differs from jaxnorm by {difference:.1e}.")


def _plot(path: str, chosen: list[Case], peers: list[str], ratios: list[list[float]]) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 1 + 0.16 * len(chosen)), layout="constrained")
    for peer, marker, column in zip(peers, "os^x", zip(*ratios, strict=True), strict=False):
        axes.scatter(column, [str(case) for case in chosen], s=16, marker=marker, label=peer)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Time over jaxnorm's", ylim=(len(chosen), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params("y", labelsize=7)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=len(peers))
    figure.savefig(path, dpi=100)


def main() -> None:
    suites = cases.suites()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=[*suites, "drawn"], default=["core"])
    parser.add_argument("--only", default="", help="time the cases whose line contains this")
    parser.add_argument(
        "--passes", nargs="+", choices=["forward", "both"], default=["forward", "both"]
    )
    parser.add_argument("--interface", choices=["function", "linen", "nnx"], default="function")
    parser.add_argument("--implementation", choices=["xla", "numba", "autodiff"])
    parser.add_argument("--eager", action="store_true", help="without jax.jit")
    parser.add_argument("--exported", action="store_true", help="ours and Flax's, by jax.export")
    parser.add_argument("--torch-compile", action="store_true", help="needs a C++ compiler")
    parser.add_argument("--default-allocator", action="store_true")
    parser.add_argument("--avx2", action="store_true", help="keep every contender from AVX-512")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0, help="for the drawn shapes")
    parser.add_argument("--plot", help="a file to draw the last table in")
    options = parser.parse_args()
    if not options.default_allocator:
        timing.keep_freed_memory()
    if options.avx2:
        timing.limit_to_avx2()
    suites["drawn"] = cases.drawn(options.seed)
    chosen = [
        case
        for name in options.suite
        for case in suites[name]
        if options.only in str(case)
        and (options.interface == "function" or jax_contenders.has_module(case))
    ]
    if not chosen:
        parser.error(f"no case of {options.suite} matches {options.only!r}")

    peers = ["Flax", "PyTorch", *["torch.compile"] * options.torch_compile, "Stream"]
    for passes in options.passes:
        print("\nForward + backward\n" if passes == "both" else "\nForward\n")
        timing.header("Case", "jaxnorm, ms", *peers)
        ratios = []
        for case in chosen:
            with jax.enable_x64(case.dtype == "float64"):
                times = timing.race(_contenders(case, options, passes == "both"), options.rounds)
            ratios.append([times[peer] / times["jaxnorm"] for peer in peers])
            timing.row([case, f"{times['jaxnorm'] * 1e3:.3f}", *(f"{r:.2f}" for r in ratios[-1])])
        usual = [row for row in ratios if row[0] <= _OUTLIER] or ratios
        timing.summarize(zip(*usual, strict=True), blanks=1)
        print(f"\nThese leave out {len(ratios) - len(usual)} cases with Flax over {_OUTLIER}.")
    if options.plot:
        _plot(options.plot, chosen, peers, ratios)


if __name__ == "__main__":
    main()
