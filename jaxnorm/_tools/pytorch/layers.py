"""Reading PyTorch's layers and tensors, without importing it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, InputTypeError, Shape
from jaxnorm._common.dtypes import promote

KEYS = {
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
    "count": "num_batches_tracked",
}


def array(name: str, tensor: Any) -> np.ndarray:
    """A copy of a tensor or an array. A view would follow PyTorch's updates in place."""
    if not hasattr(tensor, "detach"):
        return np.array(checks.array(name, tensor))
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device, and has no values. Load them first.")
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


def conv_kernel_from_torch(weight: Any) -> jax.Array:
    """A PyTorch convolution's weight, `(out, in, *window)`, as Flax's, `(*window, in, out)`.

    It serves any number of groups. A `ConvTranspose` weight comes out right for Flax's layer with
    `transpose_kernel=True`.

    Example:
        >>> conv_kernel_from_torch(np.ones((64, 3, 7, 5), "float32")).shape
        (7, 5, 3, 64)
    """
    with checks.error_context("conv_kernel_from_torch"):
        weight = array("weight", weight)
        if weight.ndim < 3:
            raise InputError(
                f"weight must have shape (out, in, *window), but has {weight.shape}. For a Linear "
                "layer's, use dense_kernel_from_torch."
            )
    return jnp.asarray(np.moveaxis(weight, (0, 1), (-1, -2)))


def dense_kernel_from_torch(weight: Any, *, flattened: Sequence[int] | None = None) -> jax.Array:
    """A PyTorch `Linear` weight, (out, in), as Flax's kernel, (in, out).

    Args:
        weight: A tensor or an array.
        flattened: If the layer follows a flatten, the shape that PyTorch flattened, as
            `(channels, *spatial)`. The rows are reordered for a flatten of `(*spatial, channels)`.

    Example:
        >>> print(dense_kernel_from_torch(np.array([[0.0, 1, 2, 3]]), flattened=(2, 2)).ravel())
        [0. 2. 1. 3.]
    """
    with checks.error_context("dense_kernel_from_torch"):
        weight = array("weight", weight)
        if weight.ndim != 2:
            raise InputError(
                f"weight must have shape (out, in), but has {weight.shape}. For a convolution's, "
                "use conv_kernel_from_torch."
            )
        outputs, inputs = weight.shape
        sizes = np.ravel(inputs if flattened is None else flattened)
        shape = [checks.integer("each of flattened", size) for size in sizes]
        if math.prod(shape) != inputs or min(shape) < 0:
            raise InputError(
                f"flattened={flattened} does not hold the {inputs} inputs of a weight of shape "
                f"{weight.shape}. Give (channels, *spatial), without the batch axis."
            )
    last = np.moveaxis(weight.reshape(outputs, *shape), 1, -1)
    return jnp.asarray(last.reshape(outputs, inputs).T)


class Equivalent(NamedTuple):
    """Our layer that does what one of PyTorch's does."""

    name: str
    features: Shape
    options: dict[str, Any]
    state: dict[str, Any]


def equivalent(layer: Any, overrides: dict[str, Any]) -> Equivalent:
    kinds: tuple[Any, ...] = type(layer).__mro__
    classes = [kind for kind in kinds if kind.__module__.startswith("torch.nn.modules.")]
    names = {kind.__name__ for kind in classes}
    describe = next((rule for name, rule in _RULES.items() if name in names), None)
    if describe is None:
        raise InputTypeError(
            "the layer must be one of PyTorch's batch, instance, group, layer or RMS norms, but is "
            f"a {type(layer).__name__}. For a state dict or a whole model, use load_torch."
        )
    if "LazyModuleMixin" in names:
        raise InputError(f"{type(layer).__name__} has no shape yet. Call it once first.")
    _check_plain_call(layer, classes[0])
    # Attributes, not the state dict, so that parametrizations take effect.
    state = {key: getattr(layer, key, None) for key in KEYS.values()}
    for hook in layer._forward_pre_hooks.values():
        state |= _recomputed(layer, hook)
    state = {key: array(key, value) for key, value in state.items() if value is not None}
    name, features, options = describe(layer)
    options = {"epsilon": layer.eps, "use_scale": "weight" in state} | options
    if name != "RMSNorm":
        options["use_bias"] = "bias" in state
    if (sample := state.get("weight", state.get("running_mean"))) is not None:
        dtype = options["param_dtype"] = jax.dtypes.canonicalize_dtype(sample.dtype)
        # PyTorch's half-precision layers return half precision, whatever their statistics are.
        options["dtype"] = dtype if dtype.itemsize < 4 else None
    options |= overrides
    if name != "BatchNorm" or not options.get("track_running_stats", True):
        state = {key: value for key, value in state.items() if key in ("weight", "bias")}
    return Equivalent(name, features, options, state)


def _check_plain_call(layer: Any, kind: Any) -> None:
    """Raises unless calling the layer runs the `forward` of PyTorch's class, and nothing else."""
    own = {
        "a forward of its own": layer.forward != kind.forward.__get__(layer),
        "a __call__ of its own": type(layer).__call__ is not kind.__call__,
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


def _recomputed(layer: Any, hook: Any) -> dict[str, Any]:
    """The tensor that one of PyTorch's own pre-hooks sets before each call. Empty for any other.

    The attribute of that name is stale after an optimizer's step.
    """
    modules = {kind.__module__ for kind in type(hook).__mro__}
    if "torch.nn.utils.prune" in modules:
        return {hook._tensor_name: hook.apply_mask(layer)}
    if "torch.nn.utils.weight_norm" in modules:
        return {hook.name: hook.compute_weight(layer)}
    if "torch.nn.utils.spectral_norm" in modules:
        return {hook.name: hook.compute_weight(layer, do_power_iteration=False)}
    return {}


def statistics_dtype(layer: Any) -> np.dtype:
    """Flax starts running statistics in float32, which would round those of a float64 layer."""
    return promote(jnp.dtype(layer.param_dtype), jnp.float32)


def _batch(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
    # With tracking switched off after construction, PyTorch still evaluates with the buffers.
    running = layer.running_mean is not None and (layer.track_running_stats or not layer.training)
    options: dict[str, Any] = {"track_running_stats": running}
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


def _instance(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
    # Unlike its batch norm, PyTorch's instance norm ignores its buffers once tracking is off.
    if not layer.track_running_stats or layer.running_mean is None:
        return "InstanceNorm", (layer.num_features,), {}
    if layer.training:
        raise InputError(
            "no layer here trains as an instance norm and keeps running statistics. Call eval() "
            "on it to get a frozen BatchNorm, which evaluates alike."
        )
    return "BatchNorm", (layer.num_features,), {"use_running_average": True, "frozen": True}


def _group(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
    return "GroupNorm", (layer.num_channels,), {"num_groups": layer.num_groups}


def _layer(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
    shape = tuple(layer.normalized_shape)
    axes = -1 if len(shape) == 1 else tuple(range(-len(shape), 0))
    return "LayerNorm", shape, {"reduction_axes": axes, "feature_axes": axes}


def _rms(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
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
