"""Loading a state dict, which needs no PyTorch."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import jaxnorm
from tests.helpers import modules
from tests.helpers.support import assert_close, normal, run_python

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


def test_an_abstract_model_gets_the_sharding_that_it_plans():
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


def load(layer, state, prefix="", **options):
    """Loads a layer from `modules.builder`. Linen has to be told what NNX's layers know."""
    if isinstance(layer, modules.NNX):
        return jaxnorm.nnx.load_torch(layer.module, state, prefix, **options)
    options["zero_centered_scale"] = layer.module.zero_centered_scale
    layer.variables = jaxnorm.load_torch(layer.variables, state, prefix, **options)


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("weights", ["gain", "offset"])
def test_weights_say_what_the_checkpoint_stores(build, zero_centered, weights):
    layer, weight = build("RMSNorm", X, zero_centered_scale=zero_centered), normal(5, 4) / 100
    load(layer, {"weight": weight}, weights=weights)
    gain = 1 + weight if weights == "offset" else weight
    # A gain of 0.01 keeps five digits as a float32 offset.
    assert_close(layer(X), jaxnorm.rms_norm(X) * gain, 1e-5)
    if zero_centered == (weights == "offset"):
        np.testing.assert_array_equal(layer["scale"], weight)


def test_a_zero_centered_layer_asks_what_the_weights_are(build):
    layer = build("RMSNorm", X, zero_centered_scale=True)
    with pytest.raises(ValueError, match=r"'net.2.weight'.*weights='gain'.*weights='offset'"):
        load(layer, STATE, "net.2")
    with pytest.raises(ValueError, match="weights must be 'gain', 'offset' or None"):
        load(layer, STATE, "net.2", weights="scale")
    assert not layer["scale"].any()


@pytest.mark.parametrize("weights", [None, "gain", "offset"])
def test_linen_asks_whether_scales_of_zeros_are_zero_centered(weights):
    variables = jaxnorm.RMSNorm(zero_centered_scale=True).init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="Pass zero_centered_scale=False, or True with weights="):
        jaxnorm.load_torch(variables, STATE, "net.2", weights=weights)


def test_a_linen_model_may_start_some_plain_scales_at_zero():
    model = nn.Sequential([nn.RMSNorm(), nn.RMSNorm(scale_init=nn.initializers.zeros)])
    variables = model.init(jax.random.key(0), X)
    loaded = jaxnorm.load_torch(variables, STATE, rename=lambda _: "net.2")
    np.testing.assert_array_equal(loaded["params"]["layers_1"]["scale"], STATE["net.2.weight"])


@pytest.mark.parametrize("name", ["weight_g", "gamma", "parametrizations.bias.original", "a.bias"])
def test_no_key_under_a_norm_is_skipped(api, name):
    with pytest.raises(ValueError, match=f"'net.2.{name}' would be lost"):
        Model(api).load(STATE | {f"net.2.{name}": np.ones(4)})


def test_the_keys_of_other_layers_are_skipped(api):
    others = dict.fromkeys(["net.0.weight_g", "net.20.weight", "head.2.gamma"], np.ones(4))
    (model := Model(api)).load(STATE | others)
    np.testing.assert_array_equal(model.read(2, "scale"), STATE["net.2.weight"])


def test_the_keys_of_a_layer_inside_a_norm_are_skipped(build):
    layer = build("RMSNorm", X)
    if isinstance(layer, modules.NNX):
        layer.module.gate = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    else:
        layer.variables["params"]["gate"] = {"kernel": np.eye(4)}
    load(layer, {"weight": X[0], "gate.weight": np.eye(4)})
    np.testing.assert_array_equal(layer["scale"], X[0])


@pytest.mark.parametrize("there", ["0", "elsewhere"])
@pytest.mark.parametrize(
    ("wrapper", "names"),
    [
        ("WeightNorm", ["weight_g", "weight_v"]),
        ("WeightNorm", ["parametrizations.weight.original0", "parametrizations.weight.original1"]),
        ("SpectralNorm", ["weight_u", "weight_v", "weight_orig"]),
        ("SpectralNorm", ["parametrizations.weight.0._u", "parametrizations.weight.original"]),
    ],
)
def test_a_wrapper_that_does_not_fit_is_left_only_on_request(api, wrapper, names, there):
    if api == "linen":

        class Wrapped(nn.Module):
            @nn.compact
            def __call__(self, x):
                mode = {"update_stats": False} if wrapper == "SpectralNorm" else {}
                x = getattr(jaxnorm, wrapper)(nn.Dense(4), name="0")(x, **mode)
                return nn.RMSNorm(name="2")(x)

        library, held = jaxnorm, jax.eval_shape(Wrapped().init, jax.random.key(0), X)
    else:
        rngs = nnx.Rngs(0)
        wrapped = getattr(jaxnorm.nnx, wrapper)(nnx.Linear(4, 4, rngs=rngs), rngs=rngs)
        library, held = jaxnorm.nnx, nnx.Dict({"0": wrapped, "2": nnx.RMSNorm(4, rngs=rngs)})
    state = STATE | {f"net.{there}.{name}": np.ones(4) for name in names}
    with pytest.raises(ValueError, match=r"'net.0.bias' is missing"):
        library.load_torch(held, state, "net")
    loaded = library.load_torch(held, state, "net", rename={"2": "2"}.get)
    scale = loaded["params"]["2"]["scale"] if api == "linen" else held["2"].scale[...]
    np.testing.assert_array_equal(scale, STATE["net.2.weight"])


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("running_var", np.nan, "not finite"),
        ("running_var", -1e-3, "negative"),
        ("running_var", 1e300, "not finite in float32"),
        ("running_mean", np.inf, "not finite"),
        ("weight", np.nan, "not finite"),
        ("num_batches_tracked", -1, "negative"),
    ],
)
def test_a_bad_value_is_named(api, name, value, complaint):
    with pytest.warns(UserWarning, match=f"'net.1.{name}' is {complaint}"):
        Model(api).load(STATE | {f"net.1.{name}": np.array([1, value, 1, 1])})


@pytest.mark.parametrize("abstract", [False, True])
def test_without_num_batches_tracked_a_layer_keeps_its_count(api, abstract):
    model = Model(api, abstract)
    state = {key: value for key, value in STATE.items() if "tracked" not in key}
    for given, count in ((state, 0), (STATE, 7), (state, 7)):
        model.load(given)
        np.testing.assert_array_equal(model.read(1, "count"), [count] * 4)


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


def test_gamma_and_beta_with_axes_for_broadcasting(build):
    layer = build("LayerNorm", X)
    load(layer, {"gamma": X[0].reshape(1, 4, 1, 1), "beta": X[1]})
    assert_close((layer["scale"], layer["bias"]), (X[0], X[1]), 0)
