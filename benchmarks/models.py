"""Small models of four kinds, each with a choice of normalization."""

import functools

import flax.linen as nn
import jax

import jaxnorm

STYLES = ("none", "Flax", "swapped", "fused")
KERNELS = "mosaic" if jax.default_backend() == "gpu" else "numba"
"""What the style "kernels", which is otherwise "fused", asks for by name."""


def _norm(style: str, kind: str, x, activation=None, residual=None, **options):
    """`activation(norm(x) + residual)`: in one layer if fused, and otherwise written out."""
    if style in ("fused", "kernels"):
        options["implementation"] = KERNELS if style == "kernels" else None
        return getattr(jaxnorm, kind)(activation=activation, **options)(x, residual=residual)
    if style != "none":
        x = getattr(nn if style == "Flax" else jaxnorm, kind)(**options)(x)
    x = x if residual is None else x + residual
    return x if activation is None else getattr(jax.nn, activation)(x)


class ResNet(nn.Module):
    style: str
    shape: tuple[int, ...] = (64, 32, 32, 3)

    @nn.compact
    def __call__(self, x):
        norm = functools.partial(_norm, self.style, "BatchNorm", use_running_average=False)
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), use_bias=False)
        x = norm(conv(16)(x), "relu")
        for width in (16, 32, 64):
            x = x if width == 16 else conv(width, kernel_size=(1, 1), strides=2)(x)
            for _ in range(2):
                x = norm(conv(width)(norm(conv(width)(x), "relu")), "relu", x)
        return x.mean((1, 2))


class Transformer(nn.Module):
    style: str
    shape: tuple[int, ...] = (16, 128, 128)

    @nn.compact
    def __call__(self, x):
        width = self.shape[-1]
        for _ in range(4):
            x += nn.SelfAttention(4)(_norm(self.style, "LayerNorm", x))
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(_norm(self.style, "LayerNorm", x))))
        return _norm(self.style, "LayerNorm", x)


class UNetBlock(nn.Module):
    style: str
    shape: tuple[int, ...] = (8, 64, 64, 64)

    @nn.compact
    def __call__(self, x):
        h = x = nn.Dense(self.shape[-1])(x)
        for _ in range(2):
            h = nn.Conv(self.shape[-1], (3, 3))(_norm(self.style, "GroupNorm", h, "silu"))
        return x + h


class MLP(nn.Module):
    style: str
    depth: int = 6
    shape: tuple[int, ...] = (4096, 128)

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = _norm(self.style, "LayerNorm", nn.Dense(self.shape[-1])(x), "relu")
        return x
