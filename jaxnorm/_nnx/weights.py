"""The NNX layers that normalize another layer's parameters, and leave the stored ones alone."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
from flax import nnx
from flax.typing import PathParts
from jax.nn import initializers

from jaxnorm._common import checks
from jaxnorm._layers import weights
from jaxnorm._maths.problem import Implementation
from jaxnorm._nnx import base, signatures


def _with_values(layer: nnx.Module, values: dict[PathParts, jax.Array]) -> Callable[..., object]:
    """A view of the layer with these values at these paths. It shares all other variables."""
    graph, state = nnx.split(layer)
    flat = {
        path: variable.replace(values[path]) if path in values else variable
        for path, variable in nnx.to_flat_state(state)
    }
    return nnx.merge(graph, nnx.from_flat_state(flat))


def wrapped_parameters(wrapper: nnx.WeightNorm | nnx.SpectralNorm) -> dict[PathParts, nnx.Variable]:
    return dict(nnx.to_flat_state(nnx.state(wrapper.layer_instance, nnx.Param)))


def _stored(table: Mapping[PathParts, nnx.Variable], key: PathParts) -> nnx.Variable:
    if key not in table:
        raise checks.InputError(f"the wrapped layer has gained a parameter at {key}. Wrap it anew.")
    return table[key]


@signatures.spelled_out
class WeightNorm(nnx.WeightNorm):
    """`flax.nnx.WeightNorm`, with the same arguments and variables.

    It also takes `scale_from_kernel`, as `jaxnorm.WeightNorm` does.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = WeightNorm(nnx.Linear(3, 1, rngs=rngs), rngs=rngs)
        >>> print(f"{jnp.linalg.norm(layer(jnp.eye(3))):.2f}")
        1.00
    """

    def __init__(
        self,
        layer_instance: nnx.Module,
        *,
        scale_init: initializers.Initializer = initializers.ones,
        scale_from_kernel: bool = False,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        **keywords: Unpack[signatures.WeightNorm],
    ) -> None:
        super().__init__(layer_instance, rngs=rngs, **keywords)
        self.scale_init, self.implementation = scale_init, implementation
        if self.scales is not None:
            # Flax draws no key here. Draw from a copy, so that later layers get the same keys.
            keys = jax.random.split(nnx.clone(rngs["params"])(), len(self.scales))
            self.scales = nnx.data(
                {
                    path: nnx.Param(scale_init(key, ones.shape, self.param_dtype))
                    for key, (path, ones) in zip(keys, self.scales.items(), strict=True)
                }
            )
        if self.scales is not None and scale_from_kernel:
            settings, kernels = weights.WeightSettings.of(self), wrapped_parameters(self)
            with base.error_context(self):
                for path, scale in self.scales.items():
                    scale.set_value(weights.times_norm(settings, kernels[path][...], scale[...]))

    def __call__(self, x: object, *args: object, **kwargs: object) -> Any:
        settings, values = weights.WeightSettings.of(self), {}
        with base.error_context(self):
            for path, variable in wrapped_parameters(self).items():
                if self.variable_filter(path, variable):
                    scale = _stored(self.scales or {}, path)[...] if self.use_scale else None
                    values[path] = weights.weight_norm(settings, variable[...], scale)
        return _with_values(self.layer_instance, values)(x, *args, **kwargs)


@signatures.spelled_out
class SpectralNorm(nnx.SpectralNorm):
    """`flax.nnx.SpectralNorm`, with the same arguments and variables.

    It also takes `init_steps` and `feature_axis`, as `jaxnorm.SpectralNorm` does.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = SpectralNorm(nnx.Linear(3, 2, rngs=rngs), n_steps=20, rngs=rngs)
        >>> print(f"{jnp.linalg.norm(layer(jnp.eye(3)), 2):.2f}")
        1.00
    """

    feature_axis = -1  # For a layer that was pickled before this option existed.

    def __init__(
        self,
        layer_instance: nnx.Module,
        *,
        init_steps: int = 0,
        feature_axis: int = -1,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        **keywords: Unpack[signatures.SpectralNorm],
    ) -> None:
        self.feature_axis, self.implementation = feature_axis, implementation
        super().__init__(layer_instance, rngs=rngs, **keywords)
        settings = weights.SpectralSettings.of(self)
        with base.error_context(self):
            for path, variable in wrapped_parameters(self).items():
                if (u := self.batch_stats.get((*path, "u"))) is None:
                    continue
                kernel, value = variable.get_value(), u.get_value()
                shape = (1, kernel.shape[weights.column_axis(settings, kernel.shape)])
                if shape != value.shape:
                    value = jax.random.normal(nnx.clone(rngs["params"])(), shape, value.dtype)
                is_bias = path[-1] == "bias"
                u.set_value(weights.first_u(settings, kernel, value, init_steps, is_bias=is_bias))

    def __call__(self, x: object, update_stats: bool | None = None, **kwargs: object) -> Any:
        update = not self.use_running_average if update_stats is None else update_stats
        settings, values = weights.SpectralSettings.of(self), {}
        with base.error_context(self):
            for path, variable in wrapped_parameters(self).items():
                if weights.has_spectrum(settings, variable[...]):
                    u, sigma = (_stored(self.batch_stats, (*path, name)) for name in ("u", "sigma"))
                    values[path], *stored = weights.spectral_norm(
                        settings, variable[...], u[...], is_bias=path[-1] == "bias"
                    )
                    if update:
                        u[...], sigma[...] = jax.lax.stop_gradient(stored)
        return _with_values(self.layer_instance, values)(x, **kwargs)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` switch the mode.

        Args:
          use_running_average: if True, the power iteration's state is not updated.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
