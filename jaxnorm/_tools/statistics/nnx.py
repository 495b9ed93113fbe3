"""Recalibrating and diagnosing the running statistics of an NNX model."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx

from jaxnorm._common import checks
from jaxnorm._layers import accumulator
from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._nnx import convert
from jaxnorm._tools import trees
from jaxnorm._tools.statistics import diagnosis, recalibration
from jaxnorm._tools.statistics.collect import RunBatch, Stored, call_model, collect_statistics


def recalibrate[Model: nnx.Module](
    model: Model,
    batches: Iterable[object],
    call: Callable[[Model, Any], object] = call_model,
    *,
    progress: bool = True,
) -> None:
    """Sets each batch norm's running statistics to those pooled over all the batches, in place.

    Every element counts alike, whatever the batches' sizes and masks. A copy of the model runs, in
    `eval()` mode but with each layer normalizing by its batch. So only the statistics change, and
    after an error nothing has. Flax's own BatchNorm works too. Frozen layers and channels with no
    data keep their values.

    Args:
        model: An NNX module, which may be a bare layer.
        batches: Any iterable of arrays or pytrees of them. It is read once, a batch at a time.
        call: Runs the model that it is given on a batch, under `jit`. By default, `model(batch)`.
        progress: Whether to show a progress bar.

    Example:
        >>> layer = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> batches = [jnp.array([[0.0], [1.0]]), jnp.array([[10.0], [11.0]])]
        >>> recalibrate(layer, batches, progress=False)
        >>> print(layer.mean[...], layer.var[...])
        [5.5] [25.25]
    """
    with checks.error_context("recalibrate"):
        stored, run_batch = _prepare(model, call)
        found = collect_statistics(run_batch, stored, batches, progress)
    layers = _layers(model)
    for path, values in recalibration.new_statistics(stored, found).items():
        for name, value in values.items():
            if hasattr(layers[path], name):
                getattr(layers[path], name).set_value(value)
            else:
                setattr(layers[path], name, nnx.BatchStat(value))


def diagnose[Model: nnx.Module](
    model: Model, batch: object, call: Callable[[Model, Any], object] = call_model
) -> diagnosis.Diagnosis:
    """Compares each batch norm's running statistics with those of one batch, and changes nothing.

    The model runs as in `recalibrate`, so one layer's stale statistics do not show in the next.

    Example:
        >>> diagnose(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [5.0]]))
        layer    channels  median gap  max gap  min ratio  max ratio  dead  bad batch  bad running
        (model)         1           3        3          2          2     0          0            0
    """
    with checks.error_context("diagnose"):
        stored, run_batch = _prepare(model, call)
        return diagnosis.compare(stored, collect_statistics(run_batch, stored, [batch], False))


def _layers(model: nnx.Module) -> dict[trees.Path, nnx.BatchNorm]:
    return {
        path: module
        for path, module in convert.modules(model).items()
        if isinstance(module, nnx.BatchNorm) and hasattr(module, "mean")
    }


def _warn_of_linen(model: nnx.Module) -> None:
    for path, module in convert.modules(model).items():
        if isinstance(module, nnx.bridge.ToNNX) and nnx.state(module, nnx.BatchStat, graph=True):
            warnings.warn(
                f"The linen layers in {trees.name(path)} are left out. The functions for linen "
                "are in jaxnorm, not jaxnorm.nnx.",
                stacklevel=4,
            )


def _prepare[Model: nnx.Module](
    model: Model, call: Callable[[Model, object], object]
) -> tuple[Stored, RunBatch]:
    _warn_of_linen(model)
    copy = convert.converted(model)
    for module in convert.modules(copy).values():
        module.eval()
    stored: Stored = {
        path: {
            name: getattr(layer, name)[...]
            for name in ("mean", "var", "count")
            if isinstance(getattr(layer, name, None), nnx.Variable)
        }
        for path, layer in _layers(model).items()
    }
    graph, state = nnx.split(copy, graph=True)
    keys, rest = nnx.split_state(state, nnx.RngState, ...)

    @jax.jit
    def run(
        keys: nnx.State, rest: nnx.State, accumulators: list[Accumulator], batch: object
    ) -> tuple[list[Accumulator], nnx.State]:
        model = nnx.merge(graph, keys, rest, copy=True)
        layers = _layers(model)
        # Layers that share their statistics share an accumulator.
        shared: dict[int, nnx.Variable] = {}
        for path, total in zip(stored, accumulators, strict=True):
            variable = shared.setdefault(id(layers[path].mean), nnx.BatchStat(total))
            setattr(layers[path], accumulator.VARIABLE, variable)
        call(model, batch)
        accumulators = [getattr(layers[path], accumulator.VARIABLE).get_value() for path in stored]
        return accumulators, nnx.state(model, nnx.RngState, graph=True)

    def run_batch(accumulators: list[Accumulator], batch: object) -> list[Accumulator]:
        nonlocal keys
        accumulators, keys = run(keys, rest, accumulators, batch)
        return accumulators

    return stored, run_batch
