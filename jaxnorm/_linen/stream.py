"""The linen layer that normalizes by everything that it has seen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, AxisName
from jaxnorm._layers import geometries, stream
from jaxnorm._linen import base
from jaxnorm._maths.problem import Implementation


class RunningNorm(nn.Module):
    """Normalizes inputs or observations by the mean and variance of everything seen so far.

        y = clip((x - mean) / sqrt(var + epsilon), -clip, clip)

    In training it first adds x to the statistics, in which every element counts alike. They are
    `mean`, `var` and `count` in `batch_stats`, each with a remainder that holds further digits.
    No gradient flows through them. A feature whose batch is non-finite or empty keeps its values.

    Attributes:
        use_running_average: As in `BatchNorm`: true in evaluation, which updates nothing. Give it
            here or in the call.
        axis: The axis or axes of the features. All others are pooled, so `()` is for scalars, such
            as returns.
        epsilon: Added to the variance.
        clip: The largest magnitude of y, or None for no limit.
        axis_name: Axes of `pmap`, `shard_map` or `vmap` to pool each batch over, by count.
        dtype: The dtype of y. By default, float32 or that of a wider x.
        implementation: As in `batch_norm`, for measuring each batch.

    Example:
        >>> layer = RunningNorm(use_running_average=False)
        >>> variables = layer.init(jax.random.key(0), jnp.zeros((1, 1)))
        >>> for batch in ([[0.0], [1.0]], [[10.0], [11.0]]):
        ...     y, variables = layer.apply(variables, jnp.array(batch), mutable="batch_stats")
        >>> print(variables["batch_stats"]["mean"], variables["batch_stats"]["var"])
        [5.5] [25.25]
    """

    use_running_average: bool | None = None
    axis: Axes = -1
    epsilon: float = 1e-8
    clip: float | None = None
    axis_name: AxisName = None
    dtype: DTypeLike | None = None
    implementation: Implementation | None = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """`mask` says which elements count, as in `batch_norm`. `init` counts none."""
        with base.error_context(self):
            evaluating = nn.merge_param(
                "use_running_average", self.use_running_average, use_running_average
            )
            settings, x = stream.StreamSettings.of(self), checks.array("x", x)
            shape = geometries.feature_shape(stream.geometry(settings, x.shape), x.shape)
            variables = {
                name: self.variable("batch_stats", name, jnp.full, shape, value, jnp.float32)
                for name, value in stream.INITIAL.items()
            }
            values = {name: variable.value for name, variable in variables.items()}
            update = not (evaluating or self.is_initializing())
            y, updated = stream.step(settings, x, mask, values, update)
        with base.storing():
            for name, value in updated.items():
                variables[name].value = value
        return y
