"""A textbook reference in float64, the layouts to try it on, and comparisons."""

import dataclasses
import functools
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm

ROOT = Path(__file__).parents[2]


def normal(seed, shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def textbook(
    x,
    scale=None,
    bias=None,
    *,
    axes,
    centered=True,
    epsilon=1e-6,
    mask=None,
    residual=None,
    activation=None,
):
    """Plain two-pass jnp, for JAX to differentiate. Every array has the rank of x."""
    x = jnp.asarray(x)
    where = None if mask is None else jnp.broadcast_to(mask, x.shape)
    if centered:
        x = x - jax.lax.stop_gradient(x.max(axes, keepdims=True, where=where, initial=-jnp.inf))
        x = x - x.mean(axes, keepdims=True, where=where)
    y = x / jnp.sqrt((x * x).mean(axes, keepdims=True, where=where) + epsilon)
    y = y if scale is None else y * scale
    for term in (bias, residual):
        y = y if term is None else y + term
    name, *parameter = activation if isinstance(activation, tuple) else (activation,)
    return y if name is None else getattr(jax.nn, name)(y, *parameter)


def with_gradients(function, arrays, cotangent):
    """`{"y": function(**arrays)}`, and the gradient of each array under its name."""
    y, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
    return {"y": y, **pull_back(cotangent)[0]}


def in_float64(function, *args):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda array: np.asarray(array, np.float64), args)
        return jax.tree.map(np.asarray, function(*wide))


def error(actual, expected, size=None):
    """The largest error, over the largest reference value or over `size`."""
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    actual, expected = np.asarray(actual, wide), np.asarray(expected, wide)
    assert actual.shape == expected.shape
    largest = np.abs(actual - expected).max(initial=0)
    return 0.0 if largest == 0 else largest / max(size or np.abs(expected).max(), 1e-300)


def assert_close(actual, expected, tolerance=1e-6):
    errors = jax.tree.map(error, actual, expected)
    assert all(value <= tolerance for value in jax.tree.leaves(errors)), errors


def excusing_nan(actual, expected):
    """Past the promised range a result may be NaN, so those elements take their right values."""
    return jax.tree.map(
        lambda found, right: np.where(np.isnan(found), right, found), actual, expected
    )


def implementations_in(function, *args):
    """Which back ends run, by direction."""
    choices = jaxnorm.which_implementation(function, *args)
    return {(choice.direction, choice.implementation) for choice in choices}


def run_python(code, timeout=300, **environment):
    """Runs code in a new process on the CPU, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@dataclasses.dataclass(frozen=True)
class Layout:
    """A call, with the view of x on which `textbook` does the same."""

    name: str
    call: Callable
    shape: tuple
    parameter_shape: tuple
    axes: tuple
    centered: bool = True
    split: tuple | None = None
    """An axis, and the number of groups to split it into."""

    def __str__(self):
        return self.name

    def view(self, array):
        if self.split is None or array is None:
            return array
        axis, groups = self.split
        parts = (1, 1) if array.shape[axis] == 1 else (groups, -1)
        return array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])

    def reference(self, activation=None, epsilon=1e-6, **arrays):
        views = {name: self.view(array) for name, array in arrays.items()}
        y = textbook(
            **views, axes=self.axes, centered=self.centered, activation=activation, epsilon=epsilon
        )
        return y.reshape(self.shape)

    def arrays(self, dtype="float32"):
        scale, bias = normal(1, self.parameter_shape), normal(2, self.parameter_shape)
        return {"x": normal(0, self.shape, dtype), "scale": 1 + scale / 4, "bias": bias}


def batch_norm(*args, epsilon=1e-6, **kwargs):
    return jaxnorm.batch_norm(*args, epsilon=epsilon, **kwargs)[0]


def _with(function, **keywords):
    return functools.partial(function, **keywords)


# All are large enough to be split among threads, and few sizes divide by a vector's width.
BATCH = Layout("batch", batch_norm, (9, 23, 19, 37), (1, 1, 1, 37), (0, 1, 2))
LAYER = Layout("layer", jaxnorm.layer_norm, (5, 113, 300), (1, 1, 300), (2,))
RMS = Layout("rms", jaxnorm.rms_norm, (5, 113, 300), (1, 1, 300), (2,), centered=False)
BATCH_FIRST = Layout(
    "batch first", _with(batch_norm, feature_axes=1), (11, 21, 25, 23), (1, 21, 1, 1), (0, 2, 3)
)
GROUP = Layout(
    "group",
    _with(jaxnorm.group_norm, num_groups=6),
    (3, 29, 31, 66),
    (1, 1, 1, 66),
    (1, 2, 4),
    split=(3, 6),
)
MAIN = [BATCH, LAYER, RMS, BATCH_FIRST, GROUP]
OTHERS = [
    Layout("three channels", batch_norm, (17, 61, 67, 3), (1, 1, 1, 3), (0, 1, 2)),
    Layout("short and wide", batch_norm, (37, 4100), (1, 4100), (0,)),
    Layout(
        "conditional first", _with(batch_norm, feature_axes=1), (7, 40, 500), (7, 40, 1), (0, 2)
    ),
    Layout("conditional", batch_norm, (7, 500, 40), (7, 1, 40), (0, 1)),
    Layout(
        "tiny planes", _with(batch_norm, feature_axes=1), (300, 50, 3, 3), (1, 50, 1, 1), (0, 2, 3)
    ),
    Layout(
        "two feature axes", _with(batch_norm, feature_axes=(1, 2)), (900, 5, 30), (1, 5, 30), (0,)
    ),
    Layout("adaptive", jaxnorm.layer_norm, (5, 290, 100), (5, 1, 100), (2,)),
    Layout("per token", jaxnorm.layer_norm, (3, 200, 130), (3, 200, 130), (2,)),
    Layout("per head", jaxnorm.rms_norm, (2, 210, 5, 64), (1, 1, 5, 64), (3,), centered=False),
    Layout("many rows", jaxnorm.layer_norm, (20001, 9), (1, 9), (1,)),
    Layout(
        "one image", _with(batch_norm, feature_axes=1), (2, 3, 201, 199), (1, 3, 1, 1), (0, 2, 3)
    ),
    Layout("long rows", jaxnorm.layer_norm, (3, 50001), (1, 50001), (1,)),
    Layout(
        "whole image",
        _with(jaxnorm.layer_norm, reduction_axes=(1, 2, 3)),
        (2, 50, 51, 30),
        (1, 1, 1, 30),
        (1, 2, 3),
    ),
    Layout(
        "channel axis",
        _with(jaxnorm.layer_norm, reduction_axes=1, feature_axes=1),
        (5, 96, 300),
        (1, 96, 1),
        (1,),
    ),
    Layout("instance", jaxnorm.instance_norm, (9, 21, 22, 40), (1, 1, 1, 40), (1, 2)),
    Layout(
        "instance first",
        _with(jaxnorm.instance_norm, feature_axes=1),
        (3, 20, 47, 49),
        (1, 20, 1, 1),
        (2, 3),
    ),
    Layout(
        "group first",
        _with(jaxnorm.group_norm, num_groups=4, feature_axis=1),
        (3, 20, 47, 49),
        (1, 20, 1, 1),
        (2, 3, 4),
        split=(1, 4),
    ),
    Layout(
        "group of rank 2",
        _with(jaxnorm.group_norm, num_groups=5),
        (1500, 100),
        (1, 100),
        (2,),
        split=(1, 5),
    ),
]
WITHOUT_MOSAIC = [
    layout for layout in OTHERS if layout.name in ("conditional first", "long rows", "channel axis")
]
