"""Variables that an earlier release stored load whole, and train on as they did there."""

import chex
import jax
import pytest
from flax import serialization

from tests.helpers import stored
from tests.helpers.support import ROOT, assert_close


@pytest.mark.parametrize("case", stored.LAYERS)
def test_variables_of_0_1_0(api, case, lenient):
    file = ROOT / "tests" / "data" / "variables-0.1.0.msgpack"
    record = serialization.msgpack_restore(file.read_bytes())[api][case]
    y, after = stored.step(api, case, record["variables"])
    assert_close((y, after), (record["y"], record["after"]))
    fresh = jax.eval_shape(lambda: stored.step(api, case)[1])
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, after, record["variables"])
