"""Recalibrating and diagnosing the running statistics of an NNX model."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxnorm._common import checks
from jaxnorm._layers.accumulator import Tally
from jaxnorm._nnx import convert as _convert
from jaxnorm._tools import trees
from jaxnorm._tools.statistics import diagnosis, recalibration
from jaxnorm._tools.statistics.collect import Observer, Stored, call_model, survey

Model = TypeVar("Model", bound=nnx.Module)


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    call: Callable[[Model, Any], Any] = call_model,
    *,
    progress: bool = True,
) -> None:
    """Sets each batch norm's running statistics to those pooled over all the batches, in place.

    Every element counts alike, whatever the batches' sizes and masks. A copy of the model runs, in
    `eval()` mode but with each layer normalizing by its batch. So nothing else changes, and on an
    error nothing does. Flax's own BatchNorm is served too. Frozen layers and channels with no data
    keep their values.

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
        stored, observe = _observer(model, call)
        found = survey(observe, stored, batches, progress)
    layers = _layers(model)
    for path, values in recalibration.settle(stored, found).items():
        for name, value in values.items():
            if hasattr(layers[path], name):
                getattr(layers[path], name).set_value(value)
            else:
                setattr(layers[path], name, nnx.BatchStat(value))


def diagnose(
    model: Model, batch: Any, call: Callable[[Model, Any], Any] = call_model
) -> diagnosis.Diagnosis:
    """Compares each batch norm's running statistics with those of one batch, and changes nothing.

    The model runs as in `recalibrate`, so one layer's stale statistics do not show in the next.

    Example:
        >>> diagnose(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [5.0]]))
        layer    channels  median gap  max gap  min ratio  max ratio  dead  bad batch  bad running
        (model)         1           3        3          2          2     0          0            0
    """
    with checks.error_context("diagnose"):
        stored, observe = _observer(model, call)
        return diagnosis.compare(stored, survey(observe, stored, [batch], False))


def _layers(model: Any) -> dict[trees.Path, Any]:
    return {
        path: module
        for path, module in _convert.modules(model).items()
        if isinstance(module, nnx.BatchNorm) and hasattr(module, "mean")
    }


def _warn_of_linen(model: Any) -> None:
    for path, module in _convert.modules(model).items():
        if isinstance(module, nnx.bridge.ToNNX) and nnx.state(module, nnx.BatchStat, graph=True):
            warnings.warn(
                f"The linen layers in {trees.name(path)} are left out. The functions for linen "
                "are in jaxnorm, not jaxnorm.nnx.",
                stacklevel=4,
            )


def _observer(model: Any, call: Callable[[Any, Any], Any]) -> tuple[Stored, Observer]:
    _warn_of_linen(model)
    copy = _convert.convert(model)
    for module in _convert.modules(copy).values():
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
    def run(keys: Any, rest: Any, tallies: list[Tally], batch: Any) -> Any:
        model = nnx.merge(graph, keys, rest, copy=True)
        layers = _layers(model)
        # Layers that share their statistics share a tally.
        shared: dict[int, nnx.Variable] = {}
        for path, tally in zip(stored, tallies, strict=True):
            layers[path].tally = shared.setdefault(id(layers[path].mean), nnx.BatchStat(tally))
        call(model, batch)
        tallies = [layers[path].tally.get_value() for path in stored]
        return tallies, nnx.state(model, nnx.RngState, graph=True)

    def observe(tallies: list[Tally], batch: Any) -> list[Tally]:
        nonlocal keys
        tallies, keys = run(keys, rest, tallies, batch)
        return tallies

    return stored, observe
