"""WeightNorm and SpectralNorm."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.support import assert_close, normal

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
def test_nnx_agrees_with_flax_and_leaves_the_kernel_alone(nnx, name, lenient):
    ours, theirs = (
        getattr(library, name)(nnx.Linear(5, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
        for library in (jaxnorm.nnx, nnx)
    )
    kernel = ours.layer_instance.kernel[...]
    gradients = nnx.grad(lambda layer: jnp.sin(layer(X)).sum())(nnx.clone(ours))
    assert_close(nnx.jit(lambda layer: layer(X))(ours), theirs(X), 1e-5)
    np.testing.assert_array_equal(ours.layer_instance.kernel[...], kernel)
    assert all(leaf.any() for leaf in jax.tree.leaves(gradients))
    assert ("scales" in gradients) == (name == "WeightNorm")
    assert_close(
        *(jax.tree.leaves(nnx.state(layer, nnx.BatchStat)) for layer in (ours, theirs)), 1e-5
    )


def test_nnx_wrappers_share_the_inner_layers_state(nnx):
    rngs = nnx.Rngs(0)
    inner = nnx.Sequential(nnx.Linear(5, 4, rngs=rngs), jaxnorm.nnx.BatchNorm(4, rngs=rngs))
    jaxnorm.nnx.WeightNorm(inner, rngs=rngs)(X)
    assert inner.layers[1].mean[...].any()


def test_nnx_view_reaches_spectral_norm(nnx):
    layer = jaxnorm.nnx.SpectralNorm(nnx.Linear(5, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    before = jax.tree.leaves(nnx.state(layer))
    nnx.view(layer, use_running_average=True)(X)
    chex.assert_trees_all_equal(jax.tree.leaves(nnx.state(layer)), before)
    for _ in range(50):
        layer(X)
    sigma = layer.batch_stats["kernel", "sigma"][...]
    assert_close(sigma, np.linalg.norm(layer.layer_instance.kernel[...], 2), 1e-4)


def test_weight_norm_scales_saved_as_plain_arrays_load(nnx):
    theirs, ours = (
        library.WeightNorm(nnx.Linear(5, 4, rngs=nnx.Rngs(0)), scale_init=init, rngs=nnx.Rngs(1))
        for library, init in ((nnx, nn.initializers.constant(3.0)), (jaxnorm.nnx, RANDOM))
    )
    nnx.update(ours, nnx.to_pure_dict(nnx.state(theirs)))
    assert isinstance(ours.scales["kernel",], nnx.Param)
    with jax.numpy_rank_promotion("allow"):
        assert_close(ours(X), theirs(X), 1e-5)
