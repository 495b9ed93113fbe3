"""Values, gradients and running statistics against PyTorch in float64."""

import functools

import jax
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import assert_close, normal, with_gradients

torch = pytest.importorskip("torch")
functional = torch.nn.functional
SHAPE = (6, 12, 45, 45)
PAIRS = {
    "batch": (
        lambda **given: jaxnorm.batch_norm(**given, feature_axes=1)[0],
        lambda x, scale, bias: functional.batch_norm(x, None, None, scale, bias, True),
    ),
    "group": (
        functools.partial(jaxnorm.group_norm, num_groups=3, feature_axis=1),
        lambda x, scale, bias: functional.group_norm(x, 3, scale, bias),
    ),
    "instance": (
        functools.partial(jaxnorm.instance_norm, feature_axes=1),
        lambda x, scale, bias: functional.instance_norm(x, weight=scale, bias=bias),
    ),
    "layer": (
        jaxnorm.layer_norm,
        lambda x, scale, bias: functional.layer_norm(x, (45,), scale, bias),
    ),
    "rms": (
        jaxnorm.rms_norm,
        lambda x, scale, bias: functional.rms_norm(x, (45,), scale, 1e-5) + bias,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_functions(name, implementation):
    ours, theirs = PAIRS[name]
    width = 45 if name in ("layer", "rms") else 12
    arrays = {"x": normal(0, SHAPE) + 100, "scale": normal(1, width), "bias": normal(2, width)}
    dy = normal(3, SHAPE)
    tensors = {
        key: torch.tensor(value, dtype=torch.float64, requires_grad=True)
        for key, value in arrays.items()
    }
    y = theirs(**tensors)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    expected = {"y": y.detach().numpy()} | {
        key: value.grad.numpy() for key, value in tensors.items()
    }
    ours = functools.partial(ours, epsilon=1e-5, implementation=implementation)
    assert_close(jax.jit(functools.partial(with_gradients, ours))(arrays, dy), expected)


def test_running_statistics(build):
    theirs = torch.nn.BatchNorm1d(4, momentum=0.1, dtype=torch.float64)
    ours = build(
        "BatchNorm",
        np.ones((5, 4), "float32"),
        use_running_average=False,
        momentum=0.9,
        unbiased_variance=True,
    )
    for seed in range(3):
        ours(x := normal(seed, (5, 4)) * 3 + 1)
        theirs(torch.tensor(x, dtype=torch.float64))
    assert_close(
        (ours["mean"], ours["var"]), (theirs.running_mean.numpy(), theirs.running_var.numpy())
    )
