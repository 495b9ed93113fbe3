"""Times whole gradient steps, since a kernel also stops XLA from fusing across it."""

import argparse
import time

import jax
import numpy as np

from benchmarks import models, timing


def _step(model, variables):
    def loss(parameters, x):
        y, state = model.apply(variables | {"params": parameters}, x, mutable=["batch_stats"])
        return (y**2).mean(), state

    return jax.jit(jax.grad(loss, has_aux=True))


def _lower(model):
    x = jax.random.normal(jax.random.key(0), model.shape)
    variables = jax.jit(model.init)(jax.random.key(1), x)
    step = _step(model, variables)
    return lambda: step.lower(variables["params"], x), (variables["params"], x)


def temporary_bytes(model) -> int:
    """Of a gradient step, which is compiled and not run."""
    x = jax.ShapeDtypeStruct(model.shape, "float32")
    types = jax.eval_shape(model.init, jax.random.key(0), x)
    zeros = jax.tree.map(lambda kind: np.zeros(kind.shape, kind.dtype), types)
    return (
        _step(model, zeros).lower(types["params"], x).compile().memory_analysis().temp_size_in_bytes
    )


def measure(contenders: dict, rounds: int) -> tuple[dict[str, float], dict[str, int]]:
    """The seconds and the temporary bytes of each model's gradient step."""
    runs, memory = {}, {}
    for name, model in contenders.items():
        lower, arguments = _lower(model)
        compiled = lower().compile()
        runs[name] = lambda f=compiled, a=arguments: jax.block_until_ready(f(*a))
        memory[name] = compiled.memory_analysis().temp_size_in_bytes
    return timing.race(runs, rounds), memory


def _steps(rounds: int) -> None:
    timing.header("Step, ms (temporary MB)", *models.STYLES, "Fused norm's time over Flax's")
    for kind in (models.ResNet, models.Transformer, models.UNetBlock, models.MLP):
        times, memory = measure({style: kind(style) for style in models.STYLES}, rounds)
        cells = (f"{times[style] * 1e3:.1f} ({memory[style] / 1e6:.0f})" for style in models.STYLES)
        share = (times["fused"] - times["none"]) / (times["Flax"] - times["none"])
        timing.row([kind.__name__, *cells, f"{share:.2f}"])


def _resnet50() -> None:
    print()
    timing.header("ResNet-50, temporary MB", *models.STYLES[1:])
    flax = temporary_bytes(models.ResNet50("Flax"))
    for implementation in ("numba", "xla"):
        ours = (temporary_bytes(models.ResNet50(s, implementation)) for s in models.STYLES[2:])
        timing.row([implementation, *(f"{size / 1e6:.0f}" for size in (flax, *ours))])


def _compilation() -> None:
    def build(style):
        lower, _ = _lower(models.MLP(style, depth=50))
        jax.clear_caches()
        start = time.perf_counter()
        lower().compile()
        return time.perf_counter() - start

    flax, ours = map(min, zip(*((build("Flax"), build("swapped")) for _ in range(3)), strict=True))
    print(f"\nTracing and compiling 50 layers: {ours:.2f} s, {ours / flax:.2f} of Flax's time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    timing.keep_freed_memory()
    _steps(rounds)
    _resnet50()
    _compilation()
