"""Running statistics that were cast below float32 never stall in silence."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers import modules
from tests.helpers.support import assert_close

# A mean of 100 and a variance of 9, exact in every dtype.
X = np.array([[97.0], [103.0]], "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("options", [{}, {"debias": True}, {"momentum": None}], ids=str)
def test_they_widen_and_reach_the_data(build, dtype, options):
    layer = build("BatchNorm", X, use_running_average=False, **options)
    layer.cast(dtype)
    layer(X.astype(dtype))
    assert layer["scale"].dtype == dtype
    assert {layer[name].dtype.name for name in layer.names() - {"scale", "bias"}} == {"float32"}
    layer.repeat(2999, X.astype(dtype))
    # float32 itself stops within 2**-24 / (1 - momentum).
    np.testing.assert_allclose([layer["mean"], layer["var"]], [[100], [9]], rtol=1e-5)
    if options:
        assert layer["count"] == 3000


@pytest.mark.parametrize(
    ("name", "arguments", "labels"),
    [("ConditionalBatchNorm", (2,), [np.array([0, 1])]), ("ConvBatchNorm", (1, 1), [])],
)
def test_the_composite_layers_widen_too(build, name, arguments, labels):
    layer = build(name, X[:, None], *labels, arguments=arguments, use_running_average=False)
    layer.cast("bfloat16")
    layer(X[:, None], *labels)
    assert layer["mean"].dtype == layer["var"].dtype == "float32"


def test_they_widen_under_nnx_jit():
    layer = modules.NNX(jaxnorm, "BatchNorm", X)
    layer.cast("bfloat16")
    nnx.jit(lambda module: module(X))(layer.module)
    assert_close(layer["var"], np.array([1.08]))


def test_only_an_update_widens_them(build):
    layer = build("BatchNorm", X, False)
    layer.cast("bfloat16")
    layer(X, True), layer(X, False, update_stats=False)
    assert layer["mean"].dtype == layer["var"].dtype == "bfloat16"


def test_a_loop_that_carries_them_fails(build):
    layer = build("BatchNorm", X, use_running_average=False)
    layer.cast("bfloat16")
    with pytest.raises(TypeError, match=r"bfloat16\[1\].*float32\[1\]"):
        layer.repeat(2, X)


def test_recalibration_widens_them(build):
    layer = build("BatchNorm", X, False, momentum=None)
    layer.cast("float16")
    layer.recalibrate([100 * X + 0.25], progress=False)
    assert layer["count"].dtype == "float32"
    assert_close((layer["mean"], layer["var"]), (np.array([10000.25]), np.array([9e4])))


@pytest.mark.parametrize("kind", [jaxnorm.BatchNorm, nn.BatchNorm])
def test_a_dtype_that_was_asked_for_is_kept_with_a_warning(kind):
    layer = kind(False, param_dtype=jnp.bfloat16, force_float32_reductions=False)
    with jaxnorm.intercept():
        variables = layer.init(jax.random.key(0), X)
        with pytest.warns(UserWarning, match="force_float32_reductions=False.*bfloat16.*stall"):
            _, trained = layer.apply(variables, X, mutable="batch_stats")
    with pytest.warns(UserWarning, match="force_float32_reductions=False rounds"):
        recalibrated = jaxnorm.recalibrate(layer, variables, [X], progress=False)
    for result, mean in ((trained, 1), (recalibrated, 100)):
        assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {"bfloat16"}
        assert result["batch_stats"]["mean"] == mean
