"""The linen layers that normalize another layer's parameters."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxnorm._layers import weights
from jaxnorm._linen import base
from jaxnorm._maths.problem import Implementation


class _Implemented(nn.Module, kw_only=True):
    implementation: Implementation | None = None


def _call_wrapped(
    module: Any, transform: Callable[..., Any], args: Any, kwargs: Any, **options: Any
) -> Any:
    def normalize(variables: Any) -> Any:
        with base.error_context(module):
            return jax.tree.map_with_path(functools.partial(transform, module), variables)

    def forward(layer: nn.Module) -> Any:
        return layer(*args, **kwargs)

    mapped = nn.map_variables(
        forward, trans_in_fn=normalize, init=module.is_initializing(), **options
    )
    return mapped(module.layer_instance)


def _name(module: Any, path: Any) -> str:
    inner = jax.tree_util.keystr(tuple(path[1:]), simple=True, separator="/")
    return f"{module.layer_instance.name}/{inner}"


def _weight_norm(module: Any, path: Any, value: Any) -> jax.Array:
    name, value, wanted = _name(module, path), jnp.asarray(value), module.variable_filter
    if wanted and not any(
        part in name for part in ([wanted] if isinstance(wanted, str) else wanted)
    ):
        return value
    scale = None
    if module.use_scale:
        shape = tuple(value.shape[axis] for axis in weights.feature_axes(module, value.shape))
        scale = module.param(f"{name}/scale", module.scale_init, shape, module.param_dtype)
    return weights.weight_norm(module, value, scale)


class WeightNorm(nn.WeightNorm, _Implemented):
    """`flax.linen.WeightNorm`, with the same attributes and variables.

    Example:
        >>> layer, x = WeightNorm(nn.Dense(1)), jnp.eye(3)
        >>> y = layer.apply(layer.init(jax.random.key(0), x), x)
        >>> print(f"{jnp.linalg.norm(y):.2f}")
        1.00
    """

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call_wrapped(self, _weight_norm, args, kwargs)


def _spectral_norm(module: Any, path: Any, value: Any, *, update: bool) -> jax.Array:
    value = jnp.asarray(value)
    if not weights.has_spectrum(module, value):
        return value
    # The box around a partitioned kernel is no part of its name.
    name = _name(module, [key for key in path if isinstance(key, jax.tree_util.DictKey)])
    collection, dtype = module.collection_name, module.param_dtype
    key = None if module.has_variable(collection, f"{name}/u") else module.make_rng("params")
    u = module.variable(
        collection, f"{name}/u", jax.random.normal, key, (1, value.shape[-1]), dtype
    )
    sigma = module.variable(collection, f"{name}/sigma", jnp.ones, (), dtype)
    normalized, *stored = weights.spectral_norm(
        module, value, u.value, is_bias=name.endswith("/bias")
    )
    if update:
        u.value, sigma.value = stored
    return normalized


class SpectralNorm(nn.SpectralNorm, _Implemented):
    """`flax.linen.SpectralNorm`, with the same attributes and variables.

    The result does not depend on the kernel's magnitude. `epsilon` only decides when the power
    iteration has lost its direction, as after a zero kernel, and starts again. A `bias` of two or
    more axes that has been zero is never normalized, as in Flax.

    Example:
        >>> layer, x = SpectralNorm(nn.Dense(2), n_steps=20), jnp.eye(3)
        >>> variables = layer.init(jax.random.key(0), x, update_stats=False)
        >>> print(f"{jnp.linalg.norm(layer.apply(variables, x, update_stats=False), 2):.2f}")
        1.00
    """

    @nn.compact
    def __call__(self, *args: Any, update_stats: bool, **kwargs: Any) -> Any:
        transform = functools.partial(_spectral_norm, update=update_stats)
        return _call_wrapped(self, transform, args, kwargs, mutable=True)
