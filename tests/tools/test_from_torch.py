"""Layers and weights from PyTorch, against PyTorch itself."""

import importlib

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers import modules
from tests.helpers.support import assert_close, normal

torch = pytest.importorskip("torch")
layers = torch.nn
parametrize, prune = (
    importlib.import_module(f"torch.nn.utils.{name}") for name in ("parametrize", "prune")
)


def randomized(layer):
    with torch.no_grad():
        for seed, tensor in enumerate(layer.state_dict().values()):
            tensor.copy_(torch.tensor(2 + np.abs(normal(seed, (tensor.numel(),)))).view_as(tensor))
    return layer


def changed(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


@pytest.fixture
def port(api):
    def run(layer, **options):
        handle = object.__new__(modules.Linen if api == "linen" else modules.NNX)
        if api == "linen":
            handle.module, handle.variables = jaxnorm.from_torch(layer, **options)
        else:
            handle.module = jaxnorm.nnx.from_torch(layer, **options)
        return handle

    return run


CASES = {
    "batch": lambda: layers.BatchNorm1d(4, eps=0.1, momentum=0.3),
    "cumulative": lambda: layers.BatchNorm1d(4, momentum=None, affine=False),
    "untracked": lambda: layers.BatchNorm1d(4, track_running_stats=False),
    "untracked later": lambda: changed(layers.BatchNorm1d(4), track_running_stats=False),
    "uncounted": lambda: changed(layers.BatchNorm1d(4, momentum=None), num_batches_tracked=None),
    "instance untracked later": lambda: changed(
        layers.InstanceNorm1d(4, affine=True, track_running_stats=True), track_running_stats=False
    ),
    "bare instance untracked later": lambda: changed(
        layers.InstanceNorm1d(4, track_running_stats=True), track_running_stats=False
    ),
    "sync": lambda: layers.SyncBatchNorm(4),
    "instance": lambda: layers.InstanceNorm1d(4),
    "affine instance": lambda: layers.InstanceNorm1d(4, eps=0.1, affine=True),
    "group": lambda: layers.GroupNorm(2, 4, eps=0.1),
    "layer": lambda: layers.LayerNorm(5, eps=0.1, bias=False),
    "two axes": lambda: layers.LayerNorm((4, 5)),
    "rms": lambda: layers.RMSNorm((4, 5), eps=0.1),
    "bare rms": lambda: layers.RMSNorm(5, elementwise_affine=False),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_running_statistics(port, case, training):
    layer = randomized(CASES[case]()).train(training)
    ours = port(layer)
    trailing = isinstance(layer, layers.LayerNorm | layers.RMSNorm)
    move = (lambda array: array) if trailing else np.matrix_transpose
    for seed in range(2):
        # Small enough for RMSNorm's default epsilon to matter.
        x = normal(seed, (3, 4, 5)) * np.float32(1e-3 if case == "bare rms" else 2)
        assert_close(move(ours(move(x))), layer(torch.tensor(x)).detach().numpy())
    if case in ("batch", "cumulative", "sync", "uncounted"):
        expected = layer.running_mean.numpy(), layer.running_var.numpy()
        assert_close((ours["mean"], ours["var"]), expected)


def test_an_instance_norm_with_running_statistics(port):
    layer = randomized(layers.InstanceNorm1d(4, affine=True, track_running_stats=True))
    with pytest.raises(ValueError, match=r"from_torch: .*Call eval\(\)"):
        port(layer)
    x = normal(0, (3, 4, 5))
    assert_close(port(layer.eval(), axis=1)(x), layer(torch.tensor(x)).detach().numpy())


def test_options_win(port):
    layer, x = randomized(layers.BatchNorm1d(4)), normal(0, (3, 4))
    ours = port(layer, use_running_average=None, activation="tanh", zero_centered_scale=True)
    assert_close(ours(x, True), layer.eval()(torch.tensor(x)).tanh().detach().numpy())


@pytest.mark.parametrize("make", [layers.BatchNorm1d, layers.RMSNorm])
def test_bfloat16(port, make):
    layer, x = randomized(make(4)).bfloat16().eval(), normal(0, (3, 4)) / 100
    ours, expected = port(layer), layer(torch.tensor(x).bfloat16()).detach().float().numpy()
    y = ours(x.astype(jnp.bfloat16))
    assert y.dtype == ours["scale"].dtype == jnp.bfloat16
    assert_close(ours["scale"], layer.weight.detach().float().numpy(), 0)
    assert_close(y, expected, 2**-7)


def test_float64_statistics_are_not_rounded(port, float64):
    layer, x = layers.BatchNorm1d(4, affine=False).double(), normal(0, (3, 4), "float64")
    layer(torch.tensor(x))
    ours = port(layer)
    assert_close((ours(x), ours["var"]), (layer(torch.tensor(x)), layer.running_var), 1e-14)


class Custom(layers.LayerNorm):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (layers.Linear(2, 2), "but is a Linear"),
        ({}, "use load_torch"),
        (Custom(4), "none of them reproduces"),
        (parametrize.register_parametrization(Custom(4), "weight", layers.Tanh()), "none of them"),
        (changed(layers.LayerNorm(4), forward=torch.tanh), "forward of its own"),
        (changed(layers.LayerNorm(4), forward=layers.LayerNorm(4).forward), "forward of its own"),
        (layers.LazyBatchNorm1d(), "no shape yet"),
        (layers.LayerNorm(4, device="meta"), "meta device"),
    ],
)
def test_what_has_no_equivalent_is_refused(port, layer, complaint):
    with pytest.raises(ValueError, match=f"from_torch: .*{complaint}"):
        port(layer)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_is_refused_until_it_is_removed(port, kind):
    layer, x = layers.LayerNorm(4), normal(0, (3, 4))
    with (
        getattr(layer, f"register_{kind}_hook")(lambda *_: None),
        pytest.raises(ValueError, match=r"from_torch: LayerNorm has a .*hook"),
    ):
        port(layer)
    assert_close(port(layer)(x), layer(torch.tensor(x)).detach().numpy())


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 2),
        layers.utils.weight_norm,
        layers.utils.spectral_norm,
        layers.utils.parametrizations.weight_norm,
    ],
    ids=["pruning", "weight norm", "spectral norm", "parametrization"],
)
def test_a_weight_that_pytorch_recomputes_is_read_afresh(port, wrap):
    layer, x = randomized(wrap(layers.LayerNorm(4))).eval(), normal(0, (3, 4))
    assert_close(port(layer)(x), layer(torch.tensor(x)).detach().numpy())


def test_a_cumulative_average_from_a_state_without_its_count(build, api):
    theirs, x = layers.BatchNorm1d(4, momentum=None), normal(0, (3, 4))
    state = dict(randomized(layers.BatchNorm1d(4)).state_dict())
    del state["num_batches_tracked"]
    theirs.load_state_dict(state)
    ours = build("BatchNorm", x, use_running_average=False, momentum=None, unbiased_variance=True)
    if api == "linen":
        ours.variables = jaxnorm.load_torch(ours.variables, state)
    else:
        jaxnorm.nnx.load_torch(ours.module, state)
    ours(x), theirs(torch.tensor(x))
    assert_close((ours["mean"], ours["var"]), (theirs.running_mean, theirs.running_var))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_then_a_flatten(groups):
    conv, dense = layers.Conv2d(2, 4, (2, 3), groups=groups, bias=False), layers.Linear(24, 3)
    model, x = randomized(layers.Sequential(conv, layers.Flatten(), dense)), normal(9, (2, 2, 4, 4))
    y = nn.Conv(4, (2, 3), padding="VALID", feature_group_count=groups, use_bias=False).apply(
        {"params": {"kernel": jaxnorm.conv_kernel_from_torch(conv.weight)}}, np.moveaxis(x, 1, -1)
    )
    y = y.reshape(2, -1) @ jaxnorm.dense_kernel_from_torch(dense.weight, flattened=(4, 3, 2))
    assert_close(y, (model(torch.tensor(x)) - dense.bias).detach().numpy())


def test_a_transposed_convolution():
    theirs, x = randomized(layers.ConvTranspose1d(2, 3, 4, 2, bias=False)), normal(9, (2, 2, 5))
    ours = nn.ConvTranspose(3, (4,), (2,), "VALID", use_bias=False, transpose_kernel=True)
    y = ours.apply({"params": {"kernel": jaxnorm.conv_kernel_from_torch(theirs.weight)}}, x.mT)
    assert_close(y.mT, theirs(torch.tensor(x)).detach().numpy())


def test_a_bfloat16_safetensors_file(build, api, tmp_path):
    writer, reader = (pytest.importorskip(f"safetensors.{name}") for name in ("torch", "flax"))
    state = randomized(layers.BatchNorm1d(4)).bfloat16().state_dict()
    writer.save_file(state, path := tmp_path / "model.safetensors")
    ours = build("BatchNorm", np.ones((2, 4), "float32"), use_running_average=True)
    if api == "linen":
        ours.variables = jaxnorm.load_torch(ours.variables, reader.load_file(path))
    else:
        jaxnorm.nnx.load_torch(ours.module, reader.load_file(path))
    assert ours["var"].dtype == "float32"
    assert_close(ours["var"], state["running_var"].float().numpy(), 0)
