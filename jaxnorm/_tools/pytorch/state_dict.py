"""Matching the keys of a PyTorch state dict to a model's layers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, InputTypeError, Shape
from jaxnorm._tools import trees
from jaxnorm._tools.pytorch import stacks, wrappers
from jaxnorm._tools.pytorch.slots import Layer, Misfit, Slot
from jaxnorm._tools.pytorch.stacks import Stack
from jaxnorm._tools.pytorch.tensors import KEYS, to_numpy
from jaxnorm._tools.trees import Path

type Rename = Callable[[str], str | None] | None
type StateDict = Mapping[str, object]


def read(
    layers: Sequence[Layer], state: StateDict, root: str, rename: Rename, stack_axis: int
) -> dict[Path, jax.Array]:
    """New values by the variables' paths, or one error that lists every problem.

    `root` is what every key starts with.
    """
    if not isinstance(state, Mapping):
        raise InputTypeError(
            f"state must map names to tensors or arrays, but is a {type(state).__name__}. Pass "
            "model.state_dict(), or what safetensors' load_file returns."
        )
    if checks.integer("stack_axis", stack_axis) < 0:
        raise InputError(f"stack_axis counts from the front, but is {stack_axis}.")
    if not layers:
        raise InputError("found no normalization layer with variables to load.")
    named = [(layer, _key_prefix(layer.path, _with_dot(root), rename)) for layer in layers]
    chosen = [(layer, prefix) for layer, prefix in named if prefix is not None]
    reader = _Reader(state, stack_axis, {prefix for _, prefix in chosen})
    for layer, prefix in chosen:
        _check_weights_are_known(layer, prefix)
        reader.read(layer, prefix)
    reader.check_for_strays()
    if not (reader.problems or reader.values) and any(layer.slots for layer in layers):
        reader.problems.append(
            "the state has no key for any norm"
            if chosen
            else "`rename` returned None for every norm"
        )
    if reader.problems:
        raise InputError(
            "nothing was loaded. Check `prefix`, `rename` and the layers' arguments:"
            f"{_listed(reader.problems)}\nThe state's first keys are {list(state)[:3]}."
        )
    # Not an error, since `recalibrate` can repair a checkpoint only once it is loaded.
    if reader.bad_values:
        warnings.warn(
            f"Some of PyTorch's values will give wrong or NaN results:{_listed(reader.bad_values)}"
            "\nCheck the checkpoint and the layers' dtypes. `recalibrate` repairs running "
            "statistics.",
            stacklevel=3,
        )
    slots = {path: slot for layer in layers for path, slot in layer.slots.items()}
    return {
        path: jax.device_put(value, _placement(slots[path].old))
        for path, value in reader.values.items()
    }


def _with_dot(path: str) -> str:
    return f"{path.removesuffix('.')}." if path else ""


def _key_prefix(path: Path, root: str, rename: Rename) -> str | None:
    """What the keys of the layer at this path start with, or None if `rename` skips it."""
    ours = ".".join(map(str, path))
    theirs = rename(ours) if rename else ours
    return None if theirs is None else root + _with_dot(theirs)


def _listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - 12} more"] if len(lines) > 12 else []
    return "".join(f"\n  {line}" for line in (*lines[:12], *more))


def _check_weights_are_known(layer: Layer, prefix: str) -> None:
    if layer.needs_weights:
        raise InputError(
            f"the layer for {prefix + 'weight'!r} has a zero-centred scale, and a state dict "
            "does not say what its weights are. Pass weights='gain' if the output is xhat * "
            "weight, as in PyTorch's own layers, or weights='offset' if it is xhat * (1 + "
            "weight), as in Gemma."
        )


class _Reader:
    """Collects the values of one `read`, and all that is wrong with them."""

    def __init__(self, state: StateDict, stack_axis: int, taken: set[str]) -> None:
        self.state, self.stack_axis, self.taken = state, stack_axis, taken
        self.keys = [str(key) for key in state]
        self.values: dict[Path, np.ndarray] = {}
        self.problems: list[str] = []
        self.bad_values: list[str] = []
        self.used: set[str] = set()
        self.owners: dict[str, Layer] = {}

    def read(self, layer: Layer, prefix: str) -> None:
        try:
            stack = self._locate(layer, prefix)
        except Misfit as reason:
            self.problems.append(f"{prefix.removesuffix('.')!r} {reason}")
            return
        starts = tuple(stack.prefixes)
        # A state that holds only the other norms leaves a wrapper as it is.
        if layer.is_wrapper and not any(
            key.startswith(starts) or key.endswith(wrappers.ENDINGS) for key in self.keys
        ):
            return
        self.owners |= dict.fromkeys(starts, layer)
        self.used |= {start + name for start in starts for name in layer.ignored}
        for path, slot in layer.slots.items():
            if (value := self._read_slot(slot, stack)) is not None:
                self.values[path] = value

    def check_for_strays(self) -> None:
        unused = [key for key in self.keys if key not in self.used]
        for prefix, layer in self.owners.items():
            names = [key.removeprefix(prefix) for key in unused if key.startswith(prefix)]
            self.problems += [
                f"{prefix + name!r} would be lost, as the layer has no such variable. Take it out "
                "of the state if it is not needed"
                for name in names
                if not layer.has_children or "." not in name or name.startswith("parametrizations.")
            ]

    def _key(self, slot: Slot, prefix: str) -> str | None:
        return next((prefix + name for name in slot.names if prefix + name in self.state), None)

    def _locate(self, layer: Layer, prefix: str) -> Stack:
        slot = next(iter(layer.slots.values()), None)
        if slot is None or any(self._key(other, prefix) for other in layer.slots.values()):
            return Stack([prefix])
        return stacks.find(prefix, slot, self.stack_axis, self.keys, self.taken) or Stack([prefix])

    def _read_slot(self, slot: Slot, stack: Stack) -> np.ndarray | None:
        old, keys = slot.old, [self._key(slot, prefix) for prefix in stack.prefixes]
        if slot.initial is not None and not any(keys):
            return np.full(old.shape, slot.initial if trees.is_abstract(old) else old, old.dtype)
        axes = range(self.stack_axis, self.stack_axis + len(stack.shape))
        shape = tuple(size for axis, size in enumerate(old.shape) if axis not in axes)
        if old.shape[axes.start : axes.stop] != stack.shape:
            self.problems.append(
                f"{stack.prefixes[0] + slot.names[0]!r} is for a variable of shape {old.shape}, "
                f"which has no stack of shape {stack.shape} along stack_axis={self.stack_axis}"
            )
            return None
        parts = [self._read_key(slot, prefix, shape) for prefix in stack.prefixes]
        found = [part for part in parts if part is not None]
        if len(found) < len(parts):
            return None
        return np.moveaxis(np.stack(found).reshape(stack.shape + shape), range(len(axes)), axes)

    def _read_key(self, slot: Slot, prefix: str, shape: Shape) -> np.ndarray | None:
        if (key := self._key(slot, prefix)) is None:
            endings = tuple(f".{prefix}{name}" for name in slot.names)
            near = [f" (there is {other!r})" for other in self.keys if other.endswith(endings)]
            self.problems.append(f"{prefix + slot.names[0]!r} is missing{''.join(near[:1])}")
            return None
        self.used.add(key)
        try:
            value = slot.convert(to_numpy(repr(key), self.state[key]), shape)
            if value.shape != shape:
                raise Misfit(f"has shape {value.shape}, but the layer needs {shape}")
        except Misfit as reason:
            self.problems.append(f"{key!r} {reason}")
            return None
        with np.errstate(over="ignore"):  # The next line names the key.
            value = value.astype(slot.old.dtype)
        if not np.isfinite(value).all():
            self.bad_values.append(f"{key!r} is not finite in {value.dtype}")
        elif key.endswith((KEYS["var"], KEYS["count"])) and (value < 0).any():
            self.bad_values.append(f"{key!r} is negative")
        return value


def _placement(old: Any) -> jax.sharding.Sharding | jax.P | None:
    """Where to put a new value: as the old one, if that is committed or is abstract and sharded."""
    sharding = old.sharding if getattr(old, "committed", hasattr(old, "sharding")) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else old.sharding.spec
    return sharding
