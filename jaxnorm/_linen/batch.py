"""The linen layers that keep running statistics in `batch_stats`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import AxisName, Groups, Shape
from jaxnorm._functions.renormalization import Limits
from jaxnorm._layers import batch, conditional, convolution
from jaxnorm._layers import norm as common
from jaxnorm._layers.running import Running, counts_updates
from jaxnorm._linen import base


class _BatchExtras(base.Extras, kw_only=True):
    unbiased_variance: bool = False
    debias: bool = False
    virtual_batch_size: int | None = None
    renorm_limits: Limits | None = None
    frozen: bool = False
    fixed_parameters: bool = False
    track_running_stats: bool = True
    sow_moments: bool = False


class _KeywordBatchNorm(_BatchExtras, kw_only=True):
    """`BatchNorm`'s attributes, for layers whose own come first."""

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


def _running_variables(module: Any, shape: Shape) -> dict[str, Any]:
    if not module.track_running_stats:
        return {}
    dtype = jnp.float32 if getattr(module, "force_float32_reductions", True) else module.param_dtype
    # A count of 0 beside a checkpoint's statistics would have the next step overwrite them.
    counted = module.has_variable("batch_stats", "count")
    counted = counted or not module.has_variable("batch_stats", "mean")
    variables = {
        "mean": module.variable("batch_stats", "mean", jnp.zeros, shape, dtype),
        "var": module.variable("batch_stats", "var", jnp.ones, shape, dtype),
    }
    if counts_updates(module) and counted:
        variables["count"] = module.variable("batch_stats", "count", jnp.zeros, shape, jnp.float32)
    if module.has_variable("batch_stats", "tally"):
        variables["tally"] = module.variable("batch_stats", "tally")
    return variables


def _parameters(module: nn.Module, shape: Shape) -> dict[str, Any]:
    return batch.parameters(module, base.scale_and_bias(module, shape))


def _run(
    module: Any, variables: Any, step: Callable[..., batch.Step], asked: bool | None, **rest: Any
) -> jax.Array:
    """Takes a step in the right mode, and stores what it leaves."""
    batch.check_settings(module, asked or module.use_running_average, rest["limits"])
    use_running = bool(variables) and "tally" not in variables
    if use_running and not module.frozen:
        use_running = nn.merge_param("use_running_average", module.use_running_average, asked)
    stored = {name: variable.value for name, variable in variables.items()}
    running = Running(stored.pop("mean"), stored.pop("var")) if stored else None
    y, moments, updated = step(
        running, use_running=use_running, initializing=module.is_initializing(), **stored, **rest
    )
    if module.sow_moments and moments is not None:
        module.sow("intermediates", "moments", moments)
    if updated is not None:
        try:
            for name, value in updated.items():
                variables[name].value = value
        except errors.ModifyScopeVariableError as error:
            error.add_note(
                "To train, pass mutable=['batch_stats'] to apply. To evaluate, pass "
                "use_running_average=True; to use batch statistics and store nothing, "
                "update_stats=False."
            )
            raise
    return y


class BatchNorm(nn.BatchNorm, _BatchExtras):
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
            shape = (x := checks.array("x", x)).shape
            layout = batch.batch_geometry(self, shape)
            features = common.feature_shape(layout, shape)
            variables = _running_variables(self, features)
            arrays = {"x": x, "mask": mask, "residual": residual} | _parameters(self, features)
            step = functools.partial(batch.step, self, layout, **arrays)
            return _run(
                self,
                variables,
                step,
                use_running_average,
                update=update_stats,
                limits=renorm_limits,
            )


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
            shape = (x := checks.array("x", x)).shape
            layout = batch.batch_geometry(self, shape)
            features, classes = (
                common.feature_shape(layout, shape),
                conditional.class_count(self.num_classes),
            )
            variables = _running_variables(self, features)
            tables = _parameters(self, (classes, *features))
            arrays = conditional.look_up(layout, shape, classes, labels, **tables)
            dtype = common.output_dtype(self, x, residual, *tables.values())
            step = functools.partial(
                batch.step, self, layout, x=x, mask=mask, residual=residual, dtype=dtype, **arrays
            )
            return _run(
                self,
                variables,
                step,
                use_running_average,
                update=update_stats,
                limits=renorm_limits,
            )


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
            shape = (x := checks.array("x", x)).shape
            channels = shape[convolution.channel_axis(self, shape)]
            kernel_shape = convolution.kernel_shape(self, channels, self.features)
            kernel = self.param("kernel", self.kernel_init, kernel_shape, self.param_dtype)
            variables = _running_variables(self, (self.features,))
            arrays = {"x": x, "kernel": kernel} | _parameters(self, (self.features,))
            step = functools.partial(convolution.step, self, mask=mask, residual=residual, **arrays)
            return _run(
                self,
                variables,
                step,
                use_running_average,
                update=update_stats,
                limits=renorm_limits,
            )
