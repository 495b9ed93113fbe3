"""Small models of four kinds, each with a choice of normalization."""

import functools

import flax.linen as nn
import jax

import jaxnorm

STYLES = ("none", "Flax", "swapped", "fused")


def norm(style, kind, x, activation=None, residual=None, mask=None, implementation=None, **options):
    """`activation(norm(x) + residual)`: in one layer if fused, and otherwise written out."""
    if style == "Flax":
        x = getattr(nn, kind)(**options)(x, mask=mask)
    elif style != "none":
        layer = functools.partial(getattr(jaxnorm, kind), implementation=implementation, **options)
        if style == "fused":
            return layer(activation=activation)(x, mask=mask, residual=residual)
        x = layer()(x, mask=mask)
    return written_out(x, activation, residual)


def written_out(y, activation, residual):
    y = y if residual is None else y + residual
    if activation is None:
        return y
    return activation(y) if callable(activation) else getattr(jax.nn, activation)(y)


class ResNet(nn.Module):
    style: str
    shape: tuple[int, ...] = (64, 32, 32, 3)

    @nn.compact
    def __call__(self, x):
        batch = functools.partial(norm, self.style, "BatchNorm", use_running_average=False)
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), use_bias=False)
        x = batch(conv(16)(x), "relu")
        for width in (16, 32, 64):
            x = x if width == 16 else conv(width, kernel_size=(1, 1), strides=2)(x)
            for _ in range(2):
                x = batch(conv(width)(batch(conv(width)(x), "relu")), "relu", x)
        return x.mean((1, 2))


class ResNet50(nn.Module):
    style: str
    implementation: str | None = None
    shape: tuple[int, ...] = (32, 224, 224, 3)

    @nn.compact
    def __call__(self, x):
        def layer(x, width, window, stride, *fused):
            x = nn.Conv(width, (window, window), stride, use_bias=False)(x)
            options = {"use_running_average": False, "implementation": self.implementation}
            return norm(self.style, "BatchNorm", x, *fused, **options)

        x = nn.max_pool(layer(x, 64, 7, 2, "relu"), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            width = 64 << stage
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                h = layer(layer(x, width, 1, 1, "relu"), width, 3, stride, "relu")
                shortcut = x if block else layer(x, 4 * width, 1, stride)
                x = layer(h, 4 * width, 1, 1, "relu", shortcut)
        return nn.Dense(1000)(x.mean((1, 2)))


class Transformer(nn.Module):
    style: str
    shape: tuple[int, ...] = (16, 128, 128)

    @nn.compact
    def __call__(self, x):
        width = self.shape[-1]
        for _ in range(4):
            x += nn.SelfAttention(4)(norm(self.style, "LayerNorm", x))
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(norm(self.style, "LayerNorm", x))))
        return norm(self.style, "LayerNorm", x)


class UNetBlock(nn.Module):
    style: str
    shape: tuple[int, ...] = (8, 64, 64, 64)

    @nn.compact
    def __call__(self, x):
        h = x = nn.Dense(self.shape[-1])(x)
        for _ in range(2):
            h = nn.Conv(self.shape[-1], (3, 3))(norm(self.style, "GroupNorm", h, "silu"))
        return x + h


class MLP(nn.Module):
    style: str
    depth: int = 6
    shape: tuple[int, ...] = (4096, 128)

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = norm(self.style, "LayerNorm", nn.Dense(self.shape[-1])(x), "relu")
        return x
