"""What is particular to the Mosaic kernels. Their arithmetic is in the suite that all share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxnorm
from tests.helpers.support import (
    WITHOUT_MOSAIC,
    Layout,
    assert_close,
    in_float64,
    normal,
    with_gradients,
)

P = jax.P
_layer_norm = functools.partial(jaxnorm.layer_norm, implementation="mosaic")


def _drawn(count):
    random = np.random.default_rng(0)
    return [(int(random.integers(1, 20)), int(2 ** random.uniform(6, 14))) for _ in range(count)]


@pytest.mark.parametrize("shape", [(1, 64), (131, 65), (3, 16383), (9, 16384), *_drawn(4)], ids=str)
def test_any_width_and_any_number_of_rows(shape, kernels):
    layout = Layout("rows", _layer_norm, shape, (1, shape[1]), (1,))
    arrays, dy = layout.arrays(), normal(3, shape)
    arrays["x"] += 1e4
    found = jax.jit(functools.partial(with_gradients, layout.call))(arrays, dy)
    expected = in_float64(functools.partial(with_gradients, layout.reference), arrays, dy)
    assert_close(found, expected)


def _mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


def _lower(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))


def test_a_kernel_that_would_gather_x_is_refused():
    x = jax.device_put(normal(0, (8, 64)), NamedSharding(_mesh(AxisType.Auto), P("data")))
    with pytest.raises(ValueError, match=r"partitioned automatically.*shard_map"):
        _lower(_layer_norm, x)


@pytest.mark.parametrize("layout", WITHOUT_MOSAIC, ids=str)
def test_other_layouts_are_refused(layout):
    call = functools.partial(layout.call, implementation="mosaic")
    with pytest.raises(ValueError, match=r"no kernel for this layout.*implementation=None"):
        _lower(call, *layout.arrays().values())


def test_other_dtypes_and_devices_are_refused(on_cpu):
    with pytest.raises(ValueError, match="NVIDIA GPU only"):
        _layer_norm(normal(0, (7, 77)))
    with jax.enable_x64(), pytest.raises(ValueError, match="no kernel for float64"):
        _lower(_layer_norm, normal(0, (8, 64), "float64"))
    with pytest.raises(ValueError, match=r"'mosaic'.*complex"):
        _layer_norm(normal(0, (8, 64), "complex64"))


@pytest.mark.parametrize(
    ("start", "size", "complaint"), [(0, 4, "(?i)race"), (4, 8, "(?i)out.of.bounds")]
)
def test_the_interpreter_catches_a_planted_fault(start, size, complaint, kernels, on_cpu):
    """Both blocks write the same place. With a size of 8 they also read past the end."""
    from jax.experimental import pallas

    from tests.helpers import interpreter

    def body(source, result):
        result[...] = source[pallas.ds(start + jax.lax.axis_index("block"), size)]

    result = jax.ShapeDtypeStruct((size,), "float32")
    faulty = interpreter.kernel(body, out_type=result, grid=(2,), grid_names=("block",))
    with pytest.raises(Exception, match=complaint):
        faulty(jnp.ones(8)).block_until_ready()
