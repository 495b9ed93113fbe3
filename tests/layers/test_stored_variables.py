"""Variables that an earlier release stored load whole, and train on as they did there."""

import pickle

import chex
import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jaxnorm
from tests.helpers import stored
from tests.helpers.support import ROOT, assert_close


@pytest.mark.parametrize("case", stored.LAYERS)
def test_variables_of_0_1_0(api, case, lenient):
    check_record("variables-0.1.0.msgpack", api, case)


def test_variables_of_running_norm(api):
    check_record("running-norm.msgpack", api, "running")


@pytest.mark.filterwarnings("ignore")  # Orbax's own.
def test_a_weight_norm_saved_by_flax_0_12_8():
    ocp = pytest.importorskip("orbax.checkpoint")
    layer = jaxnorm.nnx.WeightNorm(nnx.Linear(5, 4, rngs=nnx.Rngs(1)), rngs=nnx.Rngs(1))
    target = nnx.state(layer)
    target["scales"] = nnx.to_pure_dict(target["scales"])
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(ROOT / "tests/data/weight-norm-flax-0.12.8", target)
    nnx.update(layer, nnx.to_pure_dict(restored))
    assert isinstance(layer.scales["kernel",], nnx.Param)
    # The first row of the output that Flax gave when it saved the layer.
    expected = np.array([[1.2342911, -1.2831935, -0.9043799, -2.07746]])
    assert_close(layer(np.eye(1, 5, dtype="float32")), expected)


def check_record(file, api, case):
    record = serialization.msgpack_restore((ROOT / "tests" / "data" / file).read_bytes())[api][case]
    y, after = stored.step(api, case, record["variables"])
    assert_close((y, after), (record["y"], record["after"]))
    fresh = jax.eval_shape(lambda: stored.step(api, case)[1])
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, after, record["variables"])


@pytest.mark.parametrize(("name", "module"), [("BatchNorm", "batch"), ("LayerNorm", "norms")])
def test_an_nnx_layer_pickled_by_0_1_0(name, module):
    layer = getattr(jaxnorm.nnx, name)(4, activation="relu", rngs=nnx.Rngs(0))
    # In protocol 2 a class's module is a line of text.
    new = pickle.dumps(layer, 2)
    old = new.replace(f"jaxnorm._nnx.{module}".encode(), f"jaxnorm.nnx._{module}".encode())
    assert old != new
    for loaded in map(pickle.loads, (old, new)):
        assert type(loaded) is type(layer)
        np.testing.assert_array_equal(loaded(stored.X), layer(stored.X))
