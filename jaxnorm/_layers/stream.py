"""The arithmetic of `RunningNorm`: the mean and variance of all the data so far.

Each batch is merged in by Chan's formula. After n elements one more moves a statistic by about 1/n
of itself, which float32 rounds away from n = 1e7. So each statistic is kept as a sum of two floats,
its value and the remainder that rounding left, as in Kahan's compensated summation.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxnorm._common import checks, sharding
from jaxnorm._common.checks import Axes, AxisName, InputError, InputTypeError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.batch import normalize
from jaxnorm._functions.call import Geometry, call, to_moments
from jaxnorm._layers import geometries, running
from jaxnorm._layers.settings import Settings
from jaxnorm._maths.problem import Implementation, ShiftedMoments

INITIAL = {
    "mean": 0.0,
    "var": 1.0,
    "count": 0.0,
    "mean_remainder": 0.0,
    "var_remainder": 0.0,
    "count_remainder": 0.0,
}
"""The layer's variables, each of the features' shape, and their first values."""


def is_stream(variables: Mapping[str, object]) -> bool:
    """Whether these variables are a `RunningNorm`'s. A batch norm's have a mean and a var too."""
    return "count_remainder" in variables


@dataclasses.dataclass(kw_only=True)
class StreamSettings(Settings):
    axis: Axes
    clip: ArrayLike | None
    axis_name: AxisName
    implementation: Implementation | None


class _Compensated(NamedTuple):
    """The number `value + remainder`."""

    value: jax.Array
    remainder: jax.Array

    def plus(self, step: jax.Array) -> "_Compensated":
        """By Knuth's two-sum, which finds the rounding error of an addition exactly."""
        step += self.remainder
        total = self.value + step
        added = total - self.value
        return _Compensated(total, (self.value - (total - added)) + (step - added))

    def minus(self, other: "_Compensated") -> jax.Array:
        return (self.value - other.value) + (self.remainder - other.remainder)


class _Summary(NamedTuple):
    mean: _Compensated
    var: _Compensated
    count: _Compensated  # type: ignore[assignment]


def check_settings(settings: StreamSettings) -> None:
    checks.epsilon(settings.epsilon)
    checks.implementation(settings.implementation)
    if settings.clip is not None:
        checks.scalar(
            "clip", settings.clip, jnp.inf, "A usual value is 10.0, or None for no limit."
        )


def geometry(settings: StreamSettings, shape: Shape) -> Geometry:
    return geometries.batch(shape, settings.axis)._replace(
        layer="running_norm", outputs=("moments",)
    )


def step(
    settings: StreamSettings,
    x: jax.Array,
    mask: ArrayLike | None,
    variables: Mapping[str, jax.Array],
    update: bool,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Adds x to the statistics if asked to, and normalizes by them. Returns y and what to store."""
    check_settings(settings)
    if jnp.iscomplexobj(x):
        raise InputTypeError(f"x must be real, but is {x.dtype}. Stack its two parts as features.")
    layout = geometry(settings, x.shape)
    features = geometries.feature_shape(layout, x.shape)
    if wrong := {jnp.shape(value) for value in variables.values()} - {features}:
        raise InputError(
            f"the running statistics have shape {wrong.pop()}, but x of shape {x.shape} has "
            f"features of shape {features}. Check `axis`."
        )
    stored = {name: running.widened(jnp.asarray(value)) for name, value in variables.items()}
    stored, updated = jax.lax.stop_gradient(stored), {}
    if update:
        moments = call(
            layout,
            x=jax.lax.stop_gradient(x).astype(stored["mean"].dtype),
            epsilon=1.0,  # Any positive value, as in `moments`.
            mask=mask,
            axis_name=settings.axis_name,
            implementation=settings.implementation,
        ).shifted_moments
        stored = updated = _merge(stored, moments)
    y = _standardize(x, mask, stored, checks.epsilon(settings.epsilon), layout.reduced)
    if settings.clip is not None:
        limit = jnp.asarray(settings.clip, y.dtype)
        y = jnp.clip(y, -limit, limit)
    return y.astype(checks.output_dtype(settings.output_dtype(x, stored["mean"]))), updated


def _read(variables: Mapping[str, jax.Array]) -> _Summary:
    def number(name: str) -> _Compensated:
        value, remainder = variables[name], variables[f"{name}_remainder"]
        # A larger remainder belongs to an earlier value, which the user has overwritten.
        belongs = abs(remainder) <= abs(value) * float(jnp.finfo(value.dtype).eps)
        return _Compensated(value, jnp.where(belongs, remainder, 0).astype(value.dtype))

    return _Summary(*map(number, _Summary._fields))


@jax.jit
def _merge(variables: Mapping[str, jax.Array], moments: ShiftedMoments) -> dict[str, jax.Array]:
    dtype = variables["mean"].dtype
    old = _read({name: value.astype(dtype) for name, value in variables.items()})
    moments = sharding.shard_like(old.mean.value, moments)
    _, var, count = to_moments(moments)
    zero = jnp.zeros_like(var)
    batch = _Summary(
        _Compensated(moments.pivot, moments.shift),
        _Compensated(var, zero),
        _Compensated(count, zero),
    )

    def choose(condition: jax.Array, first: _Summary, second: _Summary) -> _Summary:
        return jax.tree.map(lambda *pair: jnp.where(condition, *pair), first, second)

    # Starting from the larger part keeps each step small, and so keeps the digits of a first batch.
    is_larger = count > old.count.value
    large, small = choose(is_larger, batch, old), choose(is_larger, old, batch)
    total = large.count.plus(small.count.value + small.count.remainder)
    share = small.count.value / jnp.where(total.value > 0, total.value, 1)
    gap = small.mean.minus(large.mean)
    between = (share * gap) * ((1 - share) * gap)
    merged = _Summary(
        large.mean.plus(share * gap),
        large.var.plus(share * small.var.minus(large.var) + between),
        total,
    )
    usable = (count > 0) & jnp.isfinite(merged.mean.value) & jnp.isfinite(merged.var.value)
    new: dict[str, jax.Array] = {}
    for name, number in choose(usable, merged, old)._asdict().items():
        new |= {name: number.value, f"{name}_remainder": number.remainder}
    return {name: value.astype(variables[name].dtype) for name, value in new.items()}


@jax.jit(static_argnums=4)
def _standardize(
    x: jax.Array,
    mask: ArrayLike | None,
    variables: Mapping[str, jax.Array],
    epsilon: jax.Array,
    reduced: tuple[int, ...],
) -> jax.Array:
    dtype = promote(x, variables["mean"])
    mean, var, _ = jax.tree.map(
        lambda value: jnp.expand_dims(value.astype(dtype), reduced), _read(variables)
    )
    std = jnp.sqrt(var.value + jnp.asarray(epsilon).astype(dtype))
    # With no variance and no epsilon, x normalizes to 0, as in the other layers.
    std = jnp.where(std == 0, jnp.inf, std)
    # Plain operations, which XLA fuses with the clipping and with what follows.
    return normalize(
        x.astype(dtype) - mean.value, mean.remainder, std, mask=mask, implementation="autodiff"
    )
