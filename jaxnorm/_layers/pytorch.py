"""Reading PyTorch's layers and weights, without importing it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._functions import checks
from jaxnorm._functions.call import promote
from jaxnorm._functions.checks import InputError, InputTypeError, Shape
from jaxnorm._layers.trees import Path

Rename: TypeAlias = Callable[[str], str | None] | None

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
    with checks.blame("conv_kernel_from_torch"):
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
    with checks.blame("dense_kernel_from_torch"):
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


class Slot(NamedTuple):
    """A norm that is to be loaded."""

    path: Path
    variables: dict[str, Any]
    """Its present arrays, or their shapes and dtypes, by our names."""
    zero_centered_scale: bool = False
    flat_rank: int = 1
    """How many feature axes a variable of rank 1 stands for."""


def read(slots: Sequence[Slot], state: Any, prefix: str, rename: Rename) -> list[dict[str, Any]]:
    """New values for every slot, or an error that names all that is wrong."""
    if not isinstance(state, Mapping):
        raise InputTypeError(
            f"state must map names to tensors or arrays, but is a {type(state).__name__}. Pass "
            "model.state_dict(), or what safetensors' load_file returns."
        )
    if not slots:
        raise InputError("found no normalization layer with variables to load.")
    faults: list[str] = []
    loaded = []
    for slot in slots:
        ours = ".".join(map(str, slot.path))
        path = rename(ours) if rename else ours
        parts = (prefix.removesuffix("."), path)
        keys = {name: ".".join(filter(None, (*parts, key))) for name, key in KEYS.items()}
        loaded.append({} if path is None else _read_layer(slot, state, keys, faults))
    if not faults and any(slot.variables for slot in slots) and not any(loaded):
        faults.append("`rename` returned None for every norm")
    if faults:
        more = f"\n  and {len(faults) - 12} more" if len(faults) > 12 else ""
        raise InputError(
            "nothing was loaded. Check `prefix`, `rename` and the layers' arguments:\n  "
            + "\n  ".join(faults[:12])
            + f"{more}\nThe state's first keys are {list(state)[:3]}."
        )
    return loaded


def _read_layer(slot: Slot, state: Any, keys: dict[str, str], faults: list[str]) -> dict[str, Any]:
    values = {}
    for name, key in keys.items():
        old = slot.variables.get(name)
        if old is None:
            if key in state and name != "count":
                faults.append(f"{key!r} would be lost, as the layer has no {name}")
            continue
        if key not in state:
            near = [other for other in state if str(other).endswith(f".{key}")]
            faults.append(f"{key!r} is missing" + (f" (there is {near[0]!r})" if near else ""))
            continue
        value = array(repr(key), state[key])
        if name == "count" and value.size == 1:
            value = np.full(old.shape, value.item())
        if slot.flat_rank > 1 and value.ndim == slot.flat_rank and value.size == old.size:
            value = value.reshape(old.shape)
        if value.shape != old.shape:
            faults.append(f"{key!r} has shape {value.shape}, but the layer needs {old.shape}")
            continue
        if name == "scale" and slot.zero_centered_scale:
            value = value.astype(np.float64) - 1
        values[name] = jax.device_put(value.astype(old.dtype), _placement(old))
    return values


def _placement(old: Any) -> Any:
    """A committed array keeps its devices, and an abstract one the sharding that it plans."""
    sharding = old.sharding if getattr(old, "committed", hasattr(old, "sharding")) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else old.sharding.spec
    return sharding


class Equivalent(NamedTuple):
    """Our layer that does what one of PyTorch's does."""

    name: str
    features: Shape
    options: dict[str, Any]
    state: dict[str, Any]


def equivalent(layer: Any, overrides: dict[str, Any]) -> Equivalent:
    classes: list[Any] = [
        kind for kind in type(layer).__mro__ if kind.__module__.startswith("torch.nn.")
    ]
    names = {kind.__name__ for kind in classes}
    describe = next((rule for name, rule in _RULES.items() if name in names), None)
    if describe is None:
        raise InputTypeError(
            "the layer must be one of PyTorch's batch, instance, group, layer or RMS norms, but is "
            f"a {type(layer).__name__}. For a state dict or a whole model, use load_torch."
        )
    if type(layer).forward is not classes[0].forward:
        raise InputError(
            f"{type(layer).__name__} has a forward of its own, which may do anything. Build the "
            "layer that matches it, and fill that with load_torch."
        )
    if "LazyModuleMixin" in names:
        raise InputError(f"{type(layer).__name__} has no shape yet. Call it once first.")
    # Attributes, not the state dict, so that parametrizations and pruning take effect.
    state = {key: getattr(layer, key, None) for key in KEYS.values()}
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
    if not options.get("track_running_stats", True):
        state = {key: value for key, value in state.items() if key in ("weight", "bias")}
    return Equivalent(name, features, options, state)


def statistics_dtype(layer: Any) -> np.dtype:
    """Flax starts running statistics in float32, which would round those of a float64 layer."""
    return promote(jnp.dtype(layer.param_dtype), jnp.float32)


def _batch(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
    # With tracking switched off after construction, PyTorch still evaluates with the buffers.
    running = layer.running_mean is not None and (layer.track_running_stats or not layer.training)
    options: dict[str, Any] = {"track_running_stats": running}
    if running:
        options |= {
            "use_running_average": not layer.training,
            "momentum": None if layer.momentum is None else 1 - layer.momentum,
            "unbiased_variance": True,
            "frozen": not layer.track_running_stats,
        }
    return "BatchNorm", (layer.num_features,), options


def _instance(layer: Any) -> tuple[str, Shape, dict[str, Any]]:
    if not layer.track_running_stats:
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
