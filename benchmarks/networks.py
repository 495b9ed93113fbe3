"""Six networks at the sizes that a GPU trains, each with a choice of normalization.

Two projections stand for attention. Its own kernel is the same in every style, and would only
bring each ratio nearer to 1.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from benchmarks import models


class Parts(nn.Module):
    """The layers that the networks are made of, in one style and dtype."""

    body: Callable
    style: str
    implementation: str | None

    @nn.compact
    def __call__(self, x, mask):
        return self.body(self, x, mask)

    @nn.nowrap
    def dense(self, x, width):
        return nn.Dense(width, use_bias=False, dtype=x.dtype)(x)

    @nn.nowrap
    def conv(self, x, width, *window, **options):
        return nn.Conv(width, window, use_bias=False, dtype=x.dtype, **options)(x)

    @nn.nowrap
    def norm(self, kind, x, *fused, **options):
        if kind == "BatchNorm":
            options["use_running_average"] = False
        options |= {"dtype": x.dtype, "implementation": self.implementation}
        return models.norm(self.style, kind, x, *fused, **options)

    @nn.nowrap
    def add_and_norm(self, kind, x, update, name):
        """The norm of x + update, and that sum."""
        if self.style != "fused":
            return self.norm(kind, total := x + update), total
        parameters = [self.param(f"{name}_scale", nn.initializers.ones, x.shape[-1:])]
        function = jaxnorm.add_rms_norm
        if kind == "LayerNorm":
            parameters.append(self.param(f"{name}_bias", nn.initializers.zeros, x.shape[-1:]))
            function = jaxnorm.add_layer_norm
        return function(update, x, *parameters, implementation=self.implementation)


def _transformer(kind, parts, x, _):
    width = x.shape[-1]
    h = parts.norm(kind, x := parts.dense(x, width))
    for block in range(4):
        update = parts.dense(parts.dense(h, width), width)
        h, x = parts.add_and_norm(kind, x, update, f"attention_{block}")
        if kind == "RMSNorm":
            h = nn.silu(parts.dense(h, 3 * width)) * parts.dense(h, 3 * width)
        else:
            h = nn.gelu(parts.dense(h, 4 * width))
        h, x = parts.add_and_norm(kind, x, parts.dense(h, width), f"mlp_{block}")
    return h


def _basic_blocks(parts, x, _):
    width = x.shape[-1]
    x = parts.norm("BatchNorm", parts.conv(x, width, 3, 3), "relu")
    for _ in range(4):
        h = parts.norm("BatchNorm", parts.conv(x, width, 3, 3), "relu")
        x = parts.norm("BatchNorm", parts.conv(h, width, 3, 3), "relu", x)
    return x.mean((1, 2))


def _bottlenecks(parts, x, _):
    width = x.shape[-1]
    x = parts.conv(x, 4 * width, 1, 1)
    for _ in range(4):
        h = parts.norm("BatchNorm", parts.conv(x, width, 1, 1), "relu")
        h = parts.norm("BatchNorm", parts.conv(h, width, 3, 3), "relu")
        x = parts.norm("BatchNorm", parts.conv(h, 4 * width, 1, 1), "relu", x)
    return x.mean((1, 2))


def _unet(parts, x, _):
    width = x.shape[-1]
    x = parts.conv(x, width, 1, 1)
    for _ in range(3):
        h = parts.conv(parts.norm("GroupNorm", x, "silu"), width, 3, 3)
        x += parts.conv(parts.norm("GroupNorm", h, "silu"), width, 3, 3)
    return x


def _padded_sequences(parts, x, mask):
    """Like the convolution modules of a Conformer."""
    width = x.shape[-1]
    x = parts.dense(x, width)
    for _ in range(4):
        h = parts.conv(parts.norm("LayerNorm", x) * mask.astype(x.dtype), width, 3)
        x += parts.dense(parts.norm("BatchNorm", h, "silu", mask=mask), width)
    return x * mask.astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Network:
    name: str
    body: Callable
    shapes: dict[str, tuple[int, ...]]
    """Of the input: one that jaxnorm was tuned on, one that it was not, and one for a CPU."""

    def step(self, size: str, dtype: str, style: str, implementation: str | None = None):
        """A jitted gradient step, and the types of its arguments."""
        model, shape = Parts(self.body, style, implementation), self.shapes[size]

        def step(variables, x, mask):
            def loss(parameters):
                given = variables | {"params": parameters}
                y, statistics = model.apply(given, x, mask, mutable=["batch_stats"])
                return jnp.mean(nn.relu(y).astype("float32") ** 2), statistics

            return jax.value_and_grad(loss, has_aux=True)(variables["params"])

        x, mask = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((*shape[:2], 1), bool)
        return jax.jit(step), (jax.eval_shape(model.init, jax.random.key(0), x, mask), x, mask)


@functools.cache
def noise(shape: tuple[int, ...], dtype: np.dtype, std: float) -> jax.Array:
    values = np.random.default_rng(0).standard_normal(shape, "float32")
    return jax.device_put((values * np.float32(std)).astype(dtype))


def arguments(types: tuple) -> tuple:
    """Values for a step, which are the same in every style."""

    def variable(path, kind):
        if path[-1].key == "kernel":
            return noise(kind.shape, kind.dtype, math.prod(kind.shape[:-1]) ** -0.5)
        return jnp.full(kind.shape, path[-1].key.endswith(("scale", "var")), kind.dtype)

    variables, x, _ = types
    lengths = np.linspace(0.5, 1, x.shape[0]) * x.shape[1]
    mask = jax.device_put((np.arange(x.shape[1]) < lengths[:, None])[..., None])
    return jax.tree.map_with_path(variable, variables), noise(x.shape, x.dtype, 1), mask


def _network(name, body, *shapes):
    return Network(name, body, dict(zip(SIZES, shapes, strict=True)))


SIZES = ("tuned", "other", "tiny")
_decoder, _vit = (functools.partial(_transformer, kind) for kind in ("RMSNorm", "LayerNorm"))
NETWORKS = [
    _network("RMS decoder", _decoder, (8, 2048, 2048), (6, 1500, 1536), (2, 8, 64)),
    _network("ViT", _vit, (64, 256, 768), (96, 197, 1024), (2, 8, 64)),
    _network("Basic ResNet", _basic_blocks, (128, 56, 56, 64), (200, 28, 28, 160), (2, 6, 6, 16)),
    _network("Bottleneck ResNet", _bottlenecks, (128, 56, 56, 64), (96, 30, 30, 96), (2, 6, 6, 16)),
    _network("U-Net", _unet, (16, 64, 64, 320), (12, 48, 48, 640), (2, 6, 6, 64)),
    _network("Masked sequences", _padded_sequences, (64, 1000, 512), (48, 750, 768), (2, 8, 64)),
]
