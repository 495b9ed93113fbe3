"""Loading layers under weight and spectral norm, against PyTorch itself."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.usefixtures("lenient", "unoptimized"),
    pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated"),
]
X = normal(0, (2, 5, 3))
FORMS = {"hook": torch.nn.utils, "parametrization": torch.nn.utils.parametrizations}
# PyTorch's class, the window, and the keywords of Flax's.
KINDS = {
    "Dense": (torch.nn.Linear, (), {}),
    "Conv": (torch.nn.Conv1d, (2,), {"padding": "VALID"}),
    "ConvTranspose": (
        torch.nn.ConvTranspose1d,
        (2,),
        {"padding": "VALID", "transpose_kernel": True},
    ),
}


def pytorch(kind, wrap, width=4):
    """A wrapped layer's state, with random values, and its next output in training."""
    layer = wrap(KINDS[kind][0](3, width, *KINDS[kind][1]))
    for seed, tensor in enumerate(layer.state_dict().values()):
        tensor.copy_(torch.tensor(normal(seed, (tensor.numel(),))).view_as(tensor))
    move = (lambda array: array) if kind == "Dense" else np.matrix_transpose
    for _ in range(50):
        layer(torch.tensor(move(X)))
    state = {f"net.0.{key}": value.clone() for key, value in layer.state_dict().items()}
    return state, move(layer(torch.tensor(move(X))).detach().numpy())


def ours(api, kind, wrapper, state, width=4, inner=None, **options):
    """The output of an abstract model, once it is loaded."""
    _, window, keywords = KINDS[kind]
    keywords = keywords | (inner or {})
    mode = {"update_stats": False} if wrapper == "SpectralNorm" else {}
    if api == "linen":

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                layer = getattr(nn, kind)(width, *window, **keywords)
                return getattr(jaxnorm, wrapper)(layer, name="0", **options)(x, **mode)

        variables = jax.eval_shape(Model().init, jax.random.key(0), X)
        return jax.jit(Model().apply)(jaxnorm.load_torch(variables, state, "net"), X)

    def make():
        rngs, name = nnx.Rngs(0), kind.replace("Dense", "Linear")
        layer = getattr(nnx, name)(3, width, *window, **keywords, rngs=rngs)
        return getattr(jaxnorm.nnx, wrapper)(layer, **options, rngs=rngs)

    jaxnorm.nnx.load_torch(model := nnx.eval_shape(make), state, "net.0")
    return nnx.jit(lambda model: model(X, **mode))(model)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("kind", "dim", "axes"),
    [("Dense", 0, -1), ("Dense", None, None), ("Conv", 2, 0), ("ConvTranspose", 0, -1)],
)
def test_weight_norm(api, form, kind, dim, axes):
    state, expected = pytorch(kind, lambda layer: FORMS[form].weight_norm(layer, dim=dim))
    assert_close(ours(api, kind, "WeightNorm", state, feature_axes=axes), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("kind", "axis"), [("Dense", -1), ("Conv", -1), ("ConvTranspose", -2)])
def test_spectral_norm(api, form, kind, axis):
    state, expected = pytorch(kind, FORMS[form].spectral_norm)
    assert_close(ours(api, kind, "SpectralNorm", state, feature_axis=axis), expected)


def test_a_partitioned_linen_kernel():
    state, expected = pytorch("Dense", torch.nn.utils.weight_norm)
    inner = {"kernel_init": nn.with_partitioning(nn.ones, (None, None))}
    assert_close(ours("linen", "Dense", "WeightNorm", state, inner=inner), expected)


@pytest.mark.parametrize(
    ("wrapper", "options", "complaint"),
    [
        ("WeightNorm", {"feature_axes": -2}, r"WeightNorm with feature_axes=\(-1,\)"),
        ("WeightNorm", {"inner": {"transpose_kernel": False}}, "with transpose_kernel=True"),
        ("SpectralNorm", {}, "feature_axis.*-2 for a transposed convolution"),
    ],
)
def test_a_wrong_layout_names_the_option(api, wrapper, options, complaint):
    wrap = torch.nn.utils.weight_norm if wrapper == "WeightNorm" else torch.nn.utils.spectral_norm
    # Only NNX's layers can tell a wrong layout when the widths are equal.
    width = 3 if api == "nnx" else 4
    with pytest.raises(ValueError, match=complaint):
        ours(
            api,
            "ConvTranspose",
            wrapper,
            pytorch("ConvTranspose", wrap, width)[0],
            width,
            **options,
        )
