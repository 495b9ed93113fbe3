"""Recalibrating and diagnosing the running statistics of a linen model."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax

from jaxnorm._common import checks
from jaxnorm._layers import accumulator, stream
from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._linen.intercept import replacing
from jaxnorm._tools.statistics import diagnosis, recalibration
from jaxnorm._tools.statistics.collect import RunBatch, Stored, call_model, collect_statistics
from jaxnorm._tools.trees import Path, name

type _Keys = jax.Array | dict[str, jax.Array] | None


def recalibrate[Variables: Mapping[str, Any]](
    model: nn.Module,
    variables: Variables,
    batches: Iterable[object],
    call: Callable[[Any, Any], object] = call_model,
    *,
    rngs: _Keys = None,
    progress: bool = True,
) -> Variables:
    """The variables, with each batch norm's running statistics pooled over all the batches.

    Every element counts alike, whatever the batches' sizes and masks. Each layer normalizes by its
    batch, whatever mode it is given, so call the model as for evaluation and dropout stays off.
    Flax's own BatchNorm works too. Frozen layers and channels with no data keep their values.

    Args:
        model: A linen module, which may be a bare layer.
        variables: Its variables, with `batch_stats`. They are not changed.
        batches: Any iterable of arrays or pytrees of them. It is read once, a batch at a time.
        call: Runs the bound model on a batch, under `jit`. By default, `model(batch)`.
        rngs: As for `apply`. Each batch gets keys of its own from them.
        progress: Whether to show a progress bar.

    Example:
        >>> layer = nn.BatchNorm()
        >>> batches = [jnp.array([[0.0], [1.0]]), jnp.array([[10.0], [11.0]])]
        >>> variables = layer.init(jax.random.key(0), batches[0], False)
        >>> stored = recalibrate(layer, variables, batches, progress=False)["batch_stats"]
        >>> print(stored["mean"], stored["var"])
        [5.5] [25.25]
    """
    with checks.error_context("recalibrate"):
        stored, run_batch = _prepare(model, variables, call, rngs)
        found = collect_statistics(run_batch, stored, batches, progress)
    for path, values in recalibration.new_statistics(stored, found).items():
        variables = _with_statistics(variables, path, values)
    return variables


def diagnose(
    model: nn.Module,
    variables: Mapping[str, Any],
    batch: object,
    call: Callable[[Any, Any], object] = call_model,
    *,
    rngs: _Keys = None,
) -> diagnosis.Diagnosis:
    """Compares each batch norm's running statistics with those of one batch.

    The model runs as in `recalibrate`, so one layer's stale statistics do not show in the next.

    Example:
        >>> layer, x = nn.BatchNorm(), jnp.array([[1.0], [5.0]])
        >>> diagnose(layer, layer.init(jax.random.key(0), x, False), x)
        layer    channels  median gap  max gap  min ratio  max ratio  dead  bad batch  bad running
        (model)         1           3        3          2          2     0          0            0
    """
    with checks.error_context("diagnose"):
        stored, run_batch = _prepare(model, variables, call, rngs)
        return diagnosis.compare(stored, collect_statistics(run_batch, stored, [batch], False))


def _layers(tree: object, path: Path = ()) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """Each part of `batch_stats` that is a batch norm's."""
    if isinstance(tree, Mapping) and not stream.is_stream(tree):
        if all(key in tree and not isinstance(tree[key], Mapping) for key in ("mean", "var")):
            yield path, tree
        for key, branch in tree.items():
            yield from _layers(branch, (*path, key))


def _with_statistics[Variables: Mapping[str, Any]](
    variables: Variables, path: Path, values: Mapping[str, object]
) -> Variables:
    """A copy with these values in one layer's batch statistics. Types and metadata are kept."""

    def replace(tree: Any, path: Path) -> Any:
        if path:
            return type(tree)({**tree, path[0]: replace(tree[path[0]], path[1:])})
        boxed = {key: nn.meta.replace_boxed(tree.get(key, 0), values[key]) for key in values}
        return type(tree)({**tree, **boxed})

    return replace(variables, ("batch_stats", *path))


def _prepare(
    model: nn.Module, variables: Mapping[str, Any], call: Callable[..., object], rngs: _Keys
) -> tuple[Stored, RunBatch]:
    if not isinstance(model, nn.Module) or not isinstance(variables, Mapping):
        raise checks.InputTypeError(
            f"it takes a linen module and its variables, but got {type(model).__name__} and "
            f"{type(variables).__name__}. The function for NNX is in jaxnorm.nnx."
        )
    if "batch_stats" not in variables:
        raise checks.InputError(
            f"the variables have no batch_stats, only {list(variables)}. Pass them as for apply: "
            "{'params': ..., 'batch_stats': ...}."
        )
    stored = dict(_layers(nn.meta.unbox(variables["batch_stats"])))
    mutable = [collection for collection in variables if collection != "params"]

    @jax.jit
    def run(
        variables: Mapping[str, Any],
        rngs: _Keys,
        number: int,
        accumulators: list[Accumulator],
        batch: object,
    ) -> list[Accumulator]:
        for path, total in zip(stored, accumulators, strict=True):
            variables = _with_statistics(variables, path, {accumulator.VARIABLE: total})
        rngs = jax.tree.map(lambda key: jax.random.fold_in(key, number), rngs)
        with replacing():
            _, updates = model.apply(variables, batch, method=call, rngs=rngs, mutable=mutable)
        layers = dict(_layers(updates["batch_stats"]))
        if missing := [name(path) for path in layers if path not in stored]:
            raise checks.InputError(
                f"batch_stats has no entry for {', '.join(missing)}. Take those from model.init."
            )
        return [layers[path][accumulator.VARIABLE] for path in stored]

    # Transfer once. NumPy arrays from a checkpoint would otherwise be copied for every batch.
    variables, numbers = jax.device_put(variables), itertools.count()

    def run_batch(accumulators: list[Accumulator], batch: object) -> list[Accumulator]:
        return run(variables, rngs, next(numbers), accumulators, batch)

    return stored, run_batch
