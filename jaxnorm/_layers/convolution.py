"""The convolution before a batch norm, and folding the norm into its kernel."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.fold import fold_batch_norm
from jaxnorm._layers import batch, geometries
from jaxnorm._layers.norm import Inputs
from jaxnorm._layers.running import Running
from jaxnorm._layers.settings import BatchSettings

type PerAxis = int | Sequence[int]
type Padding = str | int | Sequence[int | tuple[int, int]]
type PaddingMode = Literal["constant", "reflect", "edge"]


@dataclasses.dataclass(kw_only=True)
class ConvSettings(BatchSettings):
    kernel_size: PerAxis
    strides: PerAxis
    padding: Padding
    padding_mode: PaddingMode
    kernel_dilation: PerAxis
    feature_group_count: int
    precision: lax.PrecisionLike


def _per_axis(name: str, value: PerAxis, count: int) -> Shape:
    values = tuple(value) if isinstance(value, Iterable) else (value,) * count
    if len(values) != count or any(checks.integer(name, item) < 1 for item in values):
        raise InputError(f"{name} must be a positive integer or {count} of them, but is {value}.")
    return values


def _window(settings: ConvSettings) -> Shape:
    size = settings.kernel_size
    window = _per_axis("kernel_size", size, len(size) if isinstance(size, Sequence) else 1)
    if not 1 <= len(window) <= 3:
        raise InputError(f"kernel_size must have 1 to 3 entries, but is {size}.")
    return window


def channel_axis(settings: ConvSettings, shape: Shape) -> int:
    rank = len(_window(settings)) + 2
    if len(shape) != rank:
        raise InputError(
            f"kernel_size={settings.kernel_size} needs x of rank {rank}, with one batch axis and "
            f"one of channels, but x has shape {shape}. Give kernel_size an entry per spatial axis."
        )
    if settings.axis not in (1, -1, rank - 1):
        raise InputError(
            f"axis must be -1 for channels last or 1 for first, but is {settings.axis}."
        )
    return settings.axis % rank


def kernel_shape(settings: ConvSettings, inputs: int, outputs: int) -> Shape:
    """Flax's layout, (*window, in, out), whether x has its channels first or last."""
    groups = checks.integer("feature_group_count", settings.feature_group_count)
    if groups < 1 or inputs % groups or outputs % groups:
        raise InputError(
            f"feature_group_count={groups} must divide both the {inputs} input channels and the "
            f"{outputs} output channels."
        )
    return (*_window(settings), inputs // groups, outputs)


def _pads(
    padding: Padding, sizes: Shape, dilated_window: Shape, strides: Shape
) -> list[tuple[int, int]]:
    if padding in ("SAME", "VALID"):
        return list(lax.padtype_to_pads(sizes, dilated_window, strides, padding))
    entries = [padding] * len(sizes) if isinstance(padding, int | str) else padding
    pads: list[Any] = [
        tuple(entry) if isinstance(entry, Iterable) else (entry, entry) for entry in entries
    ]
    valid = all(len(pad) == 2 and all(isinstance(n, int) and n >= 0 for n in pad) for pad in pads)
    if not valid or len(pads) != len(sizes):
        raise InputError(
            f"padding must be 'SAME', 'VALID', a width, or for each of the {len(sizes)} spatial "
            f"axes a width or a (low, high) pair. It is {padding!r}."
        )
    return pads


def _convolve(
    settings: ConvSettings, x: jax.Array, kernel: jax.Array, dtype: DTypeLike | None
) -> jax.Array:
    channel, window = channel_axis(settings, x.shape), _window(settings)
    if x.shape[channel] != kernel.shape[-2] * settings.feature_group_count:
        raise InputError(
            f"x of shape {x.shape} has {x.shape[channel]} channels along axis={settings.axis}, "
            f"but the kernel takes {kernel.shape[-2] * settings.feature_group_count}. Check `axis`."
        )
    if settings.padding_mode not in ("constant", "reflect", "edge"):
        raise InputError(
            f"padding_mode must be constant, reflect or edge, but is {settings.padding_mode!r}."
        )
    spatial = checks.other_axes(x.shape, (0, channel))
    strides = _per_axis("strides", settings.strides, len(window))
    dilation = _per_axis("kernel_dilation", settings.kernel_dilation, len(window))
    dilated_window = tuple(
        (size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)
    )
    pads = _pads(
        settings.padding, tuple(x.shape[axis] for axis in spatial), dilated_window, strides
    )
    x = jnp.asarray(x).astype(dtype)
    if settings.padding_mode != "constant":
        widths = dict(zip(spatial, pads, strict=True))
        x = jnp.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], settings.padding_mode)
        pads = [(0, 0)] * len(window)
    image = (0, channel, *spatial)
    return lax.conv_general_dilated(
        x,
        kernel.astype(dtype),
        strides,
        pads,
        rhs_dilation=dilation,
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (x.ndim - 1, x.ndim - 2, *range(len(window))), image
        ),
        feature_group_count=settings.feature_group_count,
        precision=settings.precision,
    )


def step(
    settings: ConvSettings,
    kernel: jax.Array,
    inputs: Inputs,
    state: batch.State,
    request: batch.Request,
) -> batch.Step:
    """`batch.step` on the convolution of `inputs.x`."""
    x, scale, bias, residual, *_ = inputs
    dtype = checks.output_dtype(settings.output_dtype(x, kernel))
    inputs = inputs._replace(output_dtype=settings.output_dtype(x, kernel, scale, bias, residual))
    if (running := state.running) is not None and request.mode.uses_running_statistics:
        kernel, shift = fold_batch_norm(
            kernel.astype(promote(kernel, *running, jnp.float32)),
            *running,
            scale,
            epsilon=settings.epsilon,
            zero_centered_scale=settings.zero_centered_scale,
        )
        # The kernel now holds the scaling. A norm with these statistics only adds the shift.
        state = state._replace(running=Running(-shift, jnp.ones_like(running.var)))
        inputs, settings = inputs._replace(scale=None), dataclasses.replace(settings, epsilon=0.0)
    convolved = _convolve(settings, x, kernel, dtype)
    layout = geometries.batch(convolved.shape, settings.axis)
    return batch.step(settings, layout, inputs._replace(x=convolved), state, request)
