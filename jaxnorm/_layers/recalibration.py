"""Runs a model over batches, and turns its layers' tallies into running statistics."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._functions.call import to_moments
from jaxnorm._functions.checks import InputError, InputTypeError
from jaxnorm._layers import running
from jaxnorm._layers import tally as tallies
from jaxnorm._layers.tally import Tally

Path: TypeAlias = tuple[Any, ...]
Stored: TypeAlias = dict[Path, Mapping[str, Any]]
"""Each layer's batch statistics, by name."""
Tallies: TypeAlias = dict[Path, Tally]
Observer: TypeAlias = Callable[[list[Tally], Any], list[Tally]]
"""Runs the model on a batch, with a tally for each of its layers in turn."""


def name(path: Path) -> str:
    return "/".join(map(str, path)) or "(model)"


def call_model(model: Any, batch: Any) -> Any:
    try:
        return model(batch)
    except Exception as error:
        error.add_note(
            "The model was called as model(batch). For another way, pass for example "
            "call=lambda model, batch: model(batch['image'], train=False)."
        )
        raise


def survey(observe: Observer, stored: Stored, batches: Iterable[Any], progress: bool) -> Tallies:
    """The tally over all batches of each layer that they reach."""
    if not stored:
        raise InputError("the model has no batch norm with running statistics.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputTypeError(f"batches must be iterable, but is {type(batches).__name__}.")
    from tqdm import tqdm  # Slow to import.

    blank = [tallies.empty(values["mean"]) for values in stored.values()]
    # Merging pairwise, as a binary counter carries, keeps rounding from growing with the data.
    stack: list[list[Tally]] = []
    with tqdm(batches, "recalibrate", unit="batch", disable=not progress) as counted:
        for number, batch in enumerate(counted, 1):
            # A loader may write its next batch into the same buffer.
            stack.append(jax.block_until_ready(observe(blank, _numeric(batch))))
            while number % 2 == 0:
                number //= 2
                stack.append(list(map(tallies.merge, stack.pop(), stack.pop())))
    if not stack:
        raise InputError("batches is empty. If it is a generator, it may have been used up.")
    while len(stack) > 1:
        stack.append(list(map(tallies.merge, stack.pop(), stack.pop())))
    return _reached(dict(zip(stored, stack[0], strict=True)))


def _numeric(batch: Any) -> Any:
    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | int | float):
            return leaf
        array = np.asarray(leaf)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise InputTypeError(
                f"a batch must hold only arrays and numbers, but batch{jax.tree_util.keystr(path)} "
                f"is {type(leaf).__name__}. Pass an iterable of batches, without such entries."
            )
        return array

    return jax.tree.map_with_path(convert, batch)


def _reached(found: Tallies) -> Tallies:
    reached = {path: tally for path, tally in found.items() if np.any(tally.settings.reached)}
    if missed := [name(path) for path in found if path not in reached]:
        complaint = (
            f"no batch was measured by {', '.join(missed)}. A layer has to be called, without "
            "update_stats=False, and be jaxnorm's or Flax's with no __call__ of its own."
        )
        if not reached:
            raise InputError(complaint)
        warnings.warn(f"Some layers are left out: {complaint}", stacklevel=4)
    return reached


def settle(stored: Stored, found: Tallies) -> Stored:
    """The new batch statistics of each layer that is not frozen."""
    found = {path: tally for path, tally in found.items() if not np.any(tally.settings.frozen)}
    if spoiled := [name(path) for path, tally in found.items() if np.any(tally.spoiled)]:
        warnings.warn(
            f"Some batches were not finite at {', '.join(spoiled)}, and are left out of the "
            "channels concerned. `diagnose` lists those for one batch.",
            stacklevel=3,
        )
    return {path: _settle(stored[path], tally) for path, tally in found.items()}


def _settle(old: Mapping[str, Any], tally: Tally) -> dict[str, Any]:
    mean, var, members = to_moments(tally.summary)
    if np.any(tally.settings.unbiased):
        var = running.corrected(var, members)
    old = {"count": jnp.zeros_like(members, jnp.float32), **old}
    mean, var = running.stored_like(old["mean"], mean), running.stored_like(old["var"], var)
    sound = jnp.isfinite(mean) & jnp.isfinite(var)

    def replaced(name: str, new: jax.Array, fewest: int) -> jax.Array:
        before = old[name]
        value = jnp.where(sound & (members >= fewest), new, before.astype(new.dtype))
        placed = isinstance(before, jax.Array) and before.committed
        return jax.device_put(value, before.sharding) if placed else value

    settled = {"mean": replaced("mean", mean, 1), "var": replaced("var", var, 2)}
    if np.any(tally.settings.counts_updates):
        settled["count"] = replaced("count", tally.batches.astype(jnp.float32), 2)
    return settled
