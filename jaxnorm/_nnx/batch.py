"""The NNX layers that keep running statistics."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._layers import accumulator, batch, conditional, convolution, geometries, modes
from jaxnorm._layers.geometries import Geometry
from jaxnorm._layers.modes import Mode
from jaxnorm._layers.norm import Inputs
from jaxnorm._layers.running import Running
from jaxnorm._layers.settings import BatchOptions, BatchSettings, Limits
from jaxnorm._nnx import base, signatures

# Declares the options as attributes. At run time, an NNX module should not be a dataclass.
if TYPE_CHECKING:
    _HasOptions = BatchOptions
else:
    _HasOptions = object

_VARIABLES = ("mean", "var", "scale", "bias")


def _read(
    module: "BatchNorm", settings: BatchSettings, x: ArrayLike
) -> tuple[Geometry, jax.Array, dict[str, jax.Array]]:
    """The geometry, x, and the variables' values in the shape of its features."""
    x, values = base.read(module, checks.array("x", x), *_VARIABLES)
    layout = geometries.batch(x.shape, settings.axis)
    values = {name: base.unflatten(value, layout, x.shape) for name, value in values.items()}
    return layout, x, values


def _request(
    module: "BatchNorm",
    settings: BatchSettings,
    use_running_average: bool | None,
    update_stats: bool,
    limits: Limits | None,
) -> batch.Request:
    # Not the attribute, which `eval()` sets even on a layer with no running statistics. A layer
    # that has some and does not track them was told by `convert` to use the batch in any mode.
    asked = None if hasattr(module, "mean") else use_running_average
    batch.check_settings(settings, asked, limits)
    has_accumulator = hasattr(module, accumulator.VARIABLE)
    mode = modes.resolve(settings, use_running_average, has_accumulator=has_accumulator)
    if mode is Mode.UNSPECIFIED:
        raise checks.InputError(
            "No `use_running_average` argument was provided. Pass it to the constructor or the "
            "call, or set it with train(), eval() or nnx.view."
        )
    return batch.Request(mode, update_stats, limits)


def _state(
    module: "BatchNorm", settings: BatchSettings, values: dict[str, jax.Array], mode: Mode
) -> batch.State:
    if mode is Mode.UNTRACKED:
        return batch.State()
    mean = values["mean"]
    if mode.uses_running_statistics:
        return batch.State(Running(mean, values["var"]))
    # An update starts from the stored values, as a custom `promote_dtype` may have rounded these.
    running = Running(module.mean[...].reshape(mean.shape), module.var[...].reshape(mean.shape))
    if mode is Mode.COLLECTING:
        return batch.State(running, accumulator=getattr(module, accumulator.VARIABLE).get_value())
    if not (settings.counts_updates and hasattr(module, "count")):
        return batch.State(running)
    count = module.count[...]
    return batch.State(running, count.reshape(mean.shape) if count.size == mean.size else count)


def _store(module: "BatchNorm", step: batch.Step) -> jax.Array:
    """Sows and stores what the step produced, and returns its output."""
    if module.sow_moments and step.moments is not None:
        module.sow(nnx.Intermediate, "moments", step.moments)
    if step.accumulator is not None:
        getattr(module, accumulator.VARIABLE).set_value(step.accumulator)
    base.store(module, step.updated or {})
    return step.y


@signatures.spelled_out
class BatchNorm(base.Extras, nnx.BatchNorm, _HasOptions):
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
        self, num_features: int, *, rngs: nnx.Rngs, **keywords: Unpack[signatures.BatchNorm]
    ) -> None:
        others: dict[str, Any] = dict(keywords)
        options = {name: others.pop(name, value) for name, value in vars(BatchOptions()).items()}
        super().__init__(num_features, rngs=rngs, **others)
        with base.error_context(self):
            options["renorm_limits"] = batch.checked_limits(options["renorm_limits"])
            for name, value in options.items():
                setattr(self, name, value)
            settings = BatchSettings.of(self)
            batch.check_settings(settings, settings.use_running_average)
        if not settings.track_running_stats:
            del self.mean, self.var
        if settings.counts_updates:
            self.count = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))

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
        with base.error_context(self):
            settings = BatchSettings.of(self)
            layout, x, values = _read(self, settings, x)
            scale, bias = batch.parameters(settings, values.get("scale"), values.get("bias"))
            dtype = settings.output_dtype(x, residual, *values.values())
            inputs = Inputs(x, scale, bias, residual, mask, dtype)
            request = _request(self, settings, use_running_average, update_stats, renorm_limits)
            state = _state(self, settings, values, request.mode)
            return _store(self, batch.step(settings, layout, inputs, state, request))


@signatures.spelled_out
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
        **keywords: Unpack[signatures.BatchNorm],
    ) -> None:
        with base.error_context(self):
            classes = conditional.class_count(num_classes)

        def for_each_class(init: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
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
        with base.error_context(self):
            settings = BatchSettings.of(self)
            layout, x, values = _read(self, settings, x)
            tables = batch.parameters(settings, values.get("scale"), values.get("bias"))
            scale, bias = conditional.look_up(layout, x.shape, self.num_classes, labels, *tables)
            dtype = settings.output_dtype(x, residual, *values.values())
            inputs = Inputs(x, scale, bias, residual, mask, dtype)
            request = _request(self, settings, use_running_average, update_stats, renorm_limits)
            state = _state(self, settings, values, request.mode)
            return _store(self, batch.step(settings, layout, inputs, state, request))


@signatures.spelled_out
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
        **keywords: Unpack[signatures.BatchNorm],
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
        with base.error_context(self):
            settings = convolution.ConvSettings.of(self)
            shape = convolution.kernel_shape(settings, in_features, out_features)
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
        with base.error_context(self):
            settings = convolution.ConvSettings.of(self)
            x, values = base.read(self, checks.array("x", x), "kernel", *_VARIABLES)
            scale, bias = batch.parameters(settings, values.get("scale"), values.get("bias"))
            inputs = Inputs(x, scale, bias, residual, mask)
            request = _request(self, settings, use_running_average, update_stats, renorm_limits)
            state = _state(self, settings, values, request.mode)
            step = convolution.step(settings, values["kernel"], inputs, state, request)
            return _store(self, step)
