"""Runs a model over batches, and collects the moments of each batch norm's input."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common.checks import InputError, InputTypeError
from jaxnorm._layers import accumulator
from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._tools.trees import Path, name

type Stored = dict[Path, Mapping[str, jax.Array]]
"""The values of each layer's batch statistics, by name."""
type Accumulators = dict[Path, Accumulator]
type RunBatch = Callable[[list[Accumulator], object], list[Accumulator]]
"""Runs the model on a batch, which adds to an accumulator for each layer in `Stored`."""


def call_model(model: Callable[..., object], batch: object) -> object:
    """The default `call`: `model(batch)`, with advice if the batch may hold labels as well."""
    if not isinstance(batch, tuple | list | Mapping) or not batch:
        return model(batch)
    part = next(iter(batch)) if isinstance(batch, Mapping) else 0
    advice = (
        f"Each batch is a {type(batch).__name__}, and the model was given all of it. Say how to "
        f"call the model, as in call=lambda model, batch: model(batch[{part!r}])."
    )
    if _would_be_stacked(batch):
        raise InputTypeError(
            f"a layer would take the batch's parts for one array. {advice} If it does take them "
            "all, pass call=lambda model, batch: model(batch)."
        )
    try:
        return model(batch)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputTypeError(f"{error}\n{advice}") from error


def _would_be_stacked(batch: Collection[object]) -> bool:
    """Whether `jnp.asarray` would silently stack the parts, such as an autoencoder's (x, x)."""
    shapes = {getattr(part, "shape", ()) for part in batch}
    return type(batch) in (tuple, list) and len(batch) > 1 and len(shapes) == 1 and shapes != {()}


def collect_statistics(
    run: RunBatch, stored: Stored, batches: Iterable[object], progress: bool
) -> Accumulators:
    """The moments over all batches for each layer that is called, in the order of the calls."""
    if not stored:
        raise InputError("the model has no batch norm with running statistics.")
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Mapping | str):
        raise InputTypeError(
            f"batches must be an iterable of batches, but is {type(batches).__name__}. For one, "
            "pass [batch]."
        )
    from tqdm import tqdm  # Slow to import.

    blank = [accumulator.empty(values["mean"]) for values in stored.values()]
    with tqdm(batches, "recalibrate", unit="batch", disable=not progress) as counted:
        total = _merge_pairwise(_run_batch(run, blank, batch) for batch in counted)
    return _in_call_order(dict(zip(stored, total, strict=True)))


def _run_batch(run: RunBatch, blank: list[Accumulator], batch: object) -> list[Accumulator]:
    try:
        with accumulator.numbering_calls():
            found = run(blank, jax.tree.map(_traceable, batch))
    except Exception as error:
        if isinstance(error, InputError):
            error.complaint = str(error)  # Keeps the layer's name when the tool adds its own.
        error.add_note(
            "Each batch runs as call(model, batch), by default model(batch), under jit and on a "
            "copy of the model. For another way, pass for example "
            "call=lambda model, batch: model(batch['image'], train=False)."
        )
        raise
    if isinstance(found[0].batches, jax.core.Tracer):
        raise InputError("it cannot be traced. Call it outside jit: it compiles the model itself.")
    # Wait, as a data loader may overwrite this batch's buffer with the next one.
    return jax.block_until_ready(found)


def _merge_pairwise(parts: Iterator[list[Accumulator]]) -> list[Accumulator]:
    """Pairwise summation over a stream: rounding error and memory grow only with log(n)."""
    stack: list[list[Accumulator]] = []

    def merge_last_two() -> None:
        stack.append(list(map(accumulator.merge, stack.pop(), stack.pop())))

    for number, part in enumerate(parts, 1):
        stack.append(part)
        while number % 2 == 0:
            number //= 2
            merge_last_two()
    if not stack:
        raise InputError("batches is empty. If it is a generator, it may have been used up.")
    while len(stack) > 1:
        merge_last_two()
    return stack[0]


class _NotAnArray:
    """Replaces a file name or the like in a batch. As a static argument it would recompile."""

    def _refuse(self, *_: object) -> NoReturn:
        raise InputTypeError(
            "the model used a part of the batch that is neither an array nor a number, nor a "
            "pytree of them. Convert it in the iterable of batches."
        )

    __bool__ = __eq__ = __hash__ = __getattr__ = __getitem__ = __len__ = _refuse


jax.tree_util.register_pytree_node(_NotAnArray, lambda _: ((), None), lambda *_: _NotAnArray())


def _traceable(leaf: object) -> object:
    """A leaf of a batch, in a form that `jit` accepts."""
    if isinstance(leaf, jax.Array | int | float):
        return leaf
    if isinstance(leaf, Mapping):  # Of a class that JAX does not know.
        return jax.tree.map(_traceable, dict(leaf))
    array = np.asarray(leaf)
    return (
        array if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool else _NotAnArray()
    )


def _in_call_order(found: Accumulators) -> Accumulators:
    """Drops the layers that were never called, with a warning."""
    first_calls = {
        path: float(total.layer.inverse_call_number.max(initial=0)) for path, total in found.items()
    }
    reached = sorted(filter(first_calls.get, found), key=lambda path: -first_calls[path])
    if missed := [name(path) for path in found if not first_calls[path]]:
        complaint = (
            f"no batch was measured by {', '.join(missed)}. A layer has to be called, through the "
            "model that `call` is given and without update_stats=False. A subclass with a __call__ "
            "of its own has to derive from jaxnorm's BatchNorm instead of Flax's."
        )
        if not reached:
            raise InputError(complaint)
        warnings.warn(f"Some layers are left out: {complaint}", stacklevel=4)
    return {path: found[path] for path in reached}
