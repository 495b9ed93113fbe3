"""The NNX layer that normalizes by everything that it has seen."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, AxisName
from jaxnorm._layers import stream
from jaxnorm._maths.problem import Implementation
from jaxnorm._nnx import base


class RunningNorm(nnx.Module):
    """`jaxnorm.RunningNorm` for NNX. `train()`, `eval()` and `nnx.view` set its mode.

    `num_features` counts the features along all of `axis`, so it is 1 for `axis=()`. The layer
    draws no random keys, and takes `rngs` only so that it can be built as other norms are.

    Example:
        >>> layer = RunningNorm(1, clip=5.0)
        >>> for batch in ([[0.0], [1.0]], [[10.0], [11.0]]):
        ...     y = layer(jnp.array(batch))
        >>> print(layer.mean[...], layer.var[...], layer.count[...])
        [5.5] [25.25] [4.]
    """

    mean: nnx.BatchStat
    var: nnx.BatchStat
    count: nnx.BatchStat
    set_view = nnx.BatchNorm.set_view

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool = False,
        axis: Axes = -1,
        epsilon: float = 1e-8,
        clip: float | None = None,
        axis_name: AxisName = None,
        dtype: DTypeLike | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.use_running_average = use_running_average
        self.axis, self.epsilon, self.clip, self.axis_name = axis, epsilon, clip, axis_name
        self.dtype, self.implementation = dtype, implementation
        with base.error_context(self):
            self.num_features = checks.integer("num_features", num_features)
            stream.check_settings(stream.StreamSettings.of(self))
        for name, value in stream.INITIAL.items():
            setattr(self, name, nnx.BatchStat(jnp.full(num_features, value, jnp.float32)))

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """`mask` says which elements count, as in `batch_norm`."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        with base.error_context(self):
            settings, x = stream.StreamSettings.of(self), checks.array("x", x)
            layout = stream.geometry(settings, x.shape)
            values = {
                name: base.unflatten(getattr(self, name)[...], layout, x.shape)
                for name in stream.INITIAL
            }
            y, updated = stream.step(settings, x, mask, values, not use_running_average)
        base.store(self, updated)
        return y
