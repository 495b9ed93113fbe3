"""`from_torch` on classes that are not PyTorch's own."""

import copy

import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import assert_close, normal
from tests.tools.test_from_torch import port, randomized  # noqa: F401

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("unoptimized")


class Written(torch.nn.Module):
    """A norm as people write one: a formula, and tensors of any name."""

    def __init__(self, formula, *names, shape=(4,), buffers=False):
        super().__init__()
        self.formula, self.names = formula, names
        for name in names:
            value = torch.ones(shape)
            setattr(self, name, torch.nn.Buffer(value) if buffers else torch.nn.Parameter(value))

    def forward(self, x):
        return self.formula(x, *(getattr(self, name) for name in self.names))


class Activated(torch.nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Twice(torch.nn.BatchNorm1d):
    def forward(self, x):
        super().forward(x)
        return super().forward(x)


class Grouped(torch.nn.GroupNorm):
    def forward(self, x):
        return torch.nn.functional.silu(super().forward(x.float()))


def rms(x, epsilon=1e-6, axis=-1):
    return x * (x.square().mean(axis, keepdim=True) + epsilon).rsqrt()


def centred(x, axis=-1):
    return x - x.mean(axis, keepdim=True)


def frozen(x, bias, weight, mean, var):
    return ((x.mT - mean) * (var + 1e-3).rsqrt() * weight + bias).mT


# Each with whether its channels come first, and what our layer has to be told.
NORMS = {
    "gain": (lambda: Written(lambda x, w: w * rms(x, 3e-5), "w"), False, {"epsilon": 3e-5}),
    "offset": (
        lambda: Written(lambda x, w: rms(x) * (1 + w), "weight"),
        False,
        {"zero_centered_scale": True},
    ),
    "bare": (lambda: Written(lambda x: rms(centred(x), 0.0)), False, {"epsilon": 0.0}),
    "by head": (
        lambda: Written(lambda x, w: w * rms(centred(x), 1e-12), "w", shape=(6, 4)),
        False,
        {"reduction_axes": -1, "epsilon": 1e-12},
    ),
    "channels first": (
        lambda: Written(lambda x, b, g: g * rms(centred(x, 1), axis=1) + b, "b", "g", shape=(4, 1)),
        True,
        {"use_bias": True},
    ),
    "frozen": (
        lambda: Written(frozen, "bias", "weight", "running_mean", "running_var", buffers=True),
        True,
        {"frozen": True, "fixed_parameters": True, "epsilon": 1e-3},
    ),
    "activated": (lambda: Activated(4, momentum=0.25), True, {"momentum": 0.75, "frozen": False}),
    "grouped": (lambda: Grouped(2, 4), True, {"activation": "silu"}),
}


@pytest.mark.parametrize("case", NORMS)
def test_a_norm_of_any_class_is_reproduced(port, case):  # noqa: F811
    make, channels_first, settings = NORMS[case]
    layer = randomized(make())
    before, generator = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    ours = port(layer)
    torch.testing.assert_close((layer.state_dict(), torch.get_rng_state()), (before, generator))
    assert {name: getattr(ours.module, name) for name in settings} == settings
    move = np.matrix_transpose if channels_first else np.asarray
    for magnitude in (2e-3, 30):
        x = normal(0, (2, 6, 4)) * np.float32(magnitude)
        assert_close(ours(x), move(layer(torch.tensor(move(x))).detach().numpy()))
    if case == "activated":
        assert_close(ours["var"], layer.running_var.numpy())


IMPOSTORS = {
    "epsilon outside the root": lambda x, w: w * x / (x.square().mean(-1, True).sqrt() + 1e-6),
    "unbiased": lambda x, w: w * centred(x) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(),
    "detached": lambda x, w: w * x * (x.detach().square().mean(-1, True) + 1e-6).rsqrt(),
    "squared weight": lambda x, w: w * w * rms(x),
    "clipped": lambda x, w: w * rms(x.clip(-100, 100)),
    "dropout": lambda x, w: torch.nn.functional.dropout(w * rms(x)),
    "a pair": lambda x, w: (w * rms(x), x),
}


@pytest.mark.parametrize("case", [*IMPOSTORS, "updates twice"])
def test_a_near_miss_is_refused(case):
    layer = Written(IMPOSTORS[case], "weight") if case in IMPOSTORS else Twice(4)
    with pytest.raises(ValueError, match="none of them reproduces"):
        jaxnorm.from_torch(layer)
