"""Every function in every argument, to second order in both modes, against finite differences."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxnorm
from tests.helpers.support import assert_close, in_float64, normal, textbook

pytestmark = pytest.mark.usefixtures("unoptimized")

SHAPES = {"x": (3, 5, 4), "residual": (3, 5, 4), "scale": (4,), "bias": (4,), "mean": (4,)}
MASK = normal(9, (3, 5, 4)) > -0.8
AFFINE = "x scale bias epsilon"
CALLS = {
    "batch_norm": (AFFINE, {}),
    "batch_norm fused": (f"{AFFINE} residual", {"mask": MASK, "activation": "gelu"}),
    "batch_norm_inference": (f"{AFFINE} mean var", {}),
    "batch_norm_inference no scale": ("x mean var bias", {}),
    "layer_norm": (f"{AFFINE} residual", {"zero_centered_scale": True}),
    "rms_norm": (AFFINE, {"activation": "silu", "mask": MASK}),
    "add_layer_norm": (f"{AFFINE} residual", {}),
    "add_rms_norm": ("x residual scale", {}),
    "group_norm": (AFFINE, {"num_groups": 2}),
    "instance_norm": (AFFINE, {}),
    "normalize": ("x mean std scale bias", {}),
    "l2_normalize": ("x", {"axis": 1}),
    "l2_normalize clamped": ("x epsilon", {}),
    "moments": ("x", {"axes": (0, 1), "mask": MASK}),
}


def _bind(name, implementation, dtype):
    names, options = CALLS[name]
    values = {key: normal(seed, shape, dtype) for seed, (key, shape) in enumerate(SHAPES.items())}
    values["var"] = values["std"] = values["scale"] ** 2 + np.ones(4, jnp.dtype(dtype))
    values["epsilon"] = np.array(1.7 if "clamped" in name else 0.1, jnp.dtype(dtype))
    function = functools.partial(
        getattr(jaxnorm, name.split()[0]), implementation=implementation, **options
    )
    return lambda arrays: function(**arrays), {
        key: jnp.asarray(values[key]) for key in names.split()
    }


@pytest.mark.parametrize("name", CALLS)
def test_second_order(name, implementation, float64):
    function, arrays = _bind(name, implementation, "float64")
    check_grads(function, (arrays,), order=2, modes=("fwd", "rev"), eps=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_each_argument_alone_agrees_with_plain_autodiff(name):
    def gradients(implementation):
        function, arrays = _bind(name, implementation, "float32")

        def loss(key, value):
            return sum(
                jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(arrays | {key: value}))
            )

        return {key: jax.grad(functools.partial(loss, key))(arrays[key]) for key in arrays}

    assert_close(
        *(jax.jit(functools.partial(gradients, each))() for each in ("xla", "autodiff")), 1e-5
    )


@pytest.mark.parametrize("name", CALLS)
def test_shapes_dtypes_and_one_trace(name):
    function, arrays = _bind(name, None, "bfloat16")
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(arrays):
        results, pull_back = jax.vjp(function, arrays)
        return results, pull_back(results)[0]

    step(jax.tree.map(jnp.ones_like, arrays))
    results, gradients = step(arrays)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradients, arrays)
    for leaf in jax.tree.leaves(results):
        chex.assert_shape(leaf, (3, 5, 4) if leaf.ndim == 3 else (4,))
        chex.assert_type(leaf, jnp.bfloat16 if leaf.ndim == 3 else jnp.float32)


def test_gradient_of_the_mean_or_the_variance_alone(implementation):
    x, weights = normal(0, (3000, 40)) + 100, normal(1, (40,))

    def gradient(field):
        return jax.grad(
            lambda x: (
                getattr(jaxnorm.batch_norm(x, implementation=implementation)[1], field) @ weights
            )
        )(x)

    centered = x - x.mean(0, dtype="float64")
    assert_close(gradient("mean"), np.broadcast_to(weights / 3000, x.shape))
    assert_close(gradient("var"), 2 * centered * weights / 3000)
    assert not gradient("count").any()


def test_hessian_of_the_variance_at_constant_data(implementation):
    hessian = jax.hessian(lambda x: jaxnorm.moments(x, 0, implementation=implementation).var)
    assert_close(hessian(jnp.full(4, 7.0)), (np.eye(4) - 0.25) / 2)


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "layer"])
@pytest.mark.parametrize(("mean", "std"), [(1e4, 1.0), (0.0, 1e15)])
def test_forward_mode_and_second_order_on_hard_data(mean, std, axis, implementation):
    def derivatives(function, x, scale, tangent, dy):
        def gradient(*args):
            return jax.vjp(function, *args)[1](dy)

        return (
            jax.jvp(function, (x, scale), (tangent, scale))[1],
            jax.jvp(gradient, (x, scale), (tangent, scale))[1],
            jax.vjp(gradient, x, scale)[1]((tangent, scale)),
        )

    def ours(x, scale):
        layer = (jaxnorm.batch_norm, jaxnorm.layer_norm)[axis]
        options = {"epsilon": 1e-6, "activation": "silu", "implementation": implementation}
        return jax.tree.leaves(layer(x, scale, **options))[0]

    def plain(x, scale):
        return textbook(x, scale[None], axes=axis, activation="silu")

    x, tangent, dy = normal(0, (3, 40, 72))
    args = x * std + mean, normal(1, (72,)), tangent * std, dy
    expected = in_float64(jax.jit(functools.partial(derivatives, plain)), *args)
    assert_close(jax.jit(functools.partial(derivatives, ours))(*args), expected)


def test_gradient_of_a_gradient_and_its_vjp(implementation, float64):
    x, scale, dy = (
        jnp.asarray(normal(seed, shape, "float64"))
        for seed, shape in enumerate([(6, 3), (3,), (6, 3)])
    )

    def gradient(x, scale, dy):
        return jax.vjp(
            lambda *args: jaxnorm.batch_norm(*args, implementation=implementation)[0], x, scale
        )[1](dy)

    def penalty(*args):
        return sum(jnp.sum(part**2) for part in gradient(*args))

    check_grads(gradient, (x, scale, dy), order=1, modes=("rev",), eps=1e-6)
    check_grads(jax.grad(penalty, (0, 1, 2)), (x, scale, dy), order=1, modes=("rev",), eps=1e-6)


def test_input_gradient_in_evaluation_inside_scan(implementation):
    x, mean, var, scale = (
        normal(0, (64, 20)),
        normal(1, (20,)),
        normal(2, (20,)) ** 2,
        normal(3, (20,)),
    )
    kept = (normal(4, (5, 64, 20)) > 0).astype("float32")

    def attack(normalize):
        def step(x, kept):
            return x + 0.01 * jax.grad(lambda x: jnp.tanh(normalize(x * kept)).sum())(x), None

        return jax.lax.scan(step, x, kept)[0]

    ours = attack(
        lambda x: jaxnorm.batch_norm_inference(
            x, mean, var, scale, epsilon=0.1, implementation=implementation
        )
    )
    assert_close(ours, attack(lambda x: (x - mean[None]) * (scale / np.sqrt(var + 0.1))[None]))


def test_complex_input(float64):
    x = normal(0, (5, 3), "float64") + 1j * normal(1, (5, 3), "float64")
    y, moments = jaxnorm.batch_norm(x, epsilon=0.0)
    assert_close((y, *moments[:2]), ((x - x.mean(0)) / x.std(0), x.mean(0), x.var(0)), 1e-14)
    check_grads(jaxnorm.batch_norm, (jnp.asarray(x), jnp.arange(3.0)), order=2, eps=1e-6)
