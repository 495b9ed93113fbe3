"""WeightNorm and SpectralNorm."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("unoptimized")

KEY, X = jax.random.key(0), normal(0, (2, 7, 5))
RANDOM = nn.initializers.normal(1.0)
PARTITIONED = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))


@pytest.mark.parametrize(
    ("name", "inner", "options"),
    [
        ("WeightNorm", nn.Dense(4, bias_init=RANDOM), {"scale_init": RANDOM}),
        ("WeightNorm", nn.Conv(4, 3), {"feature_axes": (1, 2), "epsilon": 0.1}),
        (
            "WeightNorm",
            nn.Dense(4, bias_init=RANDOM),
            {"feature_axes": None, "variable_filter": None},
        ),
        ("WeightNorm", nn.Dense(4, kernel_init=PARTITIONED), {}),
        ("WeightNorm", nn.Dense(4), {"use_scale": False}),
        ("SpectralNorm", nn.Dense(4), {}),
        ("SpectralNorm", nn.Conv(4, 3), {"n_steps": 3}),
    ],
)
def test_linen_agrees_with_flax(name, inner, options, lenient):
    def run(library):
        layer = getattr(library, name)(inner, **options)
        mode = {"update_stats": True} if name == "SpectralNorm" else {}
        variables = layer.init(KEY, X, **mode)

        def loss(params):
            y, updates = layer.apply(
                variables | {"params": params}, X, mutable="batch_stats", **mode
            )
            return jnp.sin(y).sum(), (y, updates)

        return variables, jax.grad(loss, has_aux=True)(variables["params"])

    assert_close(*(jax.jit(run, static_argnums=0)(library) for library in (jaxnorm, nn)), 1e-5)


def test_a_string_filter_is_one_name():
    variables = jaxnorm.WeightNorm(nn.Dense(4), variable_filter="kernel").init(KEY, X)
    assert set(variables["params"]) == {"layer_instance", "layer_instance/kernel/scale"}


def test_spectral_norm_of_a_partitioned_kernel():
    plain, boxed = (
        jaxnorm.SpectralNorm(nn.Dense(4, **options)).init_with_output(KEY, X, update_stats=True)
        for options in ({}, {"kernel_init": PARTITIONED})
    )
    assert boxed[1]["params"]["layer_instance"]["kernel"].names == (None, "model")
    assert_close(nn.meta.unbox(boxed), plain)


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_nnx_agrees_with_flax_and_leaves_the_kernel_alone(name, lenient):
    ours, theirs = (
        getattr(library, name)(nnx.Linear(5, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
        for library in (jaxnorm.nnx, nnx)
    )
    kernel = ours.layer_instance.kernel[...]
    gradients = nnx.grad(lambda layer: jnp.sin(layer(X)).sum())(nnx.clone(ours))
    assert_close(nnx.jit(lambda layer: layer(X))(ours), theirs(X), 1e-5)
    np.testing.assert_array_equal(ours.layer_instance.kernel[...], kernel)
    nonzero = [bool(leaf.any()) for leaf in jax.tree.leaves(gradients)]
    assert nonzero == [True] * (3 if name == "WeightNorm" else 2)
    assert ("scales" in gradients) == (name == "WeightNorm")
    found, expected = (jax.tree.leaves(nnx.state(layer, nnx.BatchStat)) for layer in (ours, theirs))
    assert len(found) == (0 if name == "WeightNorm" else 2)
    assert_close(found, expected, 1e-5)


def test_nnx_wrappers_share_the_inner_layers_state():
    rngs = nnx.Rngs(0)
    inner = nnx.Sequential(nnx.Linear(5, 4, rngs=rngs), jaxnorm.nnx.BatchNorm(4, rngs=rngs))
    jaxnorm.nnx.WeightNorm(inner, rngs=rngs)(X)
    assert inner.layers[1].mean[...].any()


def test_nnx_view_reaches_spectral_norm():
    layer = jaxnorm.nnx.SpectralNorm(nnx.Linear(5, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    before = jax.tree.leaves(nnx.state(layer))
    nnx.view(layer, use_running_average=True)(X)
    chex.assert_trees_all_equal(jax.tree.leaves(nnx.state(layer)), before)
    for _ in range(50):
        layer(X)
    sigma = layer.batch_stats["kernel", "sigma"][...]
    assert_close(sigma, np.linalg.norm(layer.layer_instance.kernel[...], 2), 1e-4)


@pytest.fixture
def spectral(api):
    """`spectral(kernel, u)`: the normalized kernel and the next u, from a layer's call."""

    def in_linen(kernel, u, **options):
        layer = jaxnorm.SpectralNorm(nn.Dense(kernel.shape[1], use_bias=False), **options)
        variables = {
            "params": {"layer_instance": {"kernel": kernel}},
            "batch_stats": {"layer_instance/kernel/u": u, "layer_instance/kernel/sigma": u[0, 0]},
        }
        eye = jnp.eye(len(kernel), dtype=kernel.dtype)
        y, updates = layer.apply(variables, eye, update_stats=True, mutable="batch_stats")
        return y, updates["batch_stats"]["layer_instance/kernel/u"]

    def in_nnx(kernel, u, **options):
        options |= {"param_dtype": kernel.dtype, "rngs": nnx.Rngs(0)}
        inner = nnx.Linear(*kernel.shape, use_bias=False, rngs=nnx.Rngs(0))
        layer = jaxnorm.nnx.SpectralNorm(inner, **options)
        inner.kernel.set_value(jnp.asarray(kernel))
        layer.batch_stats["kernel", "u"].set_value(jnp.asarray(u))
        y = layer(jnp.eye(len(kernel), dtype=kernel.dtype))
        return y, layer.batch_stats["kernel", "u"][...]

    return in_linen if api == "linen" else in_nnx


U = normal(1, (1, 4))


# The larger has vectors that are long enough for the kernels.
@pytest.mark.parametrize("size", [4, 600])
def test_spectral_norm_after_a_zero_kernel(spectral, size, implementation):
    eye, before = np.eye(size, dtype="float32"), normal(1, (1, size))
    y, u = spectral(0 * eye, before, implementation=implementation)
    assert not y.any()
    np.testing.assert_array_equal(u, before)
    assert_close(spectral(5 * eye, u, implementation=implementation)[0], eye)


@pytest.mark.parametrize(
    "u",
    [0 * U, np.nan * U, 1e-30 * U, np.array([[0, 0, 0, 1]], "float32")],
    ids=["zero", "nan", "tiny", "in the null space"],
)
def test_spectral_norm_recovers_from_a_stored_u(spectral, u):
    kernel = np.diag(np.array([5, 5, 5, 0], "float32"))
    y, u = spectral(kernel, u)
    assert_close(y, kernel / 5)
    assert_close(np.linalg.norm(u), 1.0)


@pytest.mark.parametrize("norm", [1e-30, 1e-6, 1e30, 3e38])
def test_spectral_norm_at_any_magnitude(spectral, norm):
    kernel = normal(0, (5, 4), "float64")
    kernel /= np.linalg.norm(kernel, 2)

    def run(norm):
        return spectral((norm * kernel).astype("float32"), U, n_steps=20)

    assert_close(run(norm), run(1))
    assert_close(run(norm)[0], kernel)


def test_the_gradient_of_spectral_norm_at_a_tiny_and_a_zero_kernel(spectral):
    kernel, cotangent = normal(0, (5, 4)), normal(2, (5, 4))
    gradient = jax.grad(lambda kernel: jnp.sum(spectral(kernel, U)[0] * cotangent))
    assert_close(gradient(kernel * 2.0**-80), gradient(kernel) * 2.0**80)
    assert_close(gradient(0 * kernel), cotangent)


def test_spectral_norm_of_a_complex_kernel(spectral):
    kernel = (normal(0, (5, 4)) + 1j * normal(2, (5, 4))).astype("complex64")
    y, _ = spectral(kernel, U.astype("complex64"), n_steps=20)
    assert_close(y, kernel / np.linalg.norm(kernel, 2))


def test_spectral_norm_of_a_non_finite_kernel_keeps_u(spectral):
    y, u = spectral(np.diag(np.array([1, 1, 1, np.inf], "float32")), U)
    assert np.isnan(y).all()
    np.testing.assert_array_equal(u, U)


def test_spectral_norm_leaves_a_bias_that_started_at_zero(api, lenient):
    x, bias = np.zeros((1, 5), "float32"), normal(2, (2, 4)) / 1000
    if api == "linen":
        layer = jaxnorm.SpectralNorm(nn.DenseGeneral((2, 4)))
        variables = layer.init(KEY, x, update_stats=False)
        variables |= layer.apply(variables, x, update_stats=True, mutable="batch_stats")[1]
        variables["params"]["layer_instance"]["bias"] = bias
        y = layer.apply(variables, x, update_stats=False)
    else:
        rngs = nnx.Rngs(0)
        layer = jaxnorm.nnx.SpectralNorm(nnx.LinearGeneral(5, (2, 4), rngs=rngs), rngs=rngs)
        layer(x)
        layer.layer_instance.bias[...] = bias
        y = layer(x)
    np.testing.assert_array_equal(y[0], bias)


def wrapped(api, wrapper, **options):
    """A transposed convolution's output with and without the wrapper, and its kernel."""
    x, shared = normal(0, (2, 5, 3)), {"transpose_kernel": True, "use_bias": False}
    mode = {"update_stats": False} if wrapper == "SpectralNorm" else {}
    if api == "linen":
        layer = getattr(jaxnorm, wrapper)(inner := nn.ConvTranspose(6, (2,), **shared), **options)
        variables = jax.jit(lambda: layer.init(jax.random.key(0), x, **mode))()
        params = variables["params"]["layer_instance"]
        y = jax.jit(lambda: layer.apply(variables, x, **mode))()
        return y, inner.apply({"params": params}, x), params["kernel"]
    inner = nnx.ConvTranspose(3, 6, (2,), **shared, rngs=(rngs := nnx.Rngs(0)))
    layer = getattr(jaxnorm.nnx, wrapper)(inner, **options, rngs=rngs)
    return layer(x, **mode), inner(x), inner.kernel[...]


@pytest.mark.parametrize("axes", [-1, (0, 1), None], ids=str)
def test_a_scale_from_the_kernel_keeps_the_first_output(api, axes):
    y, plain, _ = wrapped(api, "WeightNorm", scale_from_kernel=True, feature_axes=axes)
    assert_close(y, plain)


@pytest.mark.parametrize("axis", [-2, -1])
def test_a_converged_first_u_along_the_feature_axis(api, axis):
    y, plain, kernel = wrapped(api, "SpectralNorm", init_steps=30, feature_axis=axis)
    matrix = np.moveaxis(np.float64(kernel), axis, 0).reshape(kernel.shape[axis], -1)
    assert_close(y, np.float64(plain) / np.linalg.norm(matrix, 2), 1e-5)


@pytest.mark.parametrize("options", [{"init_steps": -1}, {"feature_axis": 3}], ids=str)
def test_a_wrong_option_of_spectral_norm_is_named(api, options):
    with pytest.raises(ValueError, match=f"SpectralNorm: {next(iter(options))}"):
        wrapped(api, "SpectralNorm", **options)
