"""The linen layers that keep no running statistics."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._functions import geometry
from jaxnorm._functions.call import Geometry
from jaxnorm._layers import norm as common
from jaxnorm._linen import base


def _apply(module: Any, lay_out: Callable[[Any, Shape], Geometry], x: Any, **arrays: Any) -> Any:
    with base.error_context(module):
        checks.not_width(module.epsilon)
        x = checks.array("x", x)
        layout = lay_out(module, x.shape)
        arrays |= base.scale_and_bias(module, common.feature_shape(layout, x.shape))
        initializing = module.is_initializing()
        # The variables do not depend on the other devices, so `init` may run without them.
        pooled = not initializing or common.is_bound(module.axis_name)
        return common.normalize(
            module, layout, pooled=pooled, initializing=initializing, x=x, **arrays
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
        return _apply(self, common.layer_geometry, x, mask=mask, residual=residual)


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
        return _apply(self, common.rms_geometry, x, mask=mask, residual=residual)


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
        return _apply(self, common.instance_geometry, x, mask=mask, residual=residual)


class _ChannelAxis(base.Extras, kw_only=True):
    feature_axis: int = -1


def _group_geometry(module: Any, shape: Shape) -> Geometry:
    return geometry.group(
        shape, module.num_groups, module.feature_axis, module.reduction_axes, module.group_size
    )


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
        return _apply(self, _group_geometry, x, mask=mask, residual=residual)
