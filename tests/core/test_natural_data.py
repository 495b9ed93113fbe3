"""The contract on data as people have it, in the programs that each platform gets.

A program exported for a GPU or a TPU runs here with this device's arithmetic.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import (
    Layout,
    assert_close,
    batch_norm,
    error,
    in_float64,
    normal,
    with_gradients,
)

_group_norm = functools.partial(jaxnorm.group_norm, num_groups=4)
IMAGES = (16, 14, 14, 24)
LAYOUTS = [
    Layout("batch", batch_norm, IMAGES, (1, 1, 1, 24), (0, 1, 2)),
    Layout("small batch", batch_norm, (30, 6, 6, 3), (1, 1, 1, 3), (0, 1, 2)),
    Layout("layer", jaxnorm.layer_norm, (8, 16, 96), (1, 1, 96), (2,)),
    Layout("rms", jaxnorm.rms_norm, (8, 16, 96), (1, 1, 96), (2,), centered=False),
    Layout("group", _group_norm, IMAGES, (1, 1, 1, 24), (1, 2, 4), split=(3, 4)),
    Layout("instance", jaxnorm.instance_norm, IMAGES, (1, 1, 1, 24), (1, 2)),
]


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def exported(request):
    """`exported(function)` runs the program that this platform would get."""

    def exported(function):
        unchecked = [jax.export.DisabledSafetyCheck.platform()]
        export = jax.export.export(
            jax.jit(function), platforms=[request.param], disabled_checks=unchecked
        )
        programs = {}

        def run(*args):
            types = tuple(map(jax.typeof, jax.tree.leaves(args)))
            if types not in programs:
                program = export(*args)
                assert "f64" not in program.mlir_module()
                programs[types] = jax.jit(program.call)
            return programs[types](*args)

        return run

    return exported


def _natural(shape):
    noise, index = normal(0, shape), np.indices(shape)
    calm = 5 + noise / 10
    yield "padded", np.where(index[1] < shape[1] * 0.6, calm, 0)
    yield "mostly padding", np.where(index[1] < 2, 300 + 20 * noise, 0)
    yield "sparse", np.where(noise > 2.7, 1000 * noise, 0)
    yield "far from 0", 1000 + 8 * noise
    for period in (2, 7, 31):
        spikes = np.arange(noise.size).reshape(shape) % period == 0
        yield f"period {period}", noise + 1000 * spikes
    for axis in (0, 1, -1):
        for place in range(shape[axis]):
            yield f"blank at {place} of axis {axis}", np.where(index[axis] == place, 0, calm)
            yield (
                f"huge at {place} of axis {axis}",
                np.where(index[axis] == place, 900 + noise, calm),
            )


def _excess(found, expected, size):
    """The error beyond what one rounding explains, over the largest value."""
    if found.dtype == "float32":
        return error(found, expected, max(size, np.abs(expected).max()))
    kind = jnp.finfo(found.dtype)
    rounding = np.maximum(np.abs(expected), float(kind.tiny)) * float(kind.eps) / 2
    excess = np.abs(np.asarray(found, "float64") - expected) - rounding
    return excess.max() / np.abs(expected).max()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_padded_sparse_periodic_and_one_odd_slice(layout, dtype, exported):
    ours = exported(functools.partial(with_gradients, layout.call))
    reference = jax.jit(functools.partial(with_gradients, layout.reference))
    # In half precision, a tenth of a rounding is left for the statistics.
    tolerance = 1e-6 if dtype == "float32" else float(jnp.finfo(dtype).eps) / 20
    dy, errors = normal(3, layout.shape, dtype), {}
    for name, x in _natural(layout.shape):
        arrays = layout.arrays() | {"x": x.astype(jnp.dtype(dtype))}
        expected = in_float64(reference, arrays, dy)
        # One feature can carry all of dscale, and its terms can cancel.
        terms = (expected["y"] - arrays["bias"]) / arrays["scale"] * dy.astype("float64")
        size = np.linalg.norm(terms.reshape(-1, layout.shape[-1]), axis=0).max()
        sizes = dict.fromkeys(expected, 0) | {"scale": size}
        found = jax.tree.map(_excess, ours(arrays, dy), expected, sizes)
        errors |= {(name, key): value for key, value in found.items() if not value <= tolerance}
    assert not errors


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_pivot_is_never_padding(dtype, exported):
    layout = Layout("masked", batch_norm, (6, 50, 16), (1, 1, 16), (0, 1))
    run = exported(lambda x, mask: batch_norm(x, mask=mask, dtype="float32"))
    x = (200 + normal(0, layout.shape)).astype(jnp.dtype(dtype))
    for start in range(0, 300, 13):
        mask = np.roll(np.arange(300) < 40, start).reshape(6, 50, 1)
        expected = in_float64(lambda x, mask=mask: layout.reference(x=x, mask=mask), x)
        for padding in (np.nan, -1e4):
            found = np.asarray(run(np.where(mask, x, x.dtype.type(padding)), mask))
            assert_close(found * mask, expected * mask)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(7, 3), (1000, 8), (64, 56, 56, 3)], ids=str)
def test_constant_data_centres_to_zero_at_any_count(shape, dtype, exported):
    run = exported(batch_norm)
    for value in (0.1, 1234.567, 3.3e7, -7e23):
        assert not run(np.full(shape, value, jnp.dtype(dtype))).any(), value


def test_data_that_varies_in_its_last_digit_only(exported):
    x = np.float32(1.2345e7) + (normal(0, (50, 40, 8)) > 2).astype("float32")
    wide = x.astype("float64")
    expected = (wide - wide.mean((0, 1))) / np.sqrt(wide.var((0, 1)) + 1e-6)
    assert_close(exported(batch_norm)(x), expected)


def test_l2_normalize_of_lone_peaks(exported):
    rows = np.zeros((4, 2048), "float32")
    rows[0] = 1e-15
    rows[:, 0] = 2e4, 1e-20, 2e-38, 8e37
    distance = np.arange(2048) - np.linspace(0, 2047, 600)[:, None]
    x = np.concatenate([rows, 65535 * np.exp(-(distance**2))]).astype("float32")
    expected = x / np.linalg.norm(x.astype("float64"), axis=1, keepdims=True)
    assert_close(exported(jaxnorm.l2_normalize)(x), expected)


@pytest.mark.parametrize("function", [jaxnorm.layer_norm, jaxnorm.rms_norm])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-12, 1e-30, 0.0])
def test_one_value_among_zeros_from_tiny_to_1e24(function, epsilon, exported):
    run = exported(functools.partial(function, epsilon=epsilon))
    for value in 10.0 ** np.arange(-20, 25, 2):
        x = np.eye(8, 1000, 3, "float32") * np.float32(value)
        wide = x.astype("float64")
        wide -= wide.mean(1, keepdims=True) * (function is jaxnorm.layer_norm)
        assert_close(run(x), wide / np.sqrt((wide**2).mean(1, keepdims=True) + epsilon))


def test_images(exported):
    blank = 5 + normal(0, (32, 14, 14, 64)) / 10
    blank[15] = 0
    stroke = np.zeros((2, 28, 28, 1), "float32")
    stroke[:, 15] = 1
    digits = pytest.importorskip("sklearn.datasets").load_digits().images[:32, :, :, None]
    for call, axes, x in [
        (batch_norm, (0, 1, 2), blank),
        (batch_norm, (0, 1, 2), digits.astype("float32")),
        (jaxnorm.instance_norm, (1, 2), stroke),
    ]:
        wide = x.astype("float64") - x.mean(axes, "float64", keepdims=True)
        expected = wide / np.sqrt((wide**2).mean(axes, keepdims=True) + 1e-6)
        assert_close(exported(call)(x), expected)


@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
def test_both_passes_see_the_rounded_x(name):
    """XLA may drop a cast to bfloat16 and back, but not the rounding that follows it."""
    call = getattr(jaxnorm, name)
    arguments = [jnp.ones((8, 1024), "bfloat16")] * (2 if name.startswith("add") else 1)
    lowered = jax.jit(call).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "reduce_precision" in lowered.as_text()

    def step(x, rounded):
        half = rounded(x).astype("bfloat16")
        options = {"implementation": "xla", "dtype": "float32"}
        y, pull_back = jax.vjp(lambda x: call(*[x] * len(arguments), **options), half)
        return y, pull_back(y)

    x = 100 + normal(0, (8, 1024))
    fused = jax.jit(functools.partial(step, rounded=lambda x: x * 1.001))(x)
    apart = step(x, lambda x: x * np.float32(1.001))
    assert_close(fused[0], apart[0])
