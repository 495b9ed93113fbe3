"""Advice for a keyword that belongs to another library, or to a layer and not to a function."""

import functools
import inspect
from collections.abc import Callable, Collection

_AXES = ("reduction_axes", "feature_axes", "feature_axis", "axes", "axis")
_MODES = ("train", "training", "is_training", "use_running_average")
_SWITCHES = ("affine", "elementwise_affine", "use_scale", "use_bias")
_WIDTHS = ("normalized_shape", "num_channels", "num_features", "features")
_OUR_NAMES = {"eps": "epsilon", "weight": "scale", "gamma": "scale", "beta": "bias"}


def advise_on_keywords[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Adds to Python's complaint about such a keyword what this function takes in its place."""
    accepted = inspect.signature(function).parameters

    @functools.wraps(function)
    def advised(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*args, **keywords)
        except TypeError as error:
            for keyword in keywords:
                if keyword not in accepted and (note := _advice(function, accepted, keyword)):
                    error.add_note(note)
            raise

    return advised


def _advice(function: Callable[..., object], accepted: Collection[str], keyword: str) -> str | None:
    name = function.__name__
    if ours := _OUR_NAMES.get(keyword):
        return f"Pass it as {ours}." if ours in accepted else f"{name} has no {ours}: leave it out."
    if keyword in _MODES and name.startswith("batch_norm"):
        return (
            "Leave it out: to train, call batch_norm(x), and to test, "
            "batch_norm_inference(x, mean, var)."
        )
    if keyword in _MODES:
        return f"Leave it out: {name} is the same in training and in testing."
    if keyword in _SWITCHES and "scale" in accepted:
        return "Leave it out: scale and bias are applied if you pass them."
    if keyword in (*_AXES, "dim"):
        if names := " or ".join(axes for axes in _AXES if axes in accepted):
            return f"Use the name in the signature, such as {names}."
        return f"Leave it out: {name} reads the axes from the shapes of its arguments."
    if keyword in _WIDTHS:
        return "Leave it out: functions read the width from x."
    if keyword == "rngs":
        return "Leave it out: functions make no parameters. The layers in jaxnorm.nnx take rngs."
    return None
