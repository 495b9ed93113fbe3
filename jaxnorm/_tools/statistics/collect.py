"""Runs a model over batches, and gathers its layers' tallies."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common.checks import InputError, InputTypeError
from jaxnorm._layers import accumulator as tallies
from jaxnorm._layers.accumulator import Tally
from jaxnorm._tools.trees import Path, name

Stored: TypeAlias = dict[Path, Mapping[str, Any]]
"""Each layer's batch statistics, by name."""
Tallies: TypeAlias = dict[Path, Tally]
Observer: TypeAlias = Callable[[list[Tally], Any], list[Tally]]
"""Runs the model on a batch, with a tally for each of its layers in turn."""


def call_model(model: Any, batch: Any) -> Any:
    """The default `call`. A batch of several parts often holds more than the model's input."""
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
    """Whether `jnp.asarray` would join inputs and targets, as those of an autoencoder."""
    shapes = {getattr(part, "shape", ()) for part in batch}
    return type(batch) in (tuple, list) and len(batch) > 1 and len(shapes) == 1 and shapes != {()}


def survey(observe: Observer, stored: Stored, batches: Iterable[Any], progress: bool) -> Tallies:
    """The tally over all batches of each layer that they reach, in the order of their calls."""
    if not stored:
        raise InputError("the model has no batch norm with running statistics.")
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Mapping | str):
        raise InputTypeError(
            f"batches must be an iterable of batches, but is {type(batches).__name__}. For one, "
            "pass [batch]."
        )
    from tqdm import tqdm  # Slow to import.

    blank = [tallies.empty(values["mean"]) for values in stored.values()]
    with tqdm(batches, "recalibrate", unit="batch", disable=not progress) as counted:
        total = _merge_pairwise(_observe(observe, blank, batch) for batch in counted)
    return _reached(dict(zip(stored, total, strict=True)))


def _observe(observe: Observer, blank: list[Tally], batch: Any) -> list[Tally]:
    try:
        with tallies.ranking():
            found = observe(blank, jax.tree.map(_traceable, batch))
    except Exception as error:
        if isinstance(error, InputError):
            error.complaint = str(error)  # With the layer's name.
        error.add_note(
            "Each batch runs as call(model, batch), by default model(batch), under jit and on a "
            "copy of the model. For another way, pass for example "
            "call=lambda model, batch: model(batch['image'], train=False)."
        )
        raise
    if isinstance(found[0].batches, jax.core.Tracer):
        raise InputError("it cannot be traced. Call it outside jit: it compiles the model itself.")
    # A loader may write its next batch into the same buffer.
    return jax.block_until_ready(found)


def _merge_pairwise(parts: Iterator[list[Tally]]) -> list[Tally]:
    """Merges as a binary counter carries, which keeps rounding from growing with the data."""
    stack: list[list[Tally]] = []

    def carry() -> None:
        stack.append(list(map(tallies.merge, stack.pop(), stack.pop())))

    for number, part in enumerate(parts, 1):
        stack.append(part)
        while number % 2 == 0:
            number //= 2
            carry()
    if not stack:
        raise InputError("batches is empty. If it is a generator, it may have been used up.")
    while len(stack) > 1:
        carry()
    return stack[0]


class _NotAnArray:
    """Stands for a file name or the like, which `jit` could take only by compiling every time."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputTypeError(
            "the model used a part of the batch that is neither an array nor a number, nor a "
            "pytree of them. Convert it in the iterable of batches."
        )

    __bool__ = __eq__ = __hash__ = __getattr__ = __getitem__ = __len__ = _refuse


jax.tree_util.register_pytree_node(_NotAnArray, lambda _: ((), None), lambda *_: _NotAnArray())


def _traceable(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | int | float):
        return leaf
    if isinstance(leaf, Mapping):  # Of a class that JAX does not know.
        return jax.tree.map(_traceable, dict(leaf))
    array = np.asarray(leaf)
    return (
        array if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool else _NotAnArray()
    )


def _reached(found: Tallies) -> Tallies:
    precedence = {
        path: float(tally.settings.precedence.max(initial=0)) for path, tally in found.items()
    }
    reached = sorted(filter(precedence.get, found), key=lambda path: -precedence[path])
    if missed := [name(path) for path in found if not precedence[path]]:
        complaint = (
            f"no batch was measured by {', '.join(missed)}. A layer has to be called, through the "
            "model that `call` is given and without update_stats=False. A subclass with a __call__ "
            "of its own has to derive from jaxnorm's BatchNorm instead of Flax's."
        )
        if not reached:
            raise InputError(complaint)
        warnings.warn(f"Some layers are left out: {complaint}", stacklevel=4)
    return {path: found[path] for path in reached}
