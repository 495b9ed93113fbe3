"""Layer and RMS normalization, alone and fused with the addition before them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import Axes, AxisName, Groups
from jaxnorm._common.dtypes import promote
from jaxnorm._functions import geometry
from jaxnorm._functions.activation import ActivationLike
from jaxnorm._functions.call import Results, call
from jaxnorm._functions.keywords import advise_on_keywords
from jaxnorm._maths.problem import Denominator, Implementation


@advise_on_keywords
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes x by its mean and variance over `reduction_axes`.

        y = activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)

    `feature_axes` is independent of `reduction_axes`. The other keywords are those of `batch_norm`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(layer_norm(jnp.array([40000.0, 40001.0, 40002.0, 40003.0])))
        [-1.342 -0.447  0.447  1.342]
    """
    return _normalize("layer_norm", "variance", add_first=False, **locals()).y


@advise_on_keywords
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """As `layer_norm`, without centring: x is divided by `sqrt(mean(x**2) + epsilon)`.

    Example:
        >>> with jnp.printoptions(precision=3):
        ...     print(rms_norm(jnp.array([1.0, 7.0])))
        [0.2 1.4]
    """
    return _normalize("rms_norm", "mean_square", add_first=False, **locals()).y


@advise_on_keywords
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(layer_norm(x + residual), x + residual)` in one pass, as in a pre-norm transformer.

    A first layer, which has no residual yet, passes None and gets the norm of x, and x.

    Example:
        >>> y, total = add_layer_norm(jnp.array([0.0, 6.0]), jnp.ones(2))
        >>> with jnp.printoptions(precision=3):
        ...     print(y, total)
        [-1.  1.] [1. 7.]
    """
    results = _normalize("add_layer_norm", "variance", add_first=True, **locals())
    return results.y, results.x_plus_residual


@advise_on_keywords
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes = -1,
    feature_axes: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups = None,
    activation: ActivationLike = None,
    zero_centered_scale: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass, as in a pre-norm transformer.

    A first layer, which has no residual yet, passes None and gets the norm of x, and x.

    Example:
        >>> y, total = add_rms_norm(jnp.array([0.0, 6.0]), jnp.ones(2))
        >>> with jnp.printoptions(precision=3):
        ...     print(y, total)
        [0.2 1.4] [1. 7.]
    """
    results = _normalize("add_rms_norm", "mean_square", add_first=True, **locals())
    return results.y, results.x_plus_residual


def _normalize(
    name: str,
    denominator: Denominator,
    *,
    add_first: bool,
    x: ArrayLike,
    reduction_axes: Axes,
    feature_axes: Axes,
    **keywords: Any,
) -> Results:
    """Takes a caller's `locals()`, which are its arguments only while it has assigned nothing."""
    with checks.error_context(name):
        shape = (x := checks.array("x", x)).shape
        checks.not_normalized_shape(keywords["scale"], shape)
        layout = geometry.layer(name, denominator, shape, reduction_axes, feature_axes)
        if not add_first:
            return call(layout, x=x, **keywords)
        pre_residual = keywords.pop("residual")
        if pre_residual is None:
            return call(layout, x=x, **keywords)._replace(
                x_plus_residual=jnp.asarray(x, promote(x))
            )
        return call(layout, x=x, pre_residual=checks.array("residual", pre_residual), **keywords)
