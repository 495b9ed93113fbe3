"""Values against float64 NumPy, and two orders of gradients against finite differences."""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np

import jaxnorm
from jaxnorm.testing import check_gradients

_EPSILON = 1e-5
_ROW = "{:<22}{:<16}{:>8}{:>12}{:>12}  {}"


class _Layer(NamedTuple):
    name: str
    run: Callable[..., jax.Array]
    """Of x, and of one vector that serves as every parameter and statistic."""
    reference: Callable[..., np.ndarray]


def _standardized(x: np.ndarray, axes: int | tuple[int, ...], centered: bool = True) -> np.ndarray:
    x = x - x.mean(axes, keepdims=True) if centered else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + _EPSILON)


def _layers() -> list[_Layer]:
    def affine(
        name: str, standardized: Callable[[np.ndarray], np.ndarray], **options: int
    ) -> _Layer:
        function = functools.partial(getattr(jaxnorm, name), epsilon=_EPSILON, **options)
        return _Layer(
            name,
            lambda x, v: jax.tree.leaves(function(x, v, v))[0],
            lambda x, v: standardized(x) * v + v,
        )

    def added(name: str, centered: bool) -> _Layer:
        return _Layer(
            name,
            lambda x, v: getattr(jaxnorm, name)(x, x, v, epsilon=_EPSILON)[0],
            lambda x, v: _standardized(2 * x, 2, centered) * v,
        )

    def in_groups(x: np.ndarray) -> np.ndarray:
        return _standardized(x.reshape(*x.shape[:2], 4, -1), (1, 3)).reshape(x.shape)

    return [
        affine("batch_norm", lambda x: _standardized(x, (0, 1))),
        _Layer(
            "batch_norm_inference",
            lambda x, v: jaxnorm.batch_norm_inference(x, v, v, v, v, epsilon=_EPSILON),
            lambda x, v: (x - v) / np.sqrt(v + _EPSILON) * v + v,
        ),
        affine("layer_norm", lambda x: _standardized(x, 2)),
        affine("rms_norm", lambda x: _standardized(x, 2, centered=False)),
        affine("group_norm", in_groups, num_groups=4),
        affine("instance_norm", lambda x: _standardized(x, 1)),
        added("add_layer_norm", centered=True),
        added("add_rms_norm", centered=False),
        _Layer("normalize", lambda x, v: jaxnorm.normalize(x, v, v), lambda x, v: (x - v) / v),
        _Layer(
            "moments", lambda x, v: jaxnorm.moments(x, 1).var * v[None], lambda x, v: x.var(1) * v
        ),
        _Layer(
            "l2_normalize",
            lambda x, v: jaxnorm.l2_normalize(x * v[None, None]),
            lambda x, v: x * v / np.linalg.norm(x * v, axis=2, keepdims=True),
        ),
    ]


def _tolerance(device_kind: str) -> float:
    """What docs/accuracy.md promises. Up to v5, a TPU's division is off by up to 2.4e-5."""
    return 1e-4 if re.match(r"TPU ?v[2-5]", device_kind) else 1e-6


def _check(layer: _Layer, modes: tuple[Literal["fwd", "rev"], ...], tolerance: float) -> bool:
    random = np.random.default_rng(0)
    x, vector = random.standard_normal((2, 12, 40), "float32"), 1 + random.random(40, "float32")
    run = jax.jit(layer.run)
    errors = []
    # Large enough to be shared among threads, and far enough from 0 to defeat a careless variance.
    for data in (x, random.standard_normal((4, 1000, 40), "float32") + 1000):
        expected = layer.reference(data.astype("float64"), vector.astype("float64"))
        errors.append(
            np.abs(np.asarray(run(data, vector)) - expected).max() / np.abs(expected).max()
        )
    report = check_gradients(run, (x, vector), order=2, modes=modes)
    by_order = [
        max((c.error for c in report.checks if c.order == n), default=np.nan) for n in (1, 2)
    ]
    verdict = report.verdict if np.max(errors) <= tolerance else "fail"
    used = {choice.implementation for choice in jaxnorm.which_implementation(run, x, vector)}
    figures = (f"{error:.0e}" for error in (np.max(errors), *by_order))
    print(_ROW.format(layer.name, ", ".join(sorted(used)), *figures, verdict), flush=True)
    if not report:
        print(report)
    return verdict == "pass"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jaxnorm", description=__doc__)
    parser.add_argument(
        "--forward-mode", action="store_true", help="check it too, which takes longer"
    )
    modes: tuple[Literal["fwd", "rev"], ...] = (
        ("fwd", "rev") if parser.parse_args(arguments).forward_mode else ("rev",)
    )
    device = jax.devices()[0].device_kind
    tolerance = _tolerance(device)
    print(f"JAX {jax.__version__} on {device}, where values are held to {tolerance:.0e}.")
    print("Relative errors in float32:\n")
    print(_ROW.format("Layer", "Implementation", "Value", "1st order", "2nd order", "Verdict"))
    passed = [_check(layer, modes, tolerance) for layer in _layers()]
    print(f"\n{sum(passed)} of {len(passed)} layers pass.")
    return 0 if all(passed) else 1
