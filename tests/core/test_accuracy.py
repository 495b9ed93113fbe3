"""Values and gradients against float64, on hard data and on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers import support
from tests.helpers.support import (
    MAIN,
    OTHERS,
    assert_close,
    error,
    in_float64,
    normal,
    with_gradients,
)


def _spike(x, index, value):
    x = x.copy()
    x.reshape(-1)[index] = value
    return x


def _first_slice_far(x):
    x = x.copy()
    x[0, 0] += 1e4
    return x


DATA = {
    "normal": lambda x: x,
    "mean 10": lambda x: x + 10,
    "mean 1e4": lambda x: x + 1e4,
    "mean -1e7": lambda x: x * 3 - 1e7,
    "outlier first": lambda x: _spike(x, 0, 1e6),
    "outlier inside": lambda x: _spike(x + 100, x.size // 2, -1e5),
    "first slice far": _first_slice_far,
    "sorted": lambda x: np.sort(x + 50, axis=None).reshape(x.shape),
    "sparse": lambda x: np.maximum(x - 1, 0) * 100,
    "1e20": lambda x: x * 1e20,
    "1e24": lambda x: x * 2e23,
    "mean 1e24": lambda x: x * 1e20 + 1e24,
    "1e30": lambda x: x * 2e29,
    "mean 1e30": lambda x: x * 1e26 + 1e30,
    "1e-20": lambda x: x * 1e-20,
}


@pytest.fixture
def implementation(form):
    return form


def _pair(layout, implementation, **options):
    ours = functools.partial(layout.call, implementation=implementation, **options)
    options.pop("dtype", None)
    return (
        jax.jit(functools.partial(with_gradients, f))
        for f in (ours, functools.partial(layout.reference, **options))
    )


@pytest.mark.parametrize("layout", MAIN, ids=str)
def test_hard_data(layout, implementation):
    ours, reference = _pair(layout, implementation)
    dy, errors = normal(3, layout.shape), {}
    for name, harden in DATA.items():
        arrays = layout.arrays()
        arrays["x"] = harden(arrays["x"])
        found, expected = ours(arrays, dy), in_float64(reference, arrays, dy)
        if "1e30" in name and implementation != "numba":
            found = support.excusing_nan(found, expected)
        found = jax.tree.map(error, found, expected)
        errors |= {(name, key): value for key, value in found.items() if not value <= 1e-6}
    assert not errors


@pytest.mark.parametrize("width", [64, 128, 1024])
def test_neighbouring_outliers_anywhere_in_a_row(width, implementation):
    x = normal(0, (width, width))
    for row in range(width):
        x[row, row : row + 8] += 1000 + 100 * row
    expected = in_float64(functools.partial(support.textbook, axes=1), x)
    assert_close(jaxnorm.layer_norm(x, implementation=implementation), expected)


@pytest.mark.parametrize("layout", OTHERS, ids=str)
def test_other_layouts(layout, implementation):
    if implementation == "mosaic" and layout in support.WITHOUT_MOSAIC:
        pytest.skip("the Mosaic kernels refuse this layout")
    ours, reference = _pair(layout, implementation)
    arrays, dy = layout.arrays(), normal(3, layout.shape)
    for mean in (0, 1e4):
        arrays["x"] += mean
        assert_close(ours(arrays, dy), in_float64(reference, arrays, dy))


@pytest.mark.parametrize("layout", [layout for layout in MAIN if layout.centered], ids=str)
def test_constant_data_centres_to_exactly_zero(layout, implementation):
    ours, reference = _pair(layout, implementation)
    arrays, dy = layout.arrays(), normal(3, layout.shape)
    for value in (0.0, 0.1, 1234.567, -1e30, 1e-30):
        arrays["x"] = np.full(layout.shape, value, "float32")
        found = ours(arrays, dy)
        np.testing.assert_array_equal(found["y"], np.broadcast_to(arrays["bias"], layout.shape))
        assert_close(found, in_float64(reference, arrays, dy))


@pytest.mark.parametrize("layout", MAIN, ids=str)
def test_gradients_whose_terms_cancel(layout, implementation):
    """With dy constant or parallel to y, errors are measured against the size of the terms."""
    ours, reference = _pair(layout, implementation)
    arrays = layout.arrays() | {"scale": np.ones(layout.parameter_shape, "float32")}
    for dy in (np.full(layout.shape, 0.1, "float32"), arrays["x"]):
        found, expected = ours(arrays, dy), in_float64(reference, arrays, dy)
        count = dy.size / arrays["scale"].size
        assert error(found["x"], expected["x"], np.abs(dy).max()) <= 1e-6
        for name in ("scale", "bias"):
            assert error(found[name], expected[name], np.abs(dy).mean() * count) <= 1e-6


@pytest.mark.parametrize("layout", MAIN[:3], ids=str)
@pytest.mark.parametrize(
    ("dtype", "out"), [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float32")]
)
def test_half_precision_rounds_once(layout, dtype, out, implementation):
    ours, reference = _pair(layout, implementation, dtype=out)
    arrays, dy = layout.arrays(), normal(3, layout.shape, out)
    arrays["x"] = (arrays["x"] * 50 + 300).astype(jnp.dtype(dtype))
    found, expected = ours(arrays, dy), in_float64(reference, arrays, dy)
    assert (found["y"].dtype, found["x"].dtype, found["scale"].dtype) == (out, dtype, "float32")
    for name, value in found.items():
        kind = jnp.finfo(value.dtype)
        half_ulp = np.maximum(np.abs(expected[name]), float(kind.tiny)) * float(kind.eps) / 2
        excess = np.abs(np.asarray(value, "float64") - expected[name]) - half_ulp
        assert excess.max() <= 1e-6 * np.abs(expected[name]).max(), name


@pytest.mark.parametrize("layout", MAIN[:3], ids=str)
def test_float64_stays_float64(layout, implementation, float64):
    ours, reference = _pair(layout, implementation, activation="silu")
    arrays = jax.tree.map(np.float64, layout.arrays())
    arrays["x"], dy = normal(0, layout.shape, "float64") + 1e9, normal(3, layout.shape, "float64")
    found = ours(arrays, dy)
    assert {value.dtype.name for value in found.values()} == {"float64"}
    assert_close(found, reference(arrays, dy), 1e-13)


@pytest.mark.parametrize("function", [jaxnorm.layer_norm, jaxnorm.rms_norm, jaxnorm.l2_normalize])
def test_overflow_is_never_a_silent_zero(function, implementation):
    run = jax.jit(functools.partial(function, implementation=implementation))
    for value in (1e25, 3e38, np.inf):
        y = np.asarray(run(_spike(normal(0, (4, 1000)), 1, value)))
        assert np.isnan(y[0, 1]) or y[0, 1] > 0.99
        assert np.isfinite(y[1:]).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lone_statistic_at_the_end_of_the_range(dtype, implementation):
    """XLA reorders products with constants differently where an array has one element."""
    x = (normal(0, 5000) * 2e23).astype(jnp.dtype(dtype))
    y = jaxnorm.layer_norm(x, dtype="float32", implementation=implementation)
    assert_close(y, in_float64(functools.partial(support.textbook, axes=0), x))


def test_moments(implementation):
    run = jax.jit(lambda x: jaxnorm.moments(x, (0, 1), implementation=implementation))
    for name, harden in DATA.items():
        x = harden(normal(0, (40, 300, 20)))
        mean, var, count = run(x)
        wide = x.astype("float64")
        assert error(mean, wide.mean((0, 1)), np.abs(wide).mean((0, 1)).max()) <= 1e-6, name
        if 1e-30 < wide.var((0, 1)).max() < 1e38:
            assert error(var, wide.var((0, 1))) <= 1e-6, name
        np.testing.assert_array_equal(count, np.full(20, 12000))


@pytest.mark.parametrize("magnitude", [1.0, 1e-8, 1e-25, 1e29])
def test_l2_normalize(magnitude, implementation):
    arrays, dy = {"x": normal(0, (700, 200)) * np.float32(magnitude)}, normal(1, (700, 200))
    ours = functools.partial(jaxnorm.l2_normalize, implementation=implementation)

    def reference(x):
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    expected = in_float64(functools.partial(with_gradients, reference), arrays, dy)
    assert_close(jax.jit(functools.partial(with_gradients, ours))(arrays, dy), expected)


@pytest.mark.parametrize("layout", [support.BATCH, support.BATCH_FIRST], ids=str)
@pytest.mark.parametrize(("mean", "std"), [(0, 1), (1e4, 1), (0, 1e15)])
def test_inference(layout, mean, std, implementation):
    arrays, dy = layout.arrays(), normal(3, layout.shape)
    arrays["x"] = arrays["x"] * np.float32(std) + np.float32(mean)
    arrays["mean"] = normal(4, layout.parameter_shape) * np.float32(std) + np.float32(mean)
    arrays["var"] = (normal(5, layout.parameter_shape) ** 2 + 0.5) * np.float32(std**2)
    ours = functools.partial(jaxnorm.batch_norm_inference, implementation=implementation)

    def reference(x, mean, var, scale, bias):
        return (x - mean) / jnp.sqrt(var + 1e-5) * scale + bias

    expected = in_float64(functools.partial(with_gradients, reference), arrays, dy)
    assert_close(jax.jit(functools.partial(with_gradients, ours))(arrays, dy), expected)
