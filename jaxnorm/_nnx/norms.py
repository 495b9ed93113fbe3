"""The NNX layers that keep no running statistics."""

from collections.abc import Callable
from typing import Unpack

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._layers import geometries, norm
from jaxnorm._layers.geometries import Geometry
from jaxnorm._layers.settings import NormSettings
from jaxnorm._nnx import base, signatures


def _apply(
    module: base.Extras,
    geometry: Callable[[Shape], Geometry],
    x: ArrayLike,
    mask: ArrayLike | None,
    residual: ArrayLike | None,
) -> jax.Array:
    with base.error_context(module):
        names = ("scale",) if isinstance(module, RMSNorm) else ("scale", "bias")
        x, values = base.read(module, checks.array("x", x), *names)
        layout = geometry(x.shape)
        values = {name: base.unflatten(value, layout, x.shape) for name, value in values.items()}
        inputs = norm.Inputs(x, values.get("scale"), values.get("bias"), residual, mask)
        return norm.normalize(NormSettings.of(module), layout, inputs).y


@signatures.spelled_out
class LayerNorm(base.Extras, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with the same arguments and variables.

    It also takes `activation`, `zero_centered_scale` and `implementation`, as `jaxnorm.LayerNorm`
    does.

    Example:
        >>> layer = LayerNorm(4, rngs=nnx.Rngs(0))
        >>> with jnp.printoptions(precision=3):
        ...     print(layer(jnp.array([40000.0, 40001.0, 40002.0, 40003.0])))
        [-1.342 -0.447  0.447  1.342]
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[signatures.LayerNorm]
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.layer(shape, self.reduction_axes, self.feature_axes)

        return _apply(self, geometry, x, mask, residual)


@signatures.spelled_out
class RMSNorm(base.Extras, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with the further arguments of `LayerNorm`.

    Example:
        >>> print(RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([4.0, -4.0])))
        [ 1. -1.]
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[signatures.RMSNorm]
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)

    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.rms(shape, self.reduction_axes, self.feature_axes)

        return _apply(self, geometry, x, mask, residual)


@signatures.spelled_out
class InstanceNorm(base.Extras, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with the further arguments of `LayerNorm`.

    Example:
        >>> layer = InstanceNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[[1.0], [3.0]]])).ravel())
        [-1.  1.]
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[signatures.InstanceNorm]
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.instance(shape, self.feature_axes)

        return _apply(self, geometry, x, mask, residual)


@signatures.spelled_out
class GroupNorm(base.Extras, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with the further arguments of `LayerNorm`, and `feature_axis`.

    Example:
        >>> layer = GroupNorm(4, num_groups=2, epsilon=0.0, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0, 3.0, 14.0, 10.0]])))
        [[-1.  1.  1. -1.]]
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        feature_axis: int = -1,
        rngs: nnx.Rngs,
        **keywords: Unpack[signatures.GroupNorm],
    ) -> None:
        with base.error_context(self):
            geometries.group_count(num_features, num_groups, group_size)
        super().__init__(num_features, num_groups, group_size, rngs=rngs, **keywords)
        self.feature_axis = feature_axis

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        def geometry(shape: Shape) -> Geometry:
            return geometries.group(shape, self.num_groups, self.feature_axis, self.reduction_axes)

        return _apply(self, geometry, x, mask, residual)
