"""The NNX layers that keep running statistics."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._functions.call import Geometry
from jaxnorm._functions.renormalization import Limits, checked_limits
from jaxnorm._layers import batch, conditional, convolution
from jaxnorm._layers import norm as common
from jaxnorm._layers.running import Running, counts_updates, is_narrow
from jaxnorm._nnx import base as _base
from jaxnorm._nnx import keywords as _keywords

_VARIABLES = ("mean", "var", "scale", "bias")


def _arrays(module: nnx.Module, x: ArrayLike, *names: str) -> dict[str, Any]:
    return batch.parameters(module, _base.read(module, checks.array("x", x), *names))


def _read(module: Any, x: Any) -> tuple[Geometry, dict[str, Any]]:
    arrays = _arrays(module, x, *_VARIABLES)
    shape = arrays["x"].shape
    layout = batch.batch_geometry(module, shape)
    return layout, arrays | {
        name: _base.unflatten(arrays[name], layout, shape) for name in _VARIABLES
    }


def _run(
    module: Any,
    step: Callable[..., batch.Step],
    asked: bool | None,
    *,
    mean: Any,
    var: Any,
    **rest: Any,
) -> jax.Array:
    """Takes a step in the right mode, and stores what it leaves."""
    batch.check_settings(module, asked, rest["limits"])
    use_running = module.frozen or (module.use_running_average if asked is None else asked)
    if hasattr(module, "tally"):
        use_running, rest["tally"] = False, module.tally.get_value()
    running = Running(mean, var) if module.track_running_stats else None
    if running is not None and use_running is None:
        raise checks.InputError(
            "No `use_running_average` argument was provided. Pass it to the constructor or the "
            "call, or set it with train(), eval() or nnx.view."
        )
    if running is not None and not use_running:
        # The stored values, which a `promote_dtype` hook may have rounded.
        running = Running(*(v[...].reshape(mean.shape) for v in (module.mean, module.var)))
        if counts_updates(module) and hasattr(module, "count"):
            count = module.count[...]
            rest["count"] = count.reshape(mean.shape) if count.size == mean.size else count
    y, moments, updated = step(running, use_running=use_running, **rest)
    if module.sow_moments and moments is not None:
        module.sow(nnx.Intermediate, "moments", moments)
    if updated is not None and "tally" in updated:
        module.tally.set_value(updated["tally"])
    elif updated is not None:
        for name, value in updated.items():
            variable = getattr(module, name)
            value = jax.lax.stop_gradient(value).reshape(variable.shape)
            if is_narrow(variable[...]):
                variable.set_value(value)  # Assigning to `[...]` would round it to the old dtype.
            else:
                variable[...] = value
    return y


@_keywords.spelled_out
class BatchNorm(_base.Extras, nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with the same arguments and variables.

    The further arguments are those of `jaxnorm.BatchNorm`. Without running statistics, `eval()`
    leaves the layer on the batch's. `nnx.capture` collects what `sow_moments` sows.

    Example:
        >>> layer = BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> y = layer(jnp.array([[1.0], [3.0]]))
        >>> print(layer.mean[...])
        [1.]
    """

    def __init__(
        self,
        num_features: int,
        *,
        unbiased_variance: bool = False,
        debias: bool = False,
        virtual_batch_size: int | None = None,
        renorm_limits: Limits | None = None,
        frozen: bool = False,
        fixed_parameters: bool = False,
        track_running_stats: bool = True,
        sow_moments: bool = False,
        rngs: nnx.Rngs,
        **keywords: Unpack[_keywords.BatchNorm],
    ) -> None:
        super().__init__(num_features, rngs=rngs, **keywords)
        self.unbiased_variance = unbiased_variance
        self.debias = debias
        self.virtual_batch_size = virtual_batch_size
        self.frozen = frozen
        self.fixed_parameters = fixed_parameters
        self.track_running_stats = track_running_stats
        self.sow_moments = sow_moments
        if not track_running_stats:
            del self.mean, self.var
        if counts_updates(self):
            self.count = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))
        with _base.error_context(self):
            self.renorm_limits = None if renorm_limits is None else checked_limits(renorm_limits)
            batch.check_settings(self, self.use_running_average)

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
        renorm_limits: Limits | None = None,
    ) -> jax.Array:
        """With `update_stats=False`, training uses the batch's statistics and stores nothing.

        `renorm_limits` overrides the constructor's, and may be traced, for a schedule.
        """
        with _base.error_context(self):
            layout, arrays = _read(self, x)
            dtype = common.output_dtype(self, residual, *arrays.values())
            step = functools.partial(
                batch.step, self, layout, mask=mask, residual=residual, update=update_stats
            )
            return _run(
                self, step, use_running_average, limits=renorm_limits, dtype=dtype, **arrays
            )


@_keywords.spelled_out
class ConditionalBatchNorm(BatchNorm):
    """`jaxnorm.ConditionalBatchNorm` for NNX. It takes `BatchNorm`'s keywords.

    Example:
        >>> layer = ConditionalBatchNorm(8, num_classes=3, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((4, 8)), jnp.array([0, 2, 1, 2])).shape, layer.scale.shape
        ((4, 8), (3, 8))
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        rngs: nnx.Rngs,
        **keywords: Unpack[_keywords.BatchNormSubclass],
    ) -> None:
        with _base.error_context(self):
            classes = conditional.class_count(num_classes)

        def for_each_class(init: Any) -> Any:
            return lambda key, shape, dtype: init(key, (classes, *shape), dtype)

        keywords["scale_init"] = for_each_class(keywords.get("scale_init", initializers.ones))
        keywords["bias_init"] = for_each_class(keywords.get("bias_init", initializers.zeros))
        super().__init__(num_features, rngs=rngs, **keywords)
        self.num_classes = classes

    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike,
        labels: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
        renorm_limits: Limits | None = None,
    ) -> jax.Array:
        """`labels` holds an integer for each example, or a row of floating class weights."""
        with _base.error_context(self):
            layout, arrays = _read(self, x)
            dtype = common.output_dtype(self, residual, *arrays.values())
            shape, tables = arrays["x"].shape, (arrays["scale"], arrays["bias"])
            arrays |= conditional.look_up(layout, shape, self.num_classes, labels, *tables)
            step = functools.partial(
                batch.step, self, layout, mask=mask, residual=residual, update=update_stats
            )
            return _run(
                self, step, use_running_average, limits=renorm_limits, dtype=dtype, **arrays
            )


@_keywords.spelled_out
class ConvBatchNorm(BatchNorm):
    """`jaxnorm.ConvBatchNorm` for NNX. It takes `BatchNorm`'s keywords.

    Example:
        >>> layer = ConvBatchNorm(3, 8, (3, 3), strides=2, activation="relu", rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 6, 6, 3))).shape
        (1, 3, 3, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: convolution.PerAxis,
        strides: convolution.PerAxis = 1,
        *,
        padding: convolution.Padding = "SAME",
        padding_mode: convolution.PaddingMode = "constant",
        kernel_dilation: convolution.PerAxis = 1,
        feature_group_count: int = 1,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: initializers.Initializer = initializers.lecun_normal(),  # noqa: B008
        kernel_metadata: dict[str, Any] | None = None,
        rngs: nnx.Rngs,
        **keywords: Unpack[_keywords.BatchNormSubclass],
    ) -> None:
        key = rngs.params()
        super().__init__(out_features, rngs=rngs, **keywords)
        self.in_features = in_features
        self.kernel_size = kernel_size
        self.strides = strides
        self.padding = padding
        self.padding_mode = padding_mode
        self.kernel_dilation = kernel_dilation
        self.feature_group_count = feature_group_count
        self.precision = precision
        with _base.error_context(self):
            shape = convolution.kernel_shape(self, in_features, out_features)
        self.kernel = nnx.Param(
            kernel_init(key, shape, self.param_dtype), **(kernel_metadata or {})
        )

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
        renorm_limits: Limits | None = None,
    ) -> jax.Array:
        """`mask` and `residual` broadcast to the output."""
        with _base.error_context(self):
            arrays = _arrays(self, x, "kernel", *_VARIABLES)
            step = functools.partial(
                convolution.step, self, mask=mask, residual=residual, update=update_stats
            )
            return _run(self, step, use_running_average, limits=renorm_limits, **arrays)
