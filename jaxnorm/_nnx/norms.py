"""The NNX layers that keep no running statistics."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Shape
from jaxnorm._functions import geometry
from jaxnorm._functions.call import Geometry
from jaxnorm._layers import norm as common
from jaxnorm._nnx import base as _base
from jaxnorm._nnx import keywords as _keywords


def _apply(module: Any, lay_out: Callable[[Any, Shape], Geometry], x: Any, **rest: Any) -> Any:
    with _base.error_context(module):
        names = ("scale",) if isinstance(module, RMSNorm) else ("scale", "bias")
        arrays = _base.read(module, checks.array("x", x), *names)
        shape = arrays["x"].shape
        layout = lay_out(module, shape)
        arrays |= {name: _base.unflatten(arrays[name], layout, shape) for name in names}
        return common.normalize(module, layout, **arrays, **rest).y


@_keywords.spelled_out
class LayerNorm(_base.Extras, nnx.LayerNorm):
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
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[_keywords.LayerNorm]
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        return _apply(self, common.layer_geometry, x, mask=mask, residual=residual)


@_keywords.spelled_out
class RMSNorm(_base.Extras, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with the further arguments of `LayerNorm`.

    Example:
        >>> print(RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))(jnp.array([4.0, -4.0])))
        [ 1. -1.]
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[_keywords.RMSNorm]
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)

    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, residual: ArrayLike | None = None
    ) -> jax.Array:
        return _apply(self, common.rms_geometry, x, mask=mask, residual=residual)


@_keywords.spelled_out
class InstanceNorm(_base.Extras, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with the further arguments of `LayerNorm`.

    Example:
        >>> layer = InstanceNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[[1.0], [3.0]]])).ravel())
        [-1.  1.]
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[_keywords.InstanceNorm]
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        return _apply(self, common.instance_geometry, x, mask=mask, residual=residual)


def _group_geometry(module: Any, shape: Shape) -> Geometry:
    return geometry.group(shape, module.num_groups, module.feature_axis, module.reduction_axes)


@_keywords.spelled_out
class GroupNorm(_base.Extras, nnx.GroupNorm):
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
        **keywords: Unpack[_keywords.GroupNorm],
    ) -> None:
        with _base.error_context(self):
            geometry.group_count(num_features, num_groups, group_size)
        super().__init__(num_features, num_groups, group_size, rngs=rngs, **keywords)
        self.feature_axis = feature_axis

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: ArrayLike | None = None
    ) -> jax.Array:
        return _apply(self, _group_geometry, x, mask=mask, residual=residual)
