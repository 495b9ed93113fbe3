"""Reads a PyTorch norm's arguments and weights. PyTorch is optional, so its types are not named."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnorm._common.checks import InputError, InputTypeError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._tools.pytorch import forms, probe
from jaxnorm._tools.pytorch.slots import Weights
from jaxnorm._tools.pytorch.tensors import KEYS, to_numpy

type _Description = tuple[str, Shape, dict[str, object]]
"""The first three fields of an `Equivalent`."""


class Equivalent(NamedTuple):
    """Our layer that does what one of PyTorch's does."""

    class_name: str
    feature_shape: Shape
    options: dict[str, object]
    """Keywords for the constructor."""
    state: dict[str, np.ndarray]
    """The weights, under PyTorch's names."""
    weights: Weights = "gain"


def equivalent(layer: Any, overrides: dict[str, object]) -> Equivalent:
    kinds: tuple[Any, ...] = type(layer).__mro__
    classes = [kind for kind in kinds if kind.__module__.startswith("torch.nn.modules.")]
    names = {kind.__name__ for kind in classes}
    if not classes:
        raise InputTypeError(
            f"the layer must be a torch.nn.Module, but is a {type(layer).__name__}. For a state "
            "dict, use load_torch."
        )
    if "LazyModuleMixin" in names:
        raise InputError(f"{type(layer).__name__} has no shape yet. Call it once first.")
    _check_no_hooks(layer)
    describe = next((rule for name, rule in _RULES.items() if name in names), None)
    inherited = ("forward", "__call__")
    if describe and all(getattr(kinds[0], name) is getattr(classes[0], name) for name in inherited):
        found = _read(layer, describe)
    else:
        found = _probe(layer, "_BatchNorm" in names)
    name, options, state = found.class_name, found.options, found.state
    options["use_scale"] = "weight" in state
    if name != "RMSNorm":
        options["use_bias"] = "bias" in state
    if (sample := state.get("weight", state.get("running_mean"))) is not None:
        dtype = options["param_dtype"] = jax.dtypes.canonicalize_dtype(sample.dtype)
        # PyTorch's half-precision layers return half precision, whatever their statistics are.
        options["dtype"] = dtype if dtype.itemsize < 4 else None
    options |= overrides
    if name != "BatchNorm" or not options.get("track_running_stats", True):
        state = {key: value for key, value in state.items() if key in ("weight", "bias")}
    return found._replace(options=options, state=state)


def _read(layer: Any, describe: Callable[[Any], _Description]) -> Equivalent:
    """For one of PyTorch's own classes, whose attributes say what it does."""
    # Read attributes and not the state dict, so that parametrizations take effect.
    tensors = {key: getattr(layer, key, None) for key in KEYS.values()}
    for hook in layer._forward_pre_hooks.values():
        tensors |= _recomputed(layer, hook)
    state = {key: to_numpy(key, value) for key, value in tensors.items() if value is not None}
    name, features, options = describe(layer)
    return Equivalent(name, features, {"epsilon": layer.eps} | options, state)


def _probe(layer: Any, is_batch_norm: bool) -> Equivalent:
    """For any other class."""
    form, state = probe.identify(layer, is_batch_norm)
    options = form.options()
    if form.trains:
        options |= _batch(layer)[2]
    elif form.class_name == "BatchNorm":
        options |= {"use_running_average": True, "frozen": True}
    weights: Weights = "offset" if form.zero_centered_scale else "gain"
    return Equivalent(form.class_name, form.features, options, state, weights)


def _check_no_hooks(layer: Any) -> None:
    """Raises unless calling the layer runs the code of its class, and nothing else."""
    own = {
        "a forward of its own": layer.forward != type(layer).forward.__get__(layer),
        "a forward hook": layer._forward_hooks,
        "a forward pre-hook": not all(
            _recomputed(layer, hook) for hook in layer._forward_pre_hooks.values()
        ),
        "a backward hook": layer._backward_hooks or layer._backward_pre_hooks,
    }
    if found := [what for what, present in own.items() if present]:
        raise InputError(
            f"{type(layer).__name__} has {' and '.join(found)}, which may do anything. Remove "
            "that, or build the layer that matches it and fill it with load_torch."
        )


def _recomputed(layer: object, hook: Any) -> dict[str, object]:
    """The tensor that a pruning, weight norm or spectral norm hook computes. Empty for other hooks.

    The hook stores it only at the next call, so the attribute is stale after an optimizer's step.
    """
    modules = {kind.__module__ for kind in type(hook).__mro__}
    if "torch.nn.utils.prune" in modules:
        return {hook._tensor_name: hook.apply_mask(layer)}
    if "torch.nn.utils.weight_norm" in modules:
        return {hook.name: hook.compute_weight(layer)}
    if "torch.nn.utils.spectral_norm" in modules:
        return {hook.name: hook.compute_weight(layer, do_power_iteration=False)}
    return {}


def statistics_dtype(param_dtype: DTypeLike) -> np.dtype:
    """Flax starts running statistics in float32, which would round those of a float64 layer."""
    return promote(jnp.dtype(param_dtype), jnp.float32)


def _batch(layer: Any) -> _Description:
    # With tracking switched off after construction, PyTorch still evaluates with the buffers.
    running = layer.running_mean is not None and (layer.track_running_stats or not layer.training)
    options: dict[str, object] = {"track_running_stats": running}
    if running:
        # With no count to average by, PyTorch gives each batch a weight of 0.
        cumulative = None if layer.num_batches_tracked is not None else 1.0
        options |= {
            "use_running_average": not layer.training,
            "momentum": cumulative if layer.momentum is None else 1 - layer.momentum,
            "unbiased_variance": True,
            "frozen": not layer.track_running_stats,
        }
    return "BatchNorm", (layer.num_features,), options


def _instance(layer: Any) -> _Description:
    # Unlike its batch norm, PyTorch's instance norm ignores its buffers once tracking is off.
    if not layer.track_running_stats or layer.running_mean is None:
        return "InstanceNorm", (layer.num_features,), {}
    if layer.training:
        raise InputError(
            "no layer here trains as an instance norm and keeps running statistics. Call eval() "
            "on it to get a frozen BatchNorm, which evaluates alike."
        )
    return "BatchNorm", (layer.num_features,), {"use_running_average": True, "frozen": True}


def _group(layer: Any) -> _Description:
    return "GroupNorm", (layer.num_channels,), {"num_groups": layer.num_groups}


def _layer(layer: Any) -> _Description:
    shape = tuple(layer.normalized_shape)
    axes = forms.trailing_axes(shape)
    return "LayerNorm", shape, {"reduction_axes": axes, "feature_axes": axes}


def _rms(layer: Any) -> _Description:
    _, shape, options = _layer(layer)
    if layer.eps is None:
        double = layer.weight is not None and layer.weight.element_size() == 8
        options["epsilon"] = float(np.finfo(np.float64 if double else np.float32).eps)
    return "RMSNorm", shape, options


_RULES = {
    "_BatchNorm": _batch,
    "_InstanceNorm": _instance,
    "GroupNorm": _group,
    "LayerNorm": _layer,
    "RMSNorm": _rms,
    "_LazyNormBase": _batch,
}
