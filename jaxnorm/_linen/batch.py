"""The linen layers that keep running statistics in `batch_stats`."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import AxisName, Groups, Shape
from jaxnorm._layers import accumulator, batch, conditional, convolution, geometries, modes
from jaxnorm._layers.accumulator import Accumulator
from jaxnorm._layers.modes import Mode
from jaxnorm._layers.norm import Inputs
from jaxnorm._layers.running import Running
from jaxnorm._layers.settings import BatchOptions, BatchSettings, Limits
from jaxnorm._linen import base


class BatchExtras(BatchOptions, base.Extras, kw_only=True):
    """Gives a module batch norm's options as keyword-only attributes."""


class _KeywordBatchNorm(BatchExtras, kw_only=True):
    """Flax's attributes again, as keywords, for layers with positional ones of their own."""

    use_running_average: bool | None = None
    axis: int = -1
    momentum: float | None = 0.99
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: initializers.Initializer = initializers.zeros
    scale_init: initializers.Initializer = initializers.ones
    axis_name: AxisName = None
    axis_index_groups: Groups = None


class _Variables(NamedTuple):
    """A module's variables in `batch_stats`."""

    running: "dict[str, nn.Variable[jax.Array]]"
    accumulator: "nn.Variable[Accumulator] | None" = None


def _variables(module: nn.Module, settings: BatchSettings, shape: Shape) -> _Variables:
    if not settings.track_running_stats:
        return _Variables({})
    dtype = jnp.float32 if settings.force_float32_reductions else module.param_dtype
    # Never add a count to a checkpoint that lacks one: at 0, the next step would discard the
    # checkpoint's statistics.
    counted = module.has_variable("batch_stats", "count")
    counted = counted or not module.has_variable("batch_stats", "mean")
    running = {
        "mean": module.variable("batch_stats", "mean", jnp.zeros, shape, dtype),
        "var": module.variable("batch_stats", "var", jnp.ones, shape, dtype),
    }
    if settings.counts_updates and counted:
        running["count"] = module.variable("batch_stats", "count", jnp.zeros, shape, jnp.float32)
    if module.has_variable("batch_stats", accumulator.VARIABLE):
        return _Variables(running, module.variable("batch_stats", accumulator.VARIABLE))
    return _Variables(running)


def _request(
    module: nn.Module,
    settings: BatchSettings,
    use_running_average: bool | None,
    update_stats: bool,
    limits: Limits | None,
) -> batch.Request:
    batch.check_settings(settings, use_running_average or settings.use_running_average, limits)
    has_accumulator = module.has_variable("batch_stats", accumulator.VARIABLE)
    mode = modes.resolve(settings, use_running_average, has_accumulator=has_accumulator)
    if mode in (Mode.TRAINING, Mode.EVALUATION, Mode.UNSPECIFIED):
        # Raises Flax's own error unless just one of the two is given.
        nn.merge_param("use_running_average", settings.use_running_average, use_running_average)
    return batch.Request(mode, update_stats, limits, module.is_initializing())


def _state(variables: _Variables) -> batch.State:
    values = {name: variable.value for name, variable in variables.running.items()}
    return batch.State(
        Running(values["mean"], values["var"]) if values else None,
        values.get("count"),
        None if variables.accumulator is None else variables.accumulator.value,
    )


def _store(module: nn.Module, variables: _Variables, step: batch.Step) -> jax.Array:
    """Sows and stores what the step produced, and returns its output."""
    if module.sow_moments and step.moments is not None:
        module.sow("intermediates", "moments", step.moments)
    with base.storing("To use batch statistics and store nothing, pass update_stats=False."):
        for name, value in (step.updated or {}).items():
            variables.running[name].value = value
        if variables.accumulator is not None and step.accumulator is not None:
            variables.accumulator.value = step.accumulator
    return step.y


class BatchNorm(nn.BatchNorm, BatchExtras):
    """`flax.linen.BatchNorm`, with the same attributes and variables.

    A channel whose batch statistics are non-finite or empty keeps its running values. Running
    statistics narrower than float32 widen at their first update, unless
    `force_float32_reductions=False`.

    Attributes:
        activation: Applied after the norm and the residual, as in `batch_norm`.
        zero_centered_scale: Store the scale as an offset from 1. A `scale_init` that gives all
            ones, as the default does, then gives zeros. Any other gives the offset.
        implementation: As in `batch_norm`.
        momentum: The weight of the old running value, or None for the plain average of all batches.
        debias: Give the initial 0 and 1 no weight in the running statistics. With this or with
            `momentum=None`, the batch statistic `count` holds each channel's number of updates.
        virtual_batch_size: In training, give each run of this many examples its own statistics
            (ghost batch norm). The running ones still follow the whole batch, on all devices.
        renorm_limits: `(r_max, d_max)`, for batch renormalization: in training, correct the output
            towards the running statistics, by up to this factor and this many deviations.
        unbiased_variance: Average the unbiased variance into the running one, as PyTorch does.
        frozen: Always use the running statistics and never update them, whatever the mode.
        fixed_parameters: Let no gradient reach the scale or the bias. An optimizer's weight decay
            still shrinks them: mask them out of it.
        track_running_stats: If false, keep no running variables and always use the batch.
        sow_moments: Sow the batch's `Moments` as "moments" in "intermediates".

    Example:
        >>> x = jnp.array([[1.0], [3.0]])
        >>> layer = BatchNorm(use_running_average=False, momentum=0.5)
        >>> variables = layer.init(jax.random.key(0), x)
        >>> y, updates = layer.apply(variables, x, mutable=["batch_stats"])
        >>> print(updates["batch_stats"]["mean"])
        [1.]
    """

    momentum: float | None = 0.99  # type: ignore[assignment]

    @nn.compact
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

        `renorm_limits` overrides the attribute, and may be traced, for a schedule.
        """
        with base.error_context(self):
            settings, x = BatchSettings.of(self), checks.array("x", x)
            layout = geometries.batch(x.shape, settings.axis)
            features = geometries.feature_shape(layout, x.shape)
            variables = _variables(self, settings, features)
            scale, bias = batch.parameters(settings, *base.scale_and_bias(self, features))
            inputs = Inputs(x, scale, bias, residual, mask)
            request = _request(self, settings, use_running_average, update_stats, renorm_limits)
            step = batch.step(settings, layout, inputs, _state(variables), request)
            return _store(self, variables, step)


class ConditionalBatchNorm(_KeywordBatchNorm):
    """Batch norm with one set of statistics, and a scale and a bias for each class.

    It takes `BatchNorm`'s attributes as keywords.

    Example:
        >>> x, labels = jnp.ones((4, 8)), jnp.array([0, 2, 1, 2])
        >>> variables = ConditionalBatchNorm(3).init(jax.random.key(0), x, labels, False)
        >>> variables["params"]["scale"].shape
        (3, 8)
    """

    num_classes: int

    @nn.compact
    def __call__(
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
        """`labels` holds an integer for each example, or a row of floating class weights.

        A label out of range raises, or where it is traced, makes that example's output NaN.
        """
        with base.error_context(self):
            settings, x = BatchSettings.of(self), checks.array("x", x)
            layout = geometries.batch(x.shape, settings.axis)
            features = geometries.feature_shape(layout, x.shape)
            classes = conditional.class_count(self.num_classes)
            variables = _variables(self, settings, features)
            tables = batch.parameters(settings, *base.scale_and_bias(self, (classes, *features)))
            scale, bias = conditional.look_up(layout, x.shape, classes, labels, *tables)
            dtype = settings.output_dtype(x, residual, *tables)
            inputs = Inputs(x, scale, bias, residual, mask, dtype)
            request = _request(self, settings, use_running_average, update_stats, renorm_limits)
            step = batch.step(settings, layout, inputs, _state(variables), request)
            return _store(self, variables, step)


class ConvBatchNorm(_KeywordBatchNorm):
    """`activation(batch_norm(convolve(pad(x))) + residual)`, in 1 to 3 dimensions.

    In evaluation the norm is folded into the kernel. It takes `BatchNorm`'s attributes as keywords,
    with `axis=1` for channels first. The convolution's are those of `flax.linen.Conv`, and:

    Attributes:
        padding_mode: "constant" for zeros, "reflect" or "edge".

    Example:
        >>> layer = ConvBatchNorm(8, (3, 3), strides=2, padding_mode="reflect", activation="relu")
        >>> y, _ = layer.init_with_output(jax.random.key(0), jnp.ones((1, 6, 6, 3)), False)
        >>> y.shape
        (1, 3, 3, 8)
    """

    features: int
    kernel_size: convolution.PerAxis
    strides: convolution.PerAxis = 1
    padding: convolution.Padding = "SAME"
    padding_mode: convolution.PaddingMode = "constant"
    kernel_dilation: convolution.PerAxis = 1
    feature_group_count: int = 1
    precision: jax.lax.PrecisionLike = None
    kernel_init: initializers.Initializer = initializers.lecun_normal()

    @nn.compact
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
            settings, x = convolution.ConvSettings.of(self), checks.array("x", x)
            channels = x.shape[convolution.channel_axis(settings, x.shape)]
            kernel_shape = convolution.kernel_shape(settings, channels, self.features)
            kernel = self.param("kernel", self.kernel_init, kernel_shape, self.param_dtype)
            variables = _variables(self, settings, (self.features,))
            scale, bias = batch.parameters(settings, *base.scale_and_bias(self, (self.features,)))
            inputs = Inputs(x, scale, bias, residual, mask)
            request = _request(self, settings, use_running_average, update_stats, renorm_limits)
            step = convolution.step(settings, kernel, inputs, _state(variables), request)
            return _store(self, variables, step)
