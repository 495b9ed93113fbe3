"""The linen layers that normalize another layer's parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxnorm._layers import weights
from jaxnorm._linen import base
from jaxnorm._maths.problem import Implementation


class _WeightExtras(nn.Module, kw_only=True):
    scale_from_kernel: bool = False
    implementation: Implementation | None = None


class _SpectralExtras(nn.Module, kw_only=True):
    init_steps: int = 0
    feature_axis: int = -1
    implementation: Implementation | None = None


def _call_wrapped(
    module: nn.WeightNorm | nn.SpectralNorm,
    transform: Callable[[Sequence[object], ArrayLike], jax.Array],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    *,
    mutable: bool = False,
) -> object:
    """Calls the wrapped layer, with `transform(path, value)` in the place of each variable."""

    def normalize[Tree](variables: Tree) -> Tree:
        with base.error_context(module):
            return jax.tree.map_with_path(transform, variables)

    def forward(layer: nn.Module) -> object:
        return layer(*args, **kwargs)

    mapped = nn.map_variables(
        forward, trans_in_fn=normalize, init=module.is_initializing(), mutable=mutable
    )
    return mapped(module.layer_instance)


def _name(module: nn.WeightNorm | nn.SpectralNorm, path: Sequence[object]) -> str:
    inner = jax.tree_util.keystr(tuple(path[1:]), simple=True, separator="/")
    return f"{module.layer_instance.name}/{inner}"


def _weight_norm(module: "WeightNorm", path: Sequence[object], value: ArrayLike) -> jax.Array:
    name, value, wanted = _name(module, path), jnp.asarray(value), module.variable_filter
    if wanted and not any(
        part in name for part in ([wanted] if isinstance(wanted, str) else wanted)
    ):
        return value
    settings, scale = weights.WeightSettings.of(module), None

    def initial_scale(*args: Any) -> jax.Array:
        scale = module.scale_init(*args)
        if not module.scale_from_kernel:
            return scale
        # `with_partitioning` wraps the array in metadata, which is a pytree.
        return jax.tree.map(functools.partial(weights.times_norm, settings, value), scale)

    if module.use_scale:
        shape = tuple(value.shape[axis] for axis in weights.feature_axes(settings, value.shape))
        scale = module.param(f"{name}/scale", initial_scale, shape, module.param_dtype)
    return weights.weight_norm(settings, value, scale)


class WeightNorm(nn.WeightNorm, _WeightExtras):
    """`flax.linen.WeightNorm`, with the same attributes and variables.

    Attributes:
        scale_from_kernel: Multiplies the initial scale by the kernel's own norm, so that wrapping
            a layer does not change its first output, as in PyTorch.

    Example:
        >>> layer, x = WeightNorm(nn.Dense(1)), jnp.eye(3)
        >>> y = layer.apply(layer.init(jax.random.key(0), x), x)
        >>> print(f"{jnp.linalg.norm(y):.2f}")
        1.00
    """

    @nn.compact
    def __call__(self, *args: object, **kwargs: object) -> Any:
        return _call_wrapped(self, functools.partial(_weight_norm, self), args, kwargs)


def _spectral_norm(
    module: "SpectralNorm", path: Sequence[object], value: ArrayLike, *, update: bool
) -> jax.Array:
    settings, value = weights.SpectralSettings.of(module), jnp.asarray(value)
    if not weights.has_spectrum(settings, value):
        return value
    # A partitioned kernel's metadata adds a key to its path, which Flax's names leave out.
    name = _name(module, [key for key in path if isinstance(key, jax.tree_util.DictKey)])
    collection, dtype = module.collection_name, module.param_dtype
    is_bias = name.endswith("/bias")

    def initial_u() -> jax.Array:
        shape = (1, value.shape[weights.column_axis(settings, value.shape)])
        u = jax.random.normal(module.make_rng("params"), shape, dtype)
        return weights.first_u(settings, value, u, module.init_steps, is_bias=is_bias)

    u = module.variable(collection, f"{name}/u", initial_u)
    sigma = module.variable(collection, f"{name}/sigma", jnp.ones, (), dtype)
    normalized, *stored = weights.spectral_norm(settings, value, u.value, is_bias=is_bias)
    if update:
        u.value, sigma.value = stored
    return normalized


class SpectralNorm(nn.SpectralNorm, _SpectralExtras):
    """`flax.linen.SpectralNorm`, with the same attributes and variables.

    The result does not depend on the kernel's magnitude. `epsilon` only decides when the power
    iteration has lost its direction, as after a zero kernel, and starts again. A `bias` of two or
    more axes that has been zero is never normalized, as in Flax.

    Attributes:
        init_steps: Steps of power iteration on the first `u`, so that the first outputs are
            normalized too. PyTorch takes 15.
        feature_axis: The kernel's axis of output features. All others are flattened into the rows
            of a matrix. It is -2 for a `ConvTranspose` with `transpose_kernel=True`.

    Example:
        >>> layer, x = SpectralNorm(nn.Dense(2), n_steps=20), jnp.eye(3)
        >>> variables = layer.init(jax.random.key(0), x, update_stats=False)
        >>> print(f"{jnp.linalg.norm(layer.apply(variables, x, update_stats=False), 2):.2f}")
        1.00
    """

    @nn.compact
    def __call__(self, *args: object, update_stats: bool, **kwargs: object) -> Any:
        transform = functools.partial(_spectral_norm, self, update=update_stats)
        return _call_wrapped(self, transform, args, kwargs, mutable=True)
