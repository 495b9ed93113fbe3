"""PyTorch's norms and their weights, for linen."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import core, traverse_util

from jaxnorm._functions import checks
from jaxnorm._layers import pytorch, trees
from jaxnorm._linen import batch, norms


def load_torch(
    variables: Mapping[str, Any],
    state: Mapping[str, Any],
    prefix: str = "",
    *,
    rename: pytorch.Rename = None,
    zero_centered_scale: bool = False,
) -> Any:
    """The variables, with those of every norm taken from a PyTorch state dict.

    A norm is a module that has a mean and a var, or nothing but a scale or a bias or both. Its
    keys are `prefix.path.weight` and so on, where the path is its module names joined by dots.
    Values take the dtype, sharding and metadata of those that they replace. Every missing key and
    wrong shape is named in one error. PyTorch is not imported.

    Args:
        variables: Of one norm or a whole model, from `init` or its `jax.eval_shape`.
        state: Tensors or arrays by name, such as `safetensors.flax.load_file` returns.
        prefix: What every key starts with.
        rename: From a norm's path here to its path in PyTorch, or to None to leave it as it is.
        zero_centered_scale: Whether the norms have that option, so that 1 is taken off each scale.

    Example:
        >>> variables = norms.RMSNorm().init(jax.random.key(0), jnp.ones(2))
        >>> state = {"final.weight": jnp.array([2.0, 3.0])}
        >>> print(load_torch(variables, state, "final")["params"]["scale"])
        [2. 3.]
    """
    with checks.blame("load_torch"):
        if not isinstance(variables, Mapping) or not {"params", "batch_stats"} & {*variables}:
            raise checks.InputTypeError(
                "variables must hold 'params' or 'batch_stats', as init returns them. For NNX, use "
                "jaxnorm.nnx.load_torch."
            )
        flat = traverse_util.flatten_dict(core.unfreeze(variables), keep_empty_nodes=True)  # type: ignore[arg-type]
        modules: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        for path in (arrays := trees.arrays_in(flat)):
            if path[0] in ("params", "batch_stats"):
                modules[path[1:-1]][str(path[-1])] = path
        homes = {
            path: {name: at for name, at in home.items() if name in pytorch.KEYS}
            for path, home in modules.items()
            if home.keys() <= pytorch.KEYS.keys() or {"mean", "var"} <= home.keys()
        }
        slots = [
            pytorch.Slot(path, {name: arrays[at] for name, at in home.items()}, zero_centered_scale)
            for path, home in homes.items()
        ]
        loaded = pytorch.read(slots, state, prefix, rename)
    new = {
        home[name]: value
        for home, values in zip(homes.values(), loaded, strict=True)
        for name, value in values.items()
    }
    result = traverse_util.unflatten_dict(trees.with_arrays(flat, new))
    return core.freeze(result) if isinstance(variables, core.FrozenDict) else result


def from_torch(layer: Any, **options: Any) -> tuple[nn.Module, Any]:
    """The channels-last module that equals a PyTorch norm, and its variables.

    It takes a batch, sync batch, instance, group, layer or RMS norm, and carries over its weights,
    running statistics, momentum, unbiased running variance, epsilon and mode.

    Args:
        layer: The `torch.nn` module. Its values are copied.
        **options: Further arguments for our layer, which win: `axis_name` for a sync batch norm,
            say, or `use_running_average=None` to choose the mode in each call.

    Example:
        >>> import torch
        >>> module, variables = from_torch(torch.nn.BatchNorm2d(8, momentum=0.25).eval())
        >>> module.momentum, module.apply(variables, jnp.ones((1, 5, 5, 8))).shape
        (0.75, (1, 5, 5, 8))
    """
    with checks.blame("from_torch"):
        name, features, options, state = pytorch.equivalent(layer, options)
        kind = getattr(batch if name == "BatchNorm" else norms, name)
        module = kind(**options)
        # With every axis as long as the channels, x fits wherever the options put those.
        shape = features * 3 if len(features) == 1 else (1, *features)
        unset = name == "BatchNorm" and module.use_running_average is None
        init = functools.partial(module.init, **({"use_running_average": False} if unset else {}))
        variables = jax.eval_shape(init, jax.random.key(0), jax.ShapeDtypeStruct(shape, "float32"))
        for key, old in (statistics := variables.get("batch_stats", {})).items():
            statistics[key] = jax.ShapeDtypeStruct(old.shape, pytorch.statistics_dtype(module))
        if variables or state:
            variables = load_torch(variables, state, zero_centered_scale=module.zero_centered_scale)
    return module, variables
