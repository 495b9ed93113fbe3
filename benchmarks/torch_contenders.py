"""A case as PyTorch runs it, on the same memory layout."""

from collections.abc import Callable

import jax
import numpy as np
import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.cases import EPSILON, GROUPS, Case

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def _tensor(array: jax.Array) -> torch.Tensor:
    wide = "float64" if array.dtype == "float64" else "float32"
    return torch.from_numpy(np.array(array, wide)).to(DEVICE, getattr(torch, array.dtype.name))


def _masked_batch_norm(x, scale, bias, mask):
    wide, weight = x.float(), mask / mask.sum()
    centered = wide - (wide * weight).sum((0, 1))
    var = (centered * centered * weight).sum((0, 1))
    return (centered * (torch.rsqrt(var + EPSILON) * scale) + bias).to(x.dtype)


def _forward(case: Case, parameter_dtype: torch.dtype) -> Callable:
    var = torch.linspace(0.5, 1.5, case.channels, dtype=parameter_dtype, device=DEVICE)
    mean, width = var - 1, (case.channels,)
    mask = torch.from_numpy(case.padding_mask()).to(DEVICE) if case.mask else None

    def normalize(x, scale, bias):
        image = x.movedim(case.axis, 1)
        if DEVICE == "cuda" and case.layer in ("layer", "group"):  # These take one dtype there.
            scale, bias = scale.to(x.dtype), bias.to(x.dtype)
        match case.layer:
            case "batch" if case.mask:
                return _masked_batch_norm(x, scale, bias, mask)
            case "batch":
                image = functional.batch_norm(image, None, None, scale, bias, True, eps=EPSILON)
            case "inference":
                image = functional.batch_norm(image, mean, var, scale, bias, eps=EPSILON)
            case "group":
                image = functional.group_norm(image, GROUPS, scale, bias, EPSILON)
            case "instance":
                image = functional.instance_norm(image, weight=scale, bias=bias, eps=EPSILON)
            case "layer" if case.per_example:
                return functional.layer_norm(x, width, eps=EPSILON) * scale.to(x.dtype) + bias.to(
                    x.dtype
                )
            case "layer":
                return functional.layer_norm(x, width, scale, bias, EPSILON)
            case "rms" | "add_rms":
                return functional.rms_norm(x, width, scale.to(x.dtype), EPSILON)
            case "l2":
                return functional.normalize(x, dim=-1)
        return image.movedim(1, case.axis)

    def forward(x, scale=None, bias=None, residual=None):
        if case.layer == "moments":
            return torch.var_mean(x.float(), tuple(range(x.ndim - 1)), correction=0)[::-1]
        if case.layer == "add_rms":
            return normalize(total := x + residual, scale, bias), total
        y = normalize(x, scale, bias)
        y = y if residual is None else y + residual
        if case.activation == "gelu":
            y = functional.gelu(y, approximate="tanh")
        elif case.activation is not None:
            y = getattr(functional, case.activation)(y)
        return (y.to(getattr(torch, case.out_dtype)),)

    return forward


def runner(
    case: Case, arrays: dict, cotangent: object, backward: bool, compiled: bool, calls: int = 1
) -> Callable:
    """Returns results in the order of the JAX contenders' leaves."""
    tensors = {name: _tensor(arrays[name]).requires_grad_(backward) for name in sorted(arrays)}
    cotangents = [_tensor(leaf) for leaf in jax.tree.leaves(cotangent)]
    forward = _forward(case, torch.float64 if case.dtype == "float64" else torch.float32)
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)

    def run():
        results = forward(**tensors)
        gradients = (
            torch.autograd.grad(results, list(tensors.values()), cotangents) if backward else ()
        )
        return *results, *gradients

    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    return timing.queued(run, lambda _: wait(), calls)


def as_numpy(value: object) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    return np.asarray(value, np.float64)
