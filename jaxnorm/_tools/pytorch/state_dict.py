"""Matching the keys of a PyTorch state dict to a model's norms."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxnorm._common.checks import InputError, InputTypeError
from jaxnorm._tools.pytorch.layers import KEYS, array
from jaxnorm._tools.trees import Path

Rename: TypeAlias = Callable[[str], str | None] | None
Weights: TypeAlias = Literal["gain", "offset"] | None
State: TypeAlias = Mapping[str, Any]

# How the keys of PyTorch's weight_norm and spectral_norm end, as hooks and as parametrizations.
_WRAPPER_KEYS = ("weight_g", "weight_v", "weight_u", ".original0", ".original1", "._u", "._v")


class Slot(NamedTuple):
    """A norm that is to be loaded."""

    path: Path
    variables: dict[str, Any]
    """Its present arrays, or their shapes and dtypes, by our names."""
    zero_centered_scale: bool = False
    flat_rank: int = 1
    """How many feature axes a variable of rank 1 stands for."""
    has_children: bool = False
    """Whether it holds other layers, whose keys then lie under its path too."""


def read(
    slots: Sequence[Slot],
    wrappers: Sequence[Path],
    state: State,
    prefix: str,
    rename: Rename,
    weights: Weights,
) -> list[dict[str, jax.Array]]:
    """New values for every slot, or an error that names all that is wrong.

    `wrappers` are the paths of the model's weight and spectral norms, which cannot be loaded.
    """
    if not isinstance(state, Mapping):
        raise InputTypeError(
            f"state must map names to tensors or arrays, but is a {type(state).__name__}. Pass "
            "model.state_dict(), or what safetensors' load_file returns."
        )
    if weights not in (None, "gain", "offset"):
        raise InputError(f"weights must be 'gain', 'offset' or None, but is {weights!r}.")
    root = _as_stem(prefix)
    stems = [_stem(slot.path, root, rename) for slot in slots]
    chosen = [(slot, stem) for slot, stem in zip(slots, stems, strict=True) if stem is not None]
    if weights is None:
        _check_no_offsets(chosen)
    known = {stem + key for _, stem in chosen for key in KEYS.values()}
    others = [str(key) for key in state if key not in known and str(key).startswith(root)]
    faults: list[str] = []
    for path in wrappers:
        if (stem := _stem(path, root, rename)) is not None:
            faults += _wrapper_faults(path, stem, others)
    if not slots and not faults:
        raise InputError("found no normalization layer with variables to load.")
    for slot, stem in chosen:
        faults += _stray_keys(slot, stem, others)
    loaded = [
        {} if stem is None else _read_layer(slot, state, stem, weights, faults)
        for slot, stem in zip(slots, stems, strict=True)
    ]
    if not faults and any(slot.variables for slot in slots) and not any(loaded):
        faults.append("`rename` returned None for every norm")
    if faults:
        raise InputError(
            "nothing was loaded. Check `prefix`, `rename` and the layers' arguments:"
            f"{_listed(faults)}\nThe state's first keys are {list(state)[:3]}."
        )
    _warn_of_bad_values(stems, loaded)
    return [
        {
            name: jax.device_put(value, _placement(slot.variables[name]))
            for name, value in values.items()
        }
        for slot, values in zip(slots, loaded, strict=True)
    ]


def _as_stem(path: str) -> str:
    return f"{path.removesuffix('.')}." if path else ""


def _stem(path: Path, root: str, rename: Rename) -> str | None:
    """What the keys of the layer at this path start with, or None if it is to be left."""
    ours = ".".join(map(str, path))
    theirs = rename(ours) if rename else ours
    return None if theirs is None else root + _as_stem(theirs)


def _listed(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - 12} more"] if len(lines) > 12 else []
    return "".join(f"\n  {line}" for line in (*lines[:12], *more))


def _check_no_offsets(chosen: Sequence[tuple[Slot, str]]) -> None:
    for slot, stem in chosen:
        if slot.zero_centered_scale and "scale" in slot.variables:
            raise InputError(
                f"the layer for {stem + 'weight'!r} has a zero-centred scale, and a state dict "
                "does not say what its weights are. Pass weights='gain' if the output is xhat * "
                "weight, as in PyTorch's own layers, or weights='offset' if it is xhat * (1 + "
                "weight), as in Gemma."
            )


def _wrapper_faults(path: Path, stem: str, keys: Collection[str]) -> list[str]:
    own = [key for key in keys if key.startswith(stem)]
    # The two models may name the layer differently, as a wrapper adds a level to ours.
    found = own or [key for key in keys if key.endswith(_WRAPPER_KEYS)]
    if not found:
        return []
    ours = ".".join(map(str, path))
    return [
        f"{', '.join(map(repr, found[:4]))} would be lost, as the weight or spectral norm at "
        f"{ours!r} cannot be loaded. Set its variables with dense_kernel_from_torch or "
        f"conv_kernel_from_torch, and have `rename` return None for {ours!r}"
    ]


def _stray_keys(slot: Slot, stem: str, keys: Collection[str]) -> list[str]:
    names = [key.removeprefix(stem) for key in keys if key.startswith(stem)]
    return [
        f"{stem + name!r} would be lost, as the layer has no such variable. Take it out of the "
        "state if it is not needed"
        for name in names
        if not slot.has_children or "." not in name or name.startswith("parametrizations.")
    ]


def _read_layer(
    slot: Slot, state: State, stem: str, weights: Weights, faults: list[str]
) -> dict[str, np.ndarray]:
    values = {}
    for name, ending in KEYS.items():
        key, old = stem + ending, slot.variables.get(name)
        if old is None:
            # Without momentum=None, the count has no effect in PyTorch either.
            if key in state and name != "count":
                faults.append(f"{key!r} would be lost, as the layer has no {name}")
            continue
        if key in state:
            value = array(repr(key), state[key])
        elif name == "count":  # As in PyTorch, the layer keeps its own.
            value = np.array(0 if isinstance(old, jax.ShapeDtypeStruct) else old)
        else:
            near = [other for other in state if str(other).endswith(f".{key}")]
            faults.append(f"{key!r} is missing" + (f" (there is {near[0]!r})" if near else ""))
            continue
        if name == "count" and value.size == 1:
            value = np.full(old.shape, value.item())
        if slot.flat_rank > 1 and value.ndim == slot.flat_rank and value.size == old.size:
            value = value.reshape(old.shape)
        if value.shape != old.shape:
            faults.append(f"{key!r} has shape {value.shape}, but the layer needs {old.shape}")
            continue
        if name == "scale" and slot.zero_centered_scale != (weights == "offset"):
            value = value.astype(np.float64) + (1 if weights == "offset" else -1)
        with np.errstate(over="ignore"):  # `_warn_of_bad_values` names the key.
            values[name] = value.astype(old.dtype)
    return values


def _warn_of_bad_values(
    stems: Sequence[str | None], loaded: Sequence[dict[str, np.ndarray]]
) -> None:
    """Not an error, since `recalibrate` can repair a checkpoint only once it is loaded."""
    complaints = []
    for stem, values in zip(stems, loaded, strict=True):
        for name, value in values.items():
            if not np.isfinite(value).all():
                complaints.append(f"'{stem}{KEYS[name]}' is not finite in {value.dtype}")
            elif name in ("var", "count") and (value < 0).any():
                complaints.append(f"'{stem}{KEYS[name]}' is negative")
    if complaints:
        warnings.warn(
            f"Some of PyTorch's values will give wrong or NaN results:{_listed(complaints)}\n"
            "Check the checkpoint and the layers' dtypes. `recalibrate` repairs running "
            "statistics.",
            stacklevel=4,
        )


def _placement(old: Any) -> Any:
    """A committed array keeps its devices, and an abstract one the sharding that it plans."""
    sharding = old.sharding if getattr(old, "committed", hasattr(old, "sharding")) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else old.sharding.spec
    return sharding
