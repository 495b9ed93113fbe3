"""Matching the keys of a PyTorch state dict to a model's norms."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxnorm._common.checks import InputError, InputTypeError
from jaxnorm._tools.pytorch.tensors import KEYS, to_numpy
from jaxnorm._tools.trees import Leaf, Path

Rename: TypeAlias = Callable[[str], str | None] | None
Weights: TypeAlias = Literal["gain", "offset"] | None
StateDict: TypeAlias = Mapping[str, object]

# How the keys of PyTorch's weight_norm and spectral_norm end, as hooks and as parametrizations.
_WRAPPER_KEYS = ("weight_g", "weight_v", "weight_u", ".original0", ".original1", "._u", "._v")


class Norm(NamedTuple):
    """A norm that is to be loaded."""

    path: Path
    variables: dict[str, Leaf]
    """Its current arrays, which may be abstract, under our names."""
    zero_centered_scale: bool = False
    feature_rank: int = 1
    """How many axes of x its features span. NNX flattens them in a variable; PyTorch does not."""
    has_children: bool = False
    """Whether it holds other layers, whose keys then share its prefix."""


def read(
    norms: Sequence[Norm],
    wrappers: Sequence[Path],
    state: StateDict,
    root: str,
    rename: Rename,
    weights: Weights,
) -> list[dict[str, jax.Array]]:
    """New values for every norm, or one error that lists every problem.

    `wrappers` are the paths of the model's weight and spectral norms, which cannot be loaded.
    `root` is what every key starts with.
    """
    if not isinstance(state, Mapping):
        raise InputTypeError(
            f"state must map names to tensors or arrays, but is a {type(state).__name__}. Pass "
            "model.state_dict(), or what safetensors' load_file returns."
        )
    if weights not in (None, "gain", "offset"):
        raise InputError(f"weights must be 'gain', 'offset' or None, but is {weights!r}.")
    root = _with_dot(root)
    prefixes = [_key_prefix(norm.path, root, rename) for norm in norms]
    chosen = [
        (norm, prefix) for norm, prefix in zip(norms, prefixes, strict=True) if prefix is not None
    ]
    if weights is None:
        _check_no_offsets(chosen)
    known = {prefix + key for _, prefix in chosen for key in KEYS.values()}
    others = [str(key) for key in state if key not in known and str(key).startswith(root)]
    problems: list[str] = []
    for path in wrappers:
        if (prefix := _key_prefix(path, root, rename)) is not None:
            problems += _wrapper_problems(path, prefix, others)
    if not norms and not problems:
        raise InputError("found no normalization layer with variables to load.")
    for norm, prefix in chosen:
        problems += _stray_keys(norm, prefix, others)
    loaded = [
        {} if prefix is None else _read_layer(norm, state, prefix, weights, problems)
        for norm, prefix in zip(norms, prefixes, strict=True)
    ]
    if not problems and any(norm.variables for norm in norms) and not any(loaded):
        problems.append("`rename` returned None for every norm")
    if problems:
        raise InputError(
            "nothing was loaded. Check `prefix`, `rename` and the layers' arguments:"
            f"{_listed(problems)}\nThe state's first keys are {list(state)[:3]}."
        )
    _warn_of_bad_values(prefixes, loaded)
    return [
        {
            name: jax.device_put(value, _placement(norm.variables[name]))
            for name, value in values.items()
        }
        for norm, values in zip(norms, loaded, strict=True)
    ]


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


def _check_no_offsets(chosen: Sequence[tuple[Norm, str]]) -> None:
    for norm, prefix in chosen:
        if norm.zero_centered_scale and "scale" in norm.variables:
            raise InputError(
                f"the layer for {prefix + 'weight'!r} has a zero-centred scale, and a state dict "
                "does not say what its weights are. Pass weights='gain' if the output is xhat * "
                "weight, as in PyTorch's own layers, or weights='offset' if it is xhat * (1 + "
                "weight), as in Gemma."
            )


def _wrapper_problems(path: Path, prefix: str, keys: Collection[str]) -> list[str]:
    own = [key for key in keys if key.startswith(prefix)]
    # A wrapper adds a level to our path, so PyTorch's keys may be under another prefix.
    found = own or [key for key in keys if key.endswith(_WRAPPER_KEYS)]
    if not found:
        return []
    ours = ".".join(map(str, path))
    return [
        f"{', '.join(map(repr, found[:4]))} would be lost, as the weight or spectral norm at "
        f"{ours!r} cannot be loaded. Set its variables with dense_kernel_from_torch or "
        f"conv_kernel_from_torch, and have `rename` return None for {ours!r}"
    ]


def _stray_keys(norm: Norm, prefix: str, keys: Collection[str]) -> list[str]:
    names = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    return [
        f"{prefix + name!r} would be lost, as the layer has no such variable. Take it out of the "
        "state if it is not needed"
        for name in names
        if not norm.has_children or "." not in name or name.startswith("parametrizations.")
    ]


def _read_layer(
    norm: Norm, state: StateDict, prefix: str, weights: Weights, problems: list[str]
) -> dict[str, np.ndarray]:
    values = {}
    for name, ending in KEYS.items():
        key, old = prefix + ending, norm.variables.get(name)
        if old is None:
            # Without momentum=None, the count has no effect in PyTorch either.
            if key in state and name != "count":
                problems.append(f"{key!r} would be lost, as the layer has no {name}")
            continue
        if key in state:
            value = to_numpy(repr(key), state[key])
        elif name == "count":  # PyTorch too keeps the layer's count if the key is missing.
            value = np.array(0 if isinstance(old, jax.ShapeDtypeStruct) else old)
        else:
            near = [other for other in state if str(other).endswith(f".{key}")]
            problems.append(f"{key!r} is missing" + (f" (there is {near[0]!r})" if near else ""))
            continue
        if name == "count" and value.size == 1:
            value = np.full(old.shape, value.item())
        if norm.feature_rank > 1 and value.ndim == norm.feature_rank and value.size == old.size:
            value = value.reshape(old.shape)
        if value.shape != old.shape:
            problems.append(f"{key!r} has shape {value.shape}, but the layer needs {old.shape}")
            continue
        if name == "scale" and norm.zero_centered_scale != (weights == "offset"):
            value = value.astype(np.float64) + (1 if weights == "offset" else -1)
        with np.errstate(over="ignore"):  # `_warn_of_bad_values` names the key.
            values[name] = value.astype(old.dtype)
    return values


def _warn_of_bad_values(
    prefixes: Sequence[str | None], loaded: Sequence[dict[str, np.ndarray]]
) -> None:
    """Not an error, since `recalibrate` can repair a checkpoint only once it is loaded."""
    complaints = []
    for prefix, values in zip(prefixes, loaded, strict=True):
        for name, value in values.items():
            if not np.isfinite(value).all():
                complaints.append(f"'{prefix}{KEYS[name]}' is not finite in {value.dtype}")
            elif name in ("var", "count") and (value < 0).any():
                complaints.append(f"'{prefix}{KEYS[name]}' is negative")
    if complaints:
        warnings.warn(
            f"Some of PyTorch's values will give wrong or NaN results:{_listed(complaints)}\n"
            "Check the checkpoint and the layers' dtypes. `recalibrate` repairs running "
            "statistics.",
            stacklevel=4,
        )


def _placement(old: Any) -> jax.sharding.Sharding | jax.P | None:
    """Where to put a new value: as the old one, if that is committed or is abstract and sharded."""
    sharding = old.sharding if getattr(old, "committed", hasattr(old, "sharding")) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else old.sharding.spec
    return sharding
