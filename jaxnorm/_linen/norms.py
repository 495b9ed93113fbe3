"""The linen layers that keep no running statistics."""

from collections.abc import Callable

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._layers import geometries, norm
from jaxnorm._layers.geometries import Geometry
from jaxnorm._layers.settings import NormSettings
from jaxnorm._linen import base


def _apply(
    module: nn.Module,
    geometry: Callable[[Shape], Geometry],
    x: ArrayLike,
    mask: ArrayLike | None,
    residual: ArrayLike | None,
) -> jax.Array:
    with base.error_context(module):
        settings = NormSettings.of(module)
        checks.not_width(settings.epsilon)
        x = checks.array("x", x)
        layout = geometry(x.shape)
        scale, bias = base.scale_and_bias(module, geometries.feature_shape(layout, x.shape))
        inputs = norm.Inputs(x, scale, bias, residual, mask)
        initializing = module.is_initializing()
        # The variables do not depend on the other devices, so `init` may run without them.
        across_devices = not initializing or norm.is_bound(settings.axis_name)
        return norm.normalize(
            settings, layout, inputs, across_devices=across_devices, warn=not initializing
        ).y


class LayerNorm(nn.LayerNorm, base.Extras):
    """`flax.linen.LayerNorm`, with the same attributes and variables.

    Attributes:
        activation: Applied after the norm and the residual, as in `batch_norm`.
        zero_centered_scale: Store the scale as an offset from 1. A `scale_init` that gives all
            ones, as the default does, then gives zeros. Any other gives the offset.
        implementation: As in `batch_norm`.

    Example:
        >>> x = jnp.array([40000.0, 40001.0, 40002.0, 40003.0])
        >>> y, variables = LayerNorm().init_with_output(jax.random.key(0), x)
        >>> with jnp.printoptions(precision=3):
        ...     print(y)
        [-1.342 -0.447  0.447  1.342]
    """

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.layer(shape, self.reduction_axes, self.feature_axes)

        return _apply(self, geometry, x, mask, residual)


class RMSNorm(nn.RMSNorm, base.Extras):
    """`flax.linen.RMSNorm`, with the further attributes of `LayerNorm`.

    Example:
        >>> x = jnp.array([4.0, -4.0])
        >>> print(RMSNorm(epsilon=0.0).init_with_output(jax.random.key(0), x)[0])
        [ 1. -1.]
    """

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.rms(shape, self.reduction_axes, self.feature_axes)

        return _apply(self, geometry, x, mask, residual)


class InstanceNorm(nn.InstanceNorm, base.Extras):
    """`flax.linen.InstanceNorm`, with the further attributes of `LayerNorm`.

    Example:
        >>> x = jnp.array([[[1.0], [3.0]]])
        >>> print(InstanceNorm(epsilon=0.0).init_with_output(jax.random.key(0), x)[0].ravel())
        [-1.  1.]
    """

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.instance(shape, self.feature_axes)

        return _apply(self, geometry, x, mask, residual)


class _ChannelAxis(base.Extras, kw_only=True):
    feature_axis: int = -1


class GroupNorm(nn.GroupNorm, _ChannelAxis):
    """`flax.linen.GroupNorm`, with the further attributes of `LayerNorm`.

    Attributes:
        feature_axis: The channel axis.

    Example:
        >>> x = jnp.array([[1.0, 3.0, 14.0, 10.0]])
        >>> print(GroupNorm(2, epsilon=0.0).init_with_output(jax.random.key(0), x)[0])
        [[-1.  1.  1. -1.]]
    """

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.group(
                shape, self.num_groups, self.feature_axis, self.reduction_axes, self.group_size
            )

        return _apply(self, geometry, x, mask, residual)
