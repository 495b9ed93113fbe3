"""What `load_torch` has to fill: a model's layers, each with a slot for each variable."""

import functools
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from jaxnorm._common.checks import InputError, Shape
from jaxnorm._tools.pytorch.tensors import KEYS
from jaxnorm._tools.trees import Leaf, Path

type Weights = Literal["gain", "offset"] | None
type Convert = Callable[[np.ndarray, Shape], np.ndarray]

# TensorFlow's names, which BERT's checkpoints keep.
_ALIASES = {"scale": ("gamma",), "bias": ("beta",)}


class Misfit(Exception):
    """Says why a value does not fit its variable, in words that follow its key."""


class Slot(NamedTuple):
    """One variable."""

    old: Leaf
    """Its current array, which may be abstract."""
    names: tuple[str, ...]
    """What its key may end in."""
    convert: Convert
    """Brings PyTorch's value to our layout, given the shape that one layer needs."""
    initial: float | None = None
    """If the key may be missing, the value that an abstract variable then gets."""


class Layer(NamedTuple):
    """The variables whose keys share a prefix."""

    path: Path
    slots: dict[Path, Slot]
    """By the variable's path, with one that every checkpoint has first."""
    ignored: tuple[str, ...]
    """The names of keys that may be left unread."""
    has_children: bool = False
    """Whether it holds other layers, whose keys then share its prefix."""
    is_wrapper: bool = False
    needs_weights: bool = False
    """Whether the caller has yet to say if the weights are gains or offsets."""


def norm(
    path: Path,
    variables: Mapping[Path, Leaf],
    weights: Weights,
    *,
    zero_centered_scale: bool,
    has_children: bool,
    feature_rank: int = 1,
) -> Layer:
    """A norm, from its variables' paths, which end in their names.

    `feature_rank` is how many axes its features span. NNX flattens them; PyTorch does not.
    """
    if weights not in (None, "gain", "offset"):
        raise InputError(f"weights must be 'gain', 'offset' or None, but is {weights!r}.")

    def convert(name: str, value: np.ndarray, shape: Shape) -> np.ndarray:
        if name == "count" and value.size == 1:
            return np.full(shape, value.item())
        # A channels-first layer may keep axes of length 1 for broadcasting.
        fits = value.squeeze().shape == shape or (feature_rank > 1 and value.ndim == feature_rank)
        if fits and value.size == np.prod(shape):
            value = value.reshape(shape)
        if name == "scale" and zero_centered_scale != (weights == "offset"):
            value = value.astype(np.float64) + (1 if weights == "offset" else -1)
        return value

    paths = {at[-1]: at for at in variables}
    slots = {
        paths[name]: Slot(
            variables[paths[name]],
            (key, *_ALIASES.get(name, ())),
            functools.partial(convert, name),
            # PyTorch too keeps the layer's count if the key is missing.
            initial=0 if name == "count" else None,
        )
        for name, key in KEYS.items()
        if name in paths
    }
    needs_weights = zero_centered_scale and "scale" in paths and weights is None
    # Without momentum=None, the count has no effect in PyTorch either.
    return Layer(path, slots, (KEYS["count"],), has_children, needs_weights=needs_weights)
