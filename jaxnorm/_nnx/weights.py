"""The NNX layers that normalize another layer's parameters, and leave the stored ones alone."""

from typing import Any, Unpack

import jax
from flax import nnx
from jax.nn import initializers

from jaxnorm._common import checks
from jaxnorm._layers import weights
from jaxnorm._maths.problem import Implementation
from jaxnorm._nnx import base as _base
from jaxnorm._nnx import keywords as _keywords


def _with_values(layer: nnx.Module, values: dict[Any, jax.Array]) -> Any:
    """A view of the layer with these values at these paths. It shares all other variables."""
    graph, state = nnx.split(layer)
    flat = {
        path: variable.replace(values[path]) if path in values else variable
        for path, variable in nnx.to_flat_state(state)
    }
    return nnx.merge(graph, nnx.from_flat_state(flat))


def _stored(table: Any, key: Any) -> Any:
    if key not in table:
        raise checks.InputError(f"the wrapped layer has gained a parameter at {key}. Wrap it anew.")
    return table[key]


@_keywords.spelled_out
class WeightNorm(nnx.WeightNorm):
    """`flax.nnx.WeightNorm`, with the same arguments. Its scales are `nnx.Param`s, and train.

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
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        **keywords: Unpack[_keywords.WeightNorm],
    ) -> None:
        super().__init__(layer_instance, rngs=rngs, **keywords)
        self.scale_init, self.implementation = scale_init, implementation
        if self.scales is not None:
            # Flax draws no key here, and the layers that follow must get the keys that it gives.
            keys = jax.random.split(nnx.clone(rngs["params"])(), len(self.scales))
            self.scales = nnx.data(
                {
                    path: nnx.Param(scale_init(key, ones.shape, self.param_dtype))
                    for key, (path, ones) in zip(keys, self.scales.items(), strict=True)
                }
            )

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        values = {}
        with _base.error_context(self):
            for path, variable in nnx.to_flat_state(nnx.state(self.layer_instance, nnx.Param)):
                if self.variable_filter(path, variable):
                    scale = _stored(self.scales, path)[...] if self.use_scale else None
                    values[path] = weights.weight_norm(self, variable[...], scale)
        return _with_values(self.layer_instance, values)(x, *args, **kwargs)


@_keywords.spelled_out
class SpectralNorm(nnx.SpectralNorm):
    """`flax.nnx.SpectralNorm`, with the same arguments and variables.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> layer = SpectralNorm(nnx.Linear(3, 2, rngs=rngs), n_steps=20, rngs=rngs)
        >>> print(f"{jnp.linalg.norm(layer(jnp.eye(3)), 2):.2f}")
        1.00
    """

    def __init__(
        self,
        layer_instance: nnx.Module,
        *,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
        **keywords: Unpack[_keywords.SpectralNorm],
    ) -> None:
        self.implementation = implementation
        super().__init__(layer_instance, rngs=rngs, **keywords)

    def __call__(self, x: Any, update_stats: bool | None = None, **kwargs: Any) -> Any:
        update = not self.use_running_average if update_stats is None else update_stats
        values = {}
        with _base.error_context(self):
            for path, variable in nnx.to_flat_state(nnx.state(self.layer_instance, nnx.Param)):
                if weights.has_spectrum(self, variable[...]):
                    u, sigma = (_stored(self.batch_stats, (*path, name)) for name in ("u", "sigma"))
                    values[path], *stored = weights.spectral_norm(
                        self, variable[...], u[...], is_bias=path[-1] == "bias"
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
