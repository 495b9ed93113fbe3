"""The convolution before a batch norm, and folding the norm into its kernel."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.fold import fold_batch_norm
from jaxnorm._layers import batch
from jaxnorm._layers import norm as common
from jaxnorm._layers.running import Running

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]
PaddingMode: TypeAlias = Literal["constant", "reflect", "edge"]


def _per_axis(name: str, value: PerAxis, count: int) -> Shape:
    values = tuple(value) if isinstance(value, Iterable) else (value,) * count
    if len(values) != count or any(checks.integer(name, item) < 1 for item in values):
        raise InputError(f"{name} must be a positive integer or {count} of them, but is {value}.")
    return values


def _window(layer: Any) -> Shape:
    size = layer.kernel_size
    window = _per_axis("kernel_size", size, len(size) if isinstance(size, Sequence) else 1)
    if not 1 <= len(window) <= 3:
        raise InputError(f"kernel_size must have 1 to 3 entries, but is {size}.")
    return window


def channel_axis(layer: Any, shape: Shape) -> int:
    rank = len(_window(layer)) + 2
    if len(shape) != rank:
        raise InputError(
            f"kernel_size={layer.kernel_size} needs x of rank {rank}, with one batch axis and one "
            f"of channels, but x has shape {shape}. Give kernel_size an entry per spatial axis."
        )
    if layer.axis not in (1, -1, rank - 1):
        raise InputError(f"axis must be -1 for channels last or 1 for first, but is {layer.axis}.")
    return layer.axis % rank


def kernel_shape(layer: Any, inputs: int, outputs: int) -> Shape:
    """Flax's layout, wherever x has its channels."""
    groups = checks.integer("feature_group_count", layer.feature_group_count)
    if groups < 1 or inputs % groups or outputs % groups:
        raise InputError(
            f"feature_group_count={groups} must divide both the {inputs} input channels and the "
            f"{outputs} output channels."
        )
    return (*_window(layer), inputs // groups, outputs)


def _pads(padding: Padding, sizes: Shape, reach: Shape, strides: Shape) -> list[tuple[int, int]]:
    if padding in ("SAME", "VALID"):
        return list(lax.padtype_to_pads(sizes, reach, strides, padding))
    entries: Any = [padding] * len(sizes) if isinstance(padding, int | str) else padding
    pads = [tuple(entry) if isinstance(entry, Iterable) else (entry, entry) for entry in entries]
    sound = all(len(pad) == 2 and all(isinstance(n, int) and n >= 0 for n in pad) for pad in pads)
    if not sound or len(pads) != len(sizes):
        raise InputError(
            f"padding must be 'SAME', 'VALID', a width, or for each of the {len(sizes)} spatial "
            f"axes a width or a (low, high) pair. It is {padding!r}."
        )
    return pads


def _convolve(layer: Any, x: jax.Array, kernel: jax.Array, dtype: Any) -> jax.Array:
    channel, window = channel_axis(layer, x.shape), _window(layer)
    if x.shape[channel] != kernel.shape[-2] * layer.feature_group_count:
        raise InputError(
            f"x of shape {x.shape} has {x.shape[channel]} channels along axis={layer.axis}, but "
            f"the kernel takes {kernel.shape[-2] * layer.feature_group_count}. Check `axis`."
        )
    if layer.padding_mode not in ("constant", "reflect", "edge"):
        raise InputError(
            f"padding_mode must be constant, reflect or edge, but is {layer.padding_mode!r}."
        )
    spatial = checks.other_axes(x.shape, (0, channel))
    strides = _per_axis("strides", layer.strides, len(window))
    dilation = _per_axis("kernel_dilation", layer.kernel_dilation, len(window))
    reach = tuple((size - 1) * step + 1 for size, step in zip(window, dilation, strict=True))
    pads = _pads(layer.padding, tuple(x.shape[axis] for axis in spatial), reach, strides)
    x = jnp.asarray(x).astype(dtype)
    if layer.padding_mode != "constant":
        widths = dict(zip(spatial, pads, strict=True))
        x = jnp.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], layer.padding_mode)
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
        feature_group_count=layer.feature_group_count,
        precision=layer.precision,
    )


def step(
    layer: Any,
    running: Running | None,
    *,
    x: Any,
    kernel: Any,
    scale: Any,
    use_running: bool,
    **rest: Any,
) -> batch.Step:
    """`batch.step` on the convolution of x."""
    dtype = checks.output_dtype(common.output_dtype(layer, x, kernel))
    rest["dtype"] = common.output_dtype(layer, x, kernel, scale, rest["bias"], rest["residual"])
    if running is not None and use_running:
        kernel, shift = fold_batch_norm(
            kernel.astype(promote(kernel, *running, jnp.float32)),
            *running,
            scale,
            epsilon=layer.epsilon,
            zero_centered_scale=layer.zero_centered_scale,
        )
        # What is left of the norm only shifts.
        running, scale = Running(-shift, jnp.ones_like(running.var)), None
        rest["epsilon"] = 0.0
    x = _convolve(layer, x, kernel, dtype)
    layout = batch.batch_geometry(layer, x.shape)
    return batch.step(layer, layout, running, x=x, scale=scale, use_running=use_running, **rest)
