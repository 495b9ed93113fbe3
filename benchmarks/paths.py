"""Times each way of running a layer, alone and inside a network, beside Flax.

Every figure is Flax's time over jaxnorm's, so above 1 jaxnorm is faster. The network is three
blocks of a convolution or a dense layer, the norm, and a ReLU that is not fused into it.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from benchmarks import jax_contenders, timing
from benchmarks.cases import Case

SHAPES = {
    "tuned": {"batch": (32, 28, 28, 64), "layer": (32, 196, 256), "group": (32, 20, 20, 128)},
    "other": {"batch": (32, 45, 45, 24), "layer": (32, 77, 600), "group": (32, 36, 36, 64)},
}
_DEPTH = 3


def _forward(model: Callable, parameters: list, x: jax.Array, other: jax.Array) -> object:
    return model(parameters, x)


def _gradient(model: Callable, parameters: list, x: jax.Array, dy: jax.Array) -> tuple:
    y, pull_back = jax.vjp(model, parameters, x)
    return y, *pull_back(dy)


def _forward_mode(model: Callable, parameters: list, x: jax.Array, tangent: jax.Array) -> object:
    return jax.jvp(model, (parameters, x), (parameters, tangent))


def _penalty(model: Callable, parameters: list, x: jax.Array, dy: jax.Array) -> object:
    def penalty(parameters, x):
        return jnp.mean(_gradient(model, parameters, x, dy)[2].astype(jnp.float32) ** 2)

    return jax.grad(penalty, (0, 1))(parameters, x)


def _per_example(model: Callable, parameters: list, x: jax.Array, dy: jax.Array) -> object:
    return jax.vmap(lambda x, dy: _gradient(model, parameters, x[None], dy[None])[:2])(x, dy)


@dataclasses.dataclass(frozen=True)
class Path:
    name: str
    run: Callable
    batch: int = 32
    frozen: bool = False
    """Whether batch norm uses its running statistics."""
    mesh: AxisType | None = None
    exported: bool = False


PATHS = [
    Path("Gradient", _gradient),
    Path("Forward mode", _forward_mode),
    Path("Gradient penalty", _penalty),
    Path("Per-example gradients", _per_example),
    Path("Inference, batch 1", _forward, batch=1, frozen=True),
    Path("Inference, batch 32", _forward, frozen=True),
    Path("Frozen fine-tuning", _gradient, frozen=True),
    Path("Explicit mesh", _gradient, mesh=AxisType.Explicit),
    Path("Automatic mesh", _gradient, mesh=AxisType.Auto),
    Path("Exported gradient", _gradient, exported=True),
]


def _model(norm: jax_contenders.Function, parameters: list, x: jax.Array) -> jax.Array:
    for block in parameters:
        block = dict(block)
        if (kernel := block.pop("kernel", None)) is None:
            return norm(block | {"x": x})
        if x.ndim == 4:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        else:
            x = x @ kernel
        x = jax.nn.relu(norm(block | {"x": x}))
    return x


def _arguments(case: Case, in_network: bool) -> tuple[list, jax.Array]:
    block = jax_contenders.operands(case)
    x = block.pop("x")
    if not in_network:
        return [block], x
    shape = (3, 3) * (x.ndim == 4) + (case.channels,) * 2
    kernels = jax_contenders.noise([jax.ShapeDtypeStruct(shape, x.dtype)] * _DEPTH, seed=2)
    return [block | {"kernel": kernel * math.prod(shape[:-1]) ** -0.5} for kernel in kernels], x


def programs(path: Path, layer: str, in_network: bool, options: argparse.Namespace) -> tuple:
    """jaxnorm's and Flax's compiled programs, and their arguments."""
    shape = (path.batch, *SHAPES[options.size][layer][1:])
    kind = "inference" if path.frozen and layer == "batch" else layer
    case = Case(path.name, kind, shape, options.dtype, options.dtype)
    parameters, x = _arguments(case, in_network)
    other, mesh = jax_contenders.noise(x, seed=3), None
    if path.mesh is not None:
        mesh = jax.make_mesh((2,), ("batch",), (path.mesh,))
        parameters = jax.device_put(parameters, NamedSharding(mesh, jax.P()))
        x, other = jax.device_put((x, other), NamedSharding(mesh, jax.P("batch")))

    def compiled(norm: jax_contenders.Function) -> jax.stages.Compiled:
        run = jax.jit(functools.partial(path.run, functools.partial(_model, norm)))
        if path.exported:
            run = jax.jit(jax.export.export(run)(parameters, x, other).call)
        with jax.set_mesh(mesh):
            return run.lower(parameters, x, other).compile()

    norms = jax_contenders.pair(case, options.interface, options.implementation)
    return [compiled(norm) for norm in norms], (parameters, x, other)


def _ratio(path: Path, layer: str, in_network: bool, options: argparse.Namespace) -> float:
    both, arguments = programs(path, layer, in_network, options)
    runs = {
        name: lambda program=program: jax.block_until_ready(program(*arguments))
        for name, program in zip(("jaxnorm", "Flax"), both, strict=True)
    }
    ours, flax = (
        np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(run())])
        for run in runs.values()
    )
    # This only catches a different job: where a ReLU's input is near 0, its gates differ.
    if not np.linalg.norm(ours - flax) <= 0.2 * np.linalg.norm(flax):
        raise SystemExit(f"{path.name}, {layer}: the results differ from Flax's.")
    times = timing.race(runs, options.rounds)
    return times["Flax"] / times["jaxnorm"]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the paths' names")
    parser.add_argument("--where", nargs="+", choices=["alone", "network"])
    parser.add_argument("--interface", choices=["function", "linen", "nnx"], default="linen")
    parser.add_argument("--implementation", choices=["xla", "numba", "autodiff"])
    parser.add_argument("--size", choices=SHAPES, default="tuned")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--avx2", action="store_true", help="keep every contender from AVX-512")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def main() -> None:
    options = parser().parse_args()
    timing.keep_freed_memory()
    if options.avx2:
        timing.limit_to_avx2()
    jax.config.update("jax_num_cpu_devices", 2)
    places = options.where or ["alone", "network"]
    columns = [(layer, place) for place in places for layer in SHAPES[options.size]]
    timing.header("Path", *(f"{layer}, {place}" for layer, place in columns))
    ratios = []
    for path in PATHS:
        if any(part in path.name for part in options.only):
            ratios.append([_ratio(path, n, place == "network", options) for n, place in columns])
            timing.row([path.name, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    timing.summarize(zip(*ratios, strict=True))


if __name__ == "__main__":
    main()
