"""PyTorch's norms and their weights, for linen."""

import collections
import functools
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import core, traverse_util

from jaxnorm._common import checks
from jaxnorm._layers import stream
from jaxnorm._linen import batch, norms
from jaxnorm._tools import trees
from jaxnorm._tools.pytorch import layers, slots, state_dict, wrappers
from jaxnorm._tools.pytorch.tensors import KEYS
from jaxnorm._tools.trees import Leaf, Path


def load_torch(
    variables: Mapping[str, Any],
    state: Mapping[str, object],
    prefix: str = "",
    *,
    rename: state_dict.Rename = None,
    weights: slots.Weights = None,
    zero_centered_scale: bool | None = None,
    stack_axis: int = 0,
) -> Any:
    """The variables, with those of every norm taken from a PyTorch state dict.

    A norm is a module that has a mean and a var, or nothing but a scale or a bias or both. Its
    keys are `prefix.path.weight` and so on, where the path is its module names joined by dots.
    `gamma` and `beta` are read as `weight` and `bias`. A layer under a weight or spectral norm is
    loaded whole, from the keys at the wrapper's path. Layers that `scan` or `vmap` has stacked are
    filled from the keys that have a number somewhere in that path.

    Values take the dtype, sharding and metadata of those that they replace. One error names every
    missing key and wrong shape, and every other key under a norm's path. A warning names non-finite
    values and negative variances. PyTorch is not imported.

    Args:
        variables: Of one norm or a whole model, from `init` or its `jax.eval_shape`.
        state: Tensors or arrays by name, such as `safetensors.flax.load_file` returns.
        prefix: What every key starts with.
        rename: From a norm's or a wrapper's path here to its path in PyTorch, or to None to leave
            it as it is. For a stack, `{}` in the result says where the layer's number goes, which
            is needed only if several places fit.
        weights: What the state's weights are: the "gain" itself, as in PyTorch's own layers, or its
            "offset" from 1, as in Gemma. None means "gain", but is an error for a zero-centred
            norm.
        zero_centered_scale: Whether the norms have that option, which their variables do not
            record. None means False, but is an error where scales of zeros suggest otherwise.
        stack_axis: The axis of a stacked variable along which its layers lie.

    Example:
        >>> variables = norms.RMSNorm().init(jax.random.key(0), jnp.ones(2))
        >>> state = {"final.weight": jnp.array([2.0, 3.0])}
        >>> print(load_torch(variables, state, "final")["params"]["scale"])
        [2. 3.]
    """
    with checks.error_context("load_torch"):
        if not isinstance(variables, Mapping) or not {"params", "batch_stats"} & {*variables}:
            raise checks.InputTypeError(
                "variables must hold 'params' or 'batch_stats', as init returns them. For NNX, use "
                "jaxnorm.nnx.load_torch."
            )
        flat = traverse_util.flatten_dict(core.unfreeze(variables), keep_empty_nodes=True)  # type: ignore[arg-type]
        arrays = trees.arrays_in(flat)
        found = _norms(arrays, weights, zero_centered_scale) + _wrappers(arrays)
        new = state_dict.read(found, state, prefix, rename, stack_axis)
    result = traverse_util.unflatten_dict(trees.with_arrays(flat, new))
    return core.freeze(result) if isinstance(variables, core.FrozenDict) else result


def _norms(
    arrays: Mapping[Path, Leaf], weights: slots.Weights, zero_centered_scale: bool | None
) -> list[slots.Layer]:
    modules: dict[Path, dict[str, Path]] = collections.defaultdict(dict)
    for path in arrays:
        if path[0] in ("params", "batch_stats"):
            modules[path[1:-1]][str(path[-1])] = path
    parents = {path[:depth] for path in modules for depth in range(len(path))}
    found = {
        path: paths
        for path, paths in modules.items()
        if paths.keys() <= KEYS.keys() or {"mean", "var"} <= paths.keys()
        if not stream.is_stream(paths)
    }
    if zero_centered_scale is None:
        scales = [arrays[paths["scale"]] for paths in found.values() if "scale" in paths]
        _check_not_zero_centered(scales, weights)
    return [
        slots.norm(
            path,
            {at: arrays[at] for at in paths.values()},
            weights,
            zero_centered_scale=bool(zero_centered_scale),
            has_children=path in parents,
        )
        for path, paths in found.items()
    ]


def _wrappers(arrays: Mapping[Path, Leaf]) -> list[slots.Layer]:
    """The weight and spectral norms, whose variables have names like "Dense_0/kernel/scale"."""
    added: dict[tuple[Path, str], dict[Path, dict[str, Path]]] = {}
    for path in arrays:
        # A partitioned kernel's metadata adds "value" to the name.
        if match := re.fullmatch(r"([^/]+)/(.+?)(?:/value)?/(scale|u|sigma)", str(path[-1])):
            name, inner, role = match.groups()
            roles = added.setdefault((path[1:-1], name), {}).setdefault((*inner.split("/"),), {})
            roles[role] = path
    found = []
    for (path, name), by_parameter in added.items():
        # The wrapped layer is a child of the wrapper, or of the module that made them both.
        homes = [("params", *path[:depth], name) for depth in range(len(path), -1, -1)]
        home = next((home for home in homes if (*home, *min(by_parameter)) in arrays), None)
        if home is None:
            raise checks.InputError(
                f"the variables lack the layer {name!r} that {trees.name(path)} wraps. Pass those "
                "of the module that holds both."
            )
        own = {at[len(home) :]: at for at in arrays if at[: len(home)] == home}
        parameters = [
            wrappers.Parameter(inner, {"value": at} | by_parameter.get(inner, {}))
            for inner, at in own.items()
        ]
        found += wrappers.layers(path, parameters, arrays)
    return found


def _check_not_zero_centered(scales: list[Leaf], weights: slots.Weights) -> None:
    zero = [not isinstance(scale, jax.ShapeDtypeStruct) and not scale.any() for scale in scales]
    # A plain model may have a few scales of zeros too: the last one in each residual block.
    if any(zero) and (all(zero) or weights is not None):
        raise checks.InputError(
            "scales of zeros suggest zero-centred norms, but linen's variables do not record that. "
            "Pass zero_centered_scale=False, or True with weights='gain' if the state's output is "
            "xhat * weight, as in PyTorch's own layers, or weights='offset' if it is xhat * (1 + "
            "weight), as in Gemma."
        )


def from_torch(layer: object, **options: object) -> tuple[nn.Module, Any]:
    """The channels-last module that equals a PyTorch norm, and its variables.

    It takes a batch, sync batch, instance, group, layer or RMS norm, and carries over its weights,
    running statistics, momentum, unbiased running variance, epsilon and mode. Any other class, such
    as Hugging Face's `LlamaRMSNorm`, is copied and run on probes, and is refused unless one of our
    layers reproduces it. So is a layer with a hook, except those of PyTorch's pruning and wrappers.

    Args:
        layer: The `torch.nn` module. Its values are copied.
        **options: Further arguments for our layer, which override PyTorch's: `axis_name` for a
            sync batch norm, say, or `use_running_average=None` to choose the mode in each call.

    Example:
        >>> import torch
        >>> module, variables = from_torch(torch.nn.BatchNorm2d(8, momentum=0.25).eval())
        >>> module.momentum, module.apply(variables, jnp.ones((1, 5, 5, 8))).shape
        (0.75, (1, 5, 5, 8))
    """
    with checks.error_context("from_torch"):
        name, features, options, state, weights = layers.equivalent(layer, options)
        kind = getattr(batch if name == "BatchNorm" else norms, name)
        module = kind(**options)
        # Every axis is as long as the channels, so x fits whichever axis the options name.
        shape = features * 3 if len(features) == 1 else (1, *features)
        unset = name == "BatchNorm" and module.use_running_average is None
        init = functools.partial(module.init, **({"use_running_average": False} if unset else {}))
        variables = jax.eval_shape(init, jax.random.key(0), jax.ShapeDtypeStruct(shape, "float32"))
        for key, old in (statistics := variables.get("batch_stats", {})).items():
            statistics[key] = jax.ShapeDtypeStruct(
                old.shape, layers.statistics_dtype(module.param_dtype)
            )
        if variables or state:
            variables = load_torch(
                variables, state, weights=weights, zero_centered_scale=module.zero_centered_scale
            )
    return module, variables
