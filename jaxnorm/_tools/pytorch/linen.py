"""PyTorch's norms and their weights, for linen."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import core, traverse_util

from jaxnorm._common import checks
from jaxnorm._layers import stream
from jaxnorm._linen import batch, norms
from jaxnorm._tools import trees
from jaxnorm._tools.pytorch import layers, state_dict
from jaxnorm._tools.pytorch.tensors import KEYS


def load_torch(
    variables: Mapping[str, Any],
    state: Mapping[str, object],
    prefix: str = "",
    *,
    rename: state_dict.Rename = None,
    weights: state_dict.Weights = None,
    zero_centered_scale: bool | None = None,
) -> Any:
    """The variables, with those of every norm taken from a PyTorch state dict.

    A norm is a module that has a mean and a var, or nothing but a scale or a bias or both. Its
    keys are `prefix.path.weight` and so on, where the path is its module names joined by dots.
    Values take the dtype, sharding and metadata of those that they replace. One error names every
    missing key and wrong shape, every other key under a norm's path, and the keys of a weight or
    spectral norm, which cannot be loaded. A warning names non-finite values and negative variances.
    PyTorch is not imported.

    Args:
        variables: Of one norm or a whole model, from `init` or its `jax.eval_shape`.
        state: Tensors or arrays by name, such as `safetensors.flax.load_file` returns.
        prefix: What every key starts with.
        rename: From a norm's or a wrapper's path here to its path in PyTorch, or to None to leave
            it as it is.
        weights: What the state's weights are: the "gain" itself, as in PyTorch's own layers, or its
            "offset" from 1, as in Gemma. None means "gain", but is an error for a zero-centred
            norm.
        zero_centered_scale: Whether the norms have that option, which their variables do not
            record. None means False, but is an error where scales of zeros suggest otherwise.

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
        modules: dict[trees.Path, dict[str, trees.Path]] = collections.defaultdict(dict)
        for path in (arrays := trees.arrays_in(flat)):
            if path[0] in ("params", "batch_stats"):
                modules[path[1:-1]][str(path[-1])] = path
        paths_by_norm = {
            path: {name: at for name, at in paths.items() if name in KEYS}
            for path, paths in modules.items()
            if paths.keys() <= KEYS.keys() or {"mean", "var"} <= paths.keys()
            if not stream.is_stream(paths)
        }
        parents = {path[:depth] for path in modules for depth in range(len(path))}
        found = [
            state_dict.Norm(
                path,
                {name: arrays[at] for name, at in paths.items()},
                bool(zero_centered_scale),
                has_children=path in parents,
            )
            for path, paths in paths_by_norm.items()
        ]
        if zero_centered_scale is None:
            _check_not_zero_centered(found, weights)
        loaded = state_dict.read(found, _wrappers(flat), state, prefix, rename, weights)
    new = {
        paths[name]: value
        for paths, values in zip(paths_by_norm.values(), loaded, strict=True)
        for name, value in values.items()
    }
    result = traverse_util.unflatten_dict(trees.with_arrays(flat, new))
    return core.freeze(result) if isinstance(variables, core.FrozenDict) else result


def _wrappers(variables: Mapping[trees.Path, object]) -> list[trees.Path]:
    """The weight and spectral norms, whose variables have names like "Dense_0/kernel/scale"."""
    paths = (path[1:-1] for path in variables if str(path[-1]).endswith(("/scale", "/u")))
    return list(dict.fromkeys(paths))


def _check_not_zero_centered(found: list[state_dict.Norm], weights: state_dict.Weights) -> None:
    scales = [norm.variables["scale"] for norm in found if "scale" in norm.variables]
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
    running statistics, momentum, unbiased running variance, epsilon and mode. A layer with a hook
    or a `forward` of its own is refused, except for the hooks of PyTorch's pruning and wrappers.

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
        name, features, options, state = layers.equivalent(layer, options)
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
                variables, state, weights="gain", zero_centered_scale=module.zero_centered_scale
            )
    return module, variables
