"""ConditionalBatchNorm and ConvBatchNorm, against their compositions from Flax's layers."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("unoptimized")

X, LABELS = normal(0, (6, 5, 4)), np.array([0, 2, 1, 2, 0, 0])
TABLES = {"scale": normal(1, (3, 4)), "bias": normal(2, (3, 4))}


@pytest.fixture
def conditional(build):
    layer = build("ConditionalBatchNorm", X, LABELS, arguments=(3,), use_running_average=False)
    for name, table in TABLES.items():
        layer[name] = jnp.asarray(table)
    return layer


@pytest.mark.parametrize("labels", [LABELS, np.abs(normal(3, (6, 3)))], ids=["integers", "weights"])
def test_conditional(conditional, labels):
    weights = np.eye(3, dtype="float32")[labels] if labels.ndim == 1 else labels

    def composed(tables, x):
        scale, bias = ((weights @ tables[name])[:, None] for name in ("scale", "bias"))
        return jaxnorm.batch_norm(x, implementation="autodiff")[0] * scale + bias

    expected = jax.grad(lambda *args: jnp.sin(composed(*args)).sum(), (0, 1))(TABLES, X)
    assert_close(conditional.grad(lambda y: jnp.sin(y).sum(), X, labels), expected, 1e-5)
    assert_close(conditional(X, labels), composed(TABLES, X))
    assert_close(conditional["mean"], 0.01 * X.mean((0, 1)), 1e-5)


@pytest.mark.parametrize("wrong", [3, -1])
def test_a_label_out_of_range_picks_no_class(conditional, wrong):
    labels = np.array([0, 2, wrong, 2, 0, 0])
    with pytest.raises(ValueError, match=f"from 0 to 2, but one is {wrong}"):
        conditional(X, labels)
    constant = jnp.asarray(labels)
    with pytest.raises(ValueError, match=f"but one is {wrong}"):
        jax.jit(lambda x: conditional(x, constant))(X)
    y = jax.jit(lambda labels: conditional(X, labels, update_stats=False))(labels)
    np.testing.assert_array_equal(np.isnan(y).any((1, 2)), labels == wrong)


@pytest.mark.parametrize(
    "labels", [LABELS[:5], LABELS.astype("float32"), LABELS > 0, np.ones((6, 4))]
)
def test_labels_of_the_wrong_kind(conditional, labels):
    with pytest.raises(ValueError, match=r"integers of shape \(6,\), or floating class weights"):
        conditional(X, labels)


def test_conditional_under_an_explicit_mesh(on_cpu):
    layer = jaxnorm.ConditionalBatchNorm(
        3, use_running_average=False, scale_init=nn.initializers.normal(1)
    )
    variables = layer.init(jax.random.key(0), X, LABELS)
    step = jax.grad(lambda *args: jnp.sin(layer.apply(*args, update_stats=False)).sum())
    expected = step(variables, X, LABELS)
    with jax.set_mesh(
        jax.make_mesh(
            (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
        )
    ):
        found = jax.jit(step)(
            jax.device_put(variables, jax.P()), *jax.device_put((X, LABELS), jax.P("data"))
        )
    assert_close(found, expected, 1e-5)


CONVOLUTIONS = [
    ((3, 9, 4), (3,), {}, [(1, 1)]),
    ((3, 8, 7, 4), (3, 2), {"strides": 2, "padding_mode": "reflect"}, [(0, 1), (0, 1)]),
    (
        (3, 8, 7, 4),
        (3, 3),
        {"kernel_dilation": (2, 1), "padding": [2, (0, 1)], "padding_mode": "edge"},
        [(2, 2), (0, 1)],
    ),
    ((2, 5, 4, 5, 4), (2, 2, 3), {"feature_group_count": 2, "padding": "VALID"}, [(0, 0)] * 3),
]


@pytest.mark.parametrize(("shape", "window", "options", "pads"), CONVOLUTIONS)
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("evaluate", [False, True])
def test_conv_batch_norm(build, shape, window, options, pads, axis, evaluate, lenient):
    x, moved = normal(0, shape), lambda array: jnp.moveaxis(array, -1, axis)
    settings = {"axis": axis, "activation": "tanh", "use_running_average": evaluate} | options
    layer = build("ConvBatchNorm", moved(x), width=4, arguments=(6, window), **settings)
    for seed, name in enumerate(["scale", "bias", "mean", "var"]):
        layer[name] = jnp.abs(normal(seed, (6,))) + 0.5
    state = layer.state()
    running = {name: state.pop(name) for name in ("mean", "var")}
    convolve = nn.Conv(
        6,
        window,
        **{k: v for k, v in options.items() if "padding" not in k},
        padding="VALID",
        use_bias=False,
    )

    def composed(params, x, residual):
        x = jnp.pad(x, [(0, 0), *pads, (0, 0)], options.get("padding_mode", "constant"))
        x = convolve.apply({"params": {"kernel": params["kernel"]}}, x)
        y, updates = nn.BatchNorm(evaluate).apply(
            {"params": params, "batch_stats": running}, x, mutable="batch_stats"
        )
        return jnp.tanh(y + residual), updates["batch_stats"]

    residual = normal(5, jax.eval_shape(composed, state, x, 0.0)[0].shape)
    y, updated = jax.jit(composed)(state, x, residual)
    dparams, dx = jax.jit(jax.grad(lambda *a: jnp.sin(composed(*a)[0]).sum(), (0, 1)))(
        state, x, residual
    )
    found = layer.grad(lambda y: jnp.sin(y).sum(), moved(x), residual=moved(residual))
    assert_close(found, (dparams, moved(dx)), 2e-5)
    assert_close(layer(moved(x), residual=moved(residual)), moved(y), 1e-5)
    assert_close({name: layer[name] for name in updated}, updated, 1e-5)


def test_evaluation_folds_the_norm_into_the_kernel():
    layer, x = jaxnorm.ConvBatchNorm(6, (3, 3), use_running_average=True), normal(0, (2, 8, 8, 4))
    variables = layer.init(jax.random.key(0), x)
    program = jax.make_jaxpr(layer.apply)(variables, x).jaxpr
    (convolution,) = (
        step for step in program.eqns if step.primitive.name == "conv_general_dilated"
    )
    assert any(
        step.primitive.name == "mul" and convolution.invars[1] in step.outvars
        for step in program.eqns
    )
    chex.assert_shape(layer.apply(variables, x), (2, 8, 8, 6))


@pytest.mark.parametrize(
    ("window", "options", "complaint"),
    [
        (3, {}, "needs x of rank 3"),
        ((3, 3), {"feature_group_count": 3}, "must divide both"),
        ((3, 3), {"padding": "same"}, "padding must be"),
        ((3, 3), {"padding_mode": "wrap"}, "padding_mode must be"),
        ((3, 3), {"strides": (1, 1, 1)}, "strides must be"),
        ((3, 3), {"axis": 2}, "axis must be"),
    ],
)
def test_bad_convolutions(build, window, options, complaint):
    x = normal(0, (2, 8, 8, 4))
    with pytest.raises(ValueError, match=f"ConvBatchNorm: .*{complaint}"):
        build("ConvBatchNorm", x, arguments=(6, window), use_running_average=False, **options)(x)
