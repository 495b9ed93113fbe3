"""Compares unedited Flax models under `fuse` with the same models fused by hand, and with Flax.

On a CPU it times gradient steps and compilation. With `--h100` it counts bytes in programs that are
compiled for that card and not run, which has the same needs as `benchmarks.h100`.
"""

import argparse
import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jaxnorm
from benchmarks import h100, h100_steps, models, networks, timing

STYLES = ("Flax", "fused", "fuse")


def _inverted_residuals(parts, x, _):
    """MobileNet's blocks: expand, filter each channel on its own, and project."""
    width = x.shape[-1]
    x = parts.conv(x, width, 1, 1)
    for activation in ("relu6", jax.nn.hard_swish):
        h = parts.norm("BatchNorm", parts.conv(x, 4 * width, 1, 1), activation)
        h = parts.conv(h, 4 * width, 3, 3, feature_group_count=4 * width)
        h = parts.conv(parts.norm("BatchNorm", h, activation), width, 1, 1)
        x = parts.norm("BatchNorm", h, None, x)
    return x.mean((1, 2))


def _networks() -> dict[str, networks.Network]:
    """With a size, "cpu", at which a CPU takes some tens of milliseconds for a step."""
    shapes = {"tuned": (128, 56, 56, 32), "tiny": (2, 6, 6, 16)}
    known = [*networks.NETWORKS, networks.Network("MobileNet", _inverted_residuals, shapes)]
    on_a_cpu = {
        "Bottleneck ResNet": (16, 28, 28, 16),
        "MobileNet": (4, 28, 28, 16),
        "U-Net": (4, 32, 32, 64),
        "ViT": (8, 128, 128),
        "RMS decoder": (8, 128, 128),
    }
    return {
        each.name: networks.Network(each.name, each.body, each.shapes | {"cpu": shape})
        for name, shape in on_a_cpu.items()
        for each in known
        if each.name == name
    }


NETWORKS = _networks()


class NNXParts(nnx.Module):
    """`networks.Parts` in NNX. The first call creates the layers, and later ones reuse them."""

    def __init__(self, body: Callable, style: str, implementation: str | None) -> None:
        self.body, self.style, self.implementation = body, style, implementation
        self.layers, self.used = nnx.List(), 0

    def __call__(self, x):
        y = self.body(self, x, None)
        self.used = 0
        return y

    def _next(self, kind, *sizes, **options):
        if self.used == len(self.layers):
            self.layers.append(kind(*sizes, **options, rngs=nnx.Rngs(self.used)))
        self.used += 1
        return self.layers[self.used - 1]

    def dense(self, x, width):
        return self._next(nnx.Linear, x.shape[-1], width, use_bias=False, dtype=x.dtype)(x)

    def conv(self, x, width, *window, **options):
        options |= {"use_bias": False, "dtype": x.dtype}
        return self._next(nnx.Conv, x.shape[-1], width, window, **options)(x)

    def norm(self, kind, x, activation=None, residual=None):
        if self.style == "Flax":
            y = self._next(getattr(nnx, kind), x.shape[-1], dtype=x.dtype)(x)
            return models.written_out(y, activation, residual)
        options = {"activation": activation, "implementation": self.implementation}
        layer = self._next(getattr(jaxnorm.nnx, kind), x.shape[-1], dtype=x.dtype, **options)
        return layer(x, residual=residual)

    def add_and_norm(self, kind, x, update, _):
        if self.style == "Flax":
            return self.norm(kind, total := x + update), total
        layer = self._next(getattr(nnx, kind), x.shape[-1])
        parameters = [
            leaf[...] for leaf in (layer.scale, getattr(layer, "bias", None)) if leaf is not None
        ]
        function = jaxnorm.add_rms_norm if kind == "RMSNorm" else jaxnorm.add_layer_norm
        return function(update, x, *parameters, implementation=self.implementation)


class Step(NamedTuple):
    """A gradient step, from the parameters, the other variables and x."""

    function: Callable
    types: tuple

    @classmethod
    def of(cls, forward: Callable, *types) -> "Step":
        def loss(*arguments):
            y, state = forward(*arguments)
            return jnp.mean(y.astype("float32") ** 2), state

        return cls(jax.grad(loss, has_aux=True), types)

    def compile(self) -> jax.stages.Compiled:
        return jax.jit(self.function).lower(*self.types).compile()

    def arguments(self) -> tuple:
        def fill(kind):
            if kind.ndim == 1:
                return jnp.ones(kind.shape, kind.dtype)
            return networks.noise(kind.shape, kind.dtype, math.prod(kind.shape[:-1]) ** -0.5)

        *variables, x = self.types
        return *jax.tree.map(fill, variables), networks.noise(x.shape, x.dtype, 1)


def linen_step(build: Callable, x, style: str, implementation: str | None = None, *rest) -> Step:
    """`build` makes a module from a style of `benchmarks.models`. `rest` follows x in a call."""
    model = build("Flax" if style == "fuse" else style)
    apply = model.apply
    if style == "fuse":
        apply = jaxnorm.fuse(apply, implementation=implementation)

    def forward(parameters, others, x):
        return apply(others | {"params": parameters}, x, *rest, mutable=["batch_stats"])

    others = jax.eval_shape(model.init, jax.random.key(0), x, *rest)
    return Step.of(forward, others.pop("params"), others, x)


def nnx_step(body: Callable, x, style: str, implementation: str | None = None) -> Step:
    def build():
        model = NNXParts(body, "Flax" if style == "fuse" else style, implementation)
        model(jnp.zeros_like(x))
        return model

    graph, *variables = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    call = NNXParts.__call__
    if style == "fuse":
        call = jaxnorm.nnx.fuse(call, implementation=implementation)

    def forward(parameters, others, x):
        model = nnx.merge(graph, parameters, others, copy=True)
        return call(model, x), nnx.state(model, nnx.BatchStat)

    return Step.of(forward, *variables, x)


def network_step(name: str, api: str, size: str, dtype: str, style: str, implementation=None):
    network = NETWORKS[name]
    x = jax.ShapeDtypeStruct(network.shapes[size], dtype)
    if api == "NNX":
        return nnx_step(network.body, x, style, implementation)
    build = functools.partial(networks.Parts, network.body, implementation=implementation)
    return linen_step(build, x, style, implementation, None)


def model_step(kind: type, size: str, style: str, **options) -> Step:
    """Of one of `benchmarks.models`."""
    shape = kind.shape
    if size == "tiny":
        shape = (2, *(min(length, 8) for length in shape[1:-1]), shape[-1])
    build = functools.partial(kind, shape=shape, **options)
    return linen_step(build, jax.ShapeDtypeStruct(shape, "float32"), style)


def h100_cost(step: Step) -> h100_steps.Cost:
    with jax.default_device(h100.devices()[0]):
        return h100_steps.cost(step.compile())


def _ratios(flax: float, by_hand: float, ours: float) -> str:
    return f"{ours / by_hand:.2f}, {ours / flax:.2f}"


def _cases(size: str, dtype: str) -> Iterable[tuple[str, Callable[..., Step]]]:
    for name in NETWORKS:
        for api in ("linen", "NNX"):
            yield f"{name}, {api}", functools.partial(network_step, name, api, size, dtype)


def _steps(size: str, only: str, rounds: int) -> None:
    print("Ratios are those of fuse: over the form fused by hand, and over Flax.\n")
    timing.header("Step", "Flax, ms", "Time", "Flax, temporary MB", "Memory")
    kinds = models.ResNet, models.Transformer, models.UNetBlock, models.MLP
    cases = [(kind.__name__, functools.partial(model_step, kind, size)) for kind in kinds]
    for name, build in (*cases, *_cases(size, "float32")):
        if only not in name:
            continue
        runs, memory = {}, []
        for style in STYLES:
            compiled = (step := build(style)).compile()
            run = functools.partial(compiled, *step.arguments())
            runs[style] = lambda run=run: jax.block_until_ready(run())
            memory.append(compiled.memory_analysis().temp_size_in_bytes)
        times = [*timing.race(runs, rounds).values()]
        flax = f"{times[0] * 1e3:.1f}", f"{memory[0] / 1e6:.0f}"
        timing.row([name, flax[0], _ratios(*times), flax[1], _ratios(*memory)])


def _resnet50(size: str) -> None:
    steps = (model_step(models.ResNet50, size, style) for style in STYLES)
    memory = [step.compile().memory_analysis().temp_size_in_bytes for step in steps]
    print(
        f"\nResNet-50: Flax takes {memory[0] / 1e6:.0f} temporary MB. Ratios: {_ratios(*memory)}."
    )


def _compilation(size: str, rounds: int) -> None:
    def seconds(style):
        step = model_step(models.MLP, size, style, depth=50)
        jax.clear_caches()
        start = time.perf_counter(), time.process_time()
        step.compile()
        return time.perf_counter() - start[0], time.process_time() - start[1]

    results = [[seconds(style) for style in ("Flax", "fuse")] for _ in range(rounds)]
    flax, ours = jnp.array(results).min(0)
    print(
        f"\nTracing and compiling 50 layers: {ours[0]:.2f} s, {ours[0] / flax[0]:.2f} of Flax's "
        f"time and {ours[1] / flax[1]:.2f} of its processor time."
    )


def _for_an_h100(size: str, only: str, implementation: str) -> None:
    print("Ratios are those of fuse: over the form fused by hand, and over Flax.\n")
    timing.header("Step", "Flax, GB moved", "Bytes", "Memory", "Kernels")
    for name, build in _cases(size, "bfloat16"):
        if only in name:
            costs = [h100_cost(build(style, implementation)) for style in STYLES]
            ratios = (_ratios(*each) for each in zip(*costs, strict=True))
            timing.row([name, f"{costs[0].moved / 1e9:.1f}", *ratios])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h100", nargs="?", const="xla", choices=("xla", "mosaic"))
    parser.add_argument("--only", default="", help="a part of a row's name")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    size = "tiny" if options.tiny else "tuned" if options.h100 else "cpu"
    if options.h100:
        _for_an_h100(size, options.only, options.h100)
        return
    timing.keep_freed_memory()
    _steps(size, options.only, options.rounds)
    if options.only in "ResNet-50":
        _resnet50(size)
    if options.only in "compiling":
        _compilation(size, min(options.rounds, 3))


if __name__ == "__main__":
    main()
