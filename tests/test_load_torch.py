"""Loading a state dict, which needs no PyTorch."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxnorm
from tests.support import assert_close, normal, run_python

pytestmark = pytest.mark.usefixtures("lenient")
X = normal(0, (3, 4))
STATE = {
    "net.1.weight": normal(1, 4, "bfloat16"),
    "net.1.bias": normal(2, 4),
    "net.1.running_mean": normal(3, 4, "float64"),
    "net.1.running_var": normal(4, 4) ** 2,
    "net.1.num_batches_tracked": np.array(7),
    "net.2.weight": normal(5, 4),
}


class Model:
    """A dense layer, one of our norms and one of Flax's."""

    def __init__(self, api, abstract=False):
        self.api, options = api, {"momentum": None, "use_running_average": True}
        if api == "linen":
            module = nn.Sequential([nn.Dense(4), jaxnorm.BatchNorm(**options), nn.RMSNorm()])
            init = jax.tree_util.Partial(module.init, jax.random.key(0), X)
            self.held = jax.eval_shape(init) if abstract else init()
            return
        from flax import nnx

        def make():
            rngs = nnx.Rngs(0)
            norm = jaxnorm.nnx.BatchNorm(4, rngs=rngs, **options)
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm, nnx.RMSNorm(4, rngs=rngs))

        self.held = nnx.eval_shape(make) if abstract else make()

    def load(self, state, prefix="net"):
        load = jaxnorm.load_torch if self.api == "linen" else jaxnorm.nnx.load_torch
        self.held = load(self.held, state, prefix, rename=lambda path: path[-1]) or self.held

    def read(self, index, name):
        if self.api == "nnx":
            return getattr(self.held.layers[index], name)[...]
        collection = "params" if name in ("scale", "bias") else "batch_stats"
        return self.held[collection][f"layers_{index}"][name]


@pytest.mark.parametrize("abstract", [False, True])
def test_every_norm_is_filled(api, abstract):
    (model := Model(api, abstract)).load(STATE)
    loaded = [model.read(1, name) for name in ("scale", "bias", "mean", "var", "count")]
    loaded.append(model.read(2, "scale"))
    assert {array.dtype.name for array in loaded} == {"float32"}
    assert_close(loaded, [np.broadcast_to(value, 4) for value in STATE.values()], 1e-7)


def test_every_fault_is_named_and_nothing_is_loaded(api):
    state = STATE | {"net.2.weight": np.ones(5), "net.2.bias": np.ones(4)}
    del state["net.1.running_var"]
    with pytest.raises(ValueError, match="load_torch: nothing was loaded") as caught:
        (model := Model(api)).load(state)
    assert "'net.1.running_var' is missing" in str(caught.value)
    assert "'net.2.weight' has shape (5,), but the layer needs (4,)" in str(caught.value)
    assert "'net.2.bias' would be lost" in str(caught.value)
    assert (model.read(1, "scale") == 1).all()
    with pytest.raises(ValueError, match=r"'1.bias' is missing \(there is 'net.1.bias'\)"):
        model.load(STATE, prefix="")
    with pytest.raises(TypeError, match=r"Pass model.state_dict\(\)"):
        model.load("model.safetensors")


def test_sharding_and_metadata_are_kept():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("model",))
    sharding = NamedSharding(mesh, PartitionSpec("model"))
    scale = nn.Partitioned(jax.device_put(np.ones(4, "float32"), sharding), ("model",))
    loaded = jaxnorm.load_torch({"params": {"scale": scale}}, STATE, "net.2.")["params"]["scale"]
    assert (loaded.names, loaded.value.sharding) == (("model",), sharding)
    assert_close(loaded.value, STATE["net.2.weight"], 0)


def test_an_abstract_model_gets_the_sharding_that_it_plans(nnx):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:4], ("model",))):
        metadata = {"out_sharding": ("model",)}
        layer = nnx.eval_shape(lambda: nnx.RMSNorm(4, scale_metadata=metadata, rngs=nnx.Rngs(0)))
        jaxnorm.nnx.load_torch(layer, STATE, "net.2")
    assert layer.scale[...].sharding.spec == PartitionSpec("model")


def test_a_norm_beside_a_kernel_is_loaded_and_another_is_skipped():
    module = nn.Sequential([jaxnorm.ConvBatchNorm(4, 1, use_running_average=True), nn.RMSNorm()])
    variables = jax.eval_shape(module.init, jax.random.key(0), X[None])
    loaded = jaxnorm.load_torch(variables, STATE, rename={"layers_0": "net.1"}.get)
    assert_close(loaded["batch_stats"]["layers_0"]["var"], STATE["net.1.running_var"], 0)
    assert loaded["params"]["layers_1"] == variables["params"]["layers_1"]
    with pytest.raises(ValueError, match="`rename` returned None for every norm"):
        jaxnorm.load_torch(variables, STATE, rename={}.get)


def test_a_kernel_of_the_wrong_kind_is_refused():
    with pytest.raises(ValueError, match="use dense_kernel_from_torch"):
        jaxnorm.conv_kernel_from_torch(X)
    with pytest.raises(ValueError, match="use conv_kernel_from_torch"):
        jaxnorm.dense_kernel_from_torch(X[None])
    with pytest.raises(ValueError, match="without the batch axis"):
        jaxnorm.dense_kernel_from_torch(X, flattened=(3, 2, 2))


def test_torch_is_not_imported():
    code = """
        import sys, numpy as np, jaxnorm
        jaxnorm.load_torch({"params": {"scale": np.ones(2, "float32")}}, {"weight": np.ones(2)})
        print({"torch", "flax.nnx", "numba"} & set(sys.modules))
    """
    assert run_python(code).strip() == "set()"
