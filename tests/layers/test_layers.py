"""What the layers do beyond Flax's, and where they correct it, in both APIs."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

KEY = jax.random.key(0)
X = normal(0, (6, 5, 4))


def column(*values, dtype="float32"):
    return jnp.array(values, dtype)[:, None]


def test_layer_norm_of_hard_rows(build, implementation):
    def run(*values):
        x = jnp.array(values, "float32")
        return build("LayerNorm", x, implementation=implementation)(x)

    np.testing.assert_allclose(
        run(40000, 40001, 40002, 40003), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4
    )
    np.testing.assert_array_equal(run(*[1234.567] * 100), np.zeros(100))
    np.testing.assert_allclose(
        run(1e20, -2e20, 3e20, 4e20), [-0.218, -1.528, 0.655, 1.091], atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "offset", "axes"), [("LayerNorm", 1e6, 2), ("InstanceNorm", 1e4, 1)]
)
def test_the_offsets_at_which_flax_expects_its_own_rounding(build, name, offset, axes):
    x = X + np.float32(offset)
    wide = x.astype("float64")
    expected = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(
        wide.var(axes, keepdims=True) + 1e-6
    )
    assert_close(build(name, x, use_fast_variance=False)(x), expected)


def test_a_masked_nan_reaches_no_gradient(build, implementation):
    x, mask = column(1, 2, 4, np.nan), column(1, 1, 1, 0, dtype=bool)
    layer = build("BatchNorm", x, use_running_average=False, implementation=implementation)
    dparams, dx = layer.grad(lambda y: jnp.sum(jnp.where(mask, y, 0) ** 3), x, mask=mask)
    chex.assert_tree_all_finite((dparams, dx))
    assert dx[3, 0] == 0
    assert dx[0, 0] != 0


def test_token_masks(build, implementation):
    mask = (np.arange(5) < np.array([5, 4, 3, 2, 5, 5])[:, None])[..., None]
    layer = build("LayerNorm", X, implementation=implementation)
    chex.assert_tree_all_finite(layer.grad(lambda y: jnp.sum(y**3), X, mask=mask))
    group = build("GroupNorm", X, num_groups=2, implementation=implementation)
    assert_close(group(X, mask=mask)[2, :3], group(X[2:3, :3])[0])
    with pytest.raises(ValueError, match=r"GroupNorm.*mask\[\.\.\., None\]"):
        group(X, mask=mask[..., 0])


def test_bad_batches_leave_the_running_statistics_usable(build, implementation):
    x = jnp.array([[1, np.inf, 5, 3, 1e30], [3, 1, 7, 9, -1e30]], "float32")
    mask = jnp.array([[1, 1, 0, 1, 1], [1, 1, 0, 0, 1]])
    layer = build(
        "BatchNorm", x, use_running_average=False, momentum=0.5, implementation=implementation
    )
    layer(x * 2, mask=mask)
    # Sound, infinite, empty, a single value, and a variance that overflows.
    np.testing.assert_array_equal(layer["mean"], [2, 0, 0, 3, 0])
    np.testing.assert_array_equal(layer["var"], [2.5, 1, 1, 1, 1])


def test_running_statistics_are_not_rounded_to_the_dtype(build, implementation):
    def evaluate(dtype, x, **running):
        layer = build(
            "BatchNorm", x, use_running_average=True, dtype=dtype, implementation=implementation
        )
        for name, value in running.items():
            layer[name] = jnp.array([value], "float32")
        y = layer(x)
        assert y.dtype == dtype
        return np.asarray(y, "float64").ravel()

    np.testing.assert_allclose(
        evaluate("float16", column(300, -600), var=1e5), [0.949, -1.897], atol=1e-3
    )
    np.testing.assert_allclose(
        evaluate("bfloat16", column(100, 100.5), mean=100.24, var=0.25), [-0.48, 0.52], atol=2e-3
    )


def test_x_is_not_rounded_to_the_dtype(build):
    x = X + 1000
    expected = jaxnorm.layer_norm(x).astype("bfloat16")
    chex.assert_trees_all_equal(build("LayerNorm", x, dtype="bfloat16")(x), expected, strict=True)


@pytest.mark.parametrize("momentum", [9, -0.1, np.nan, jnp.array(2.0)])
def test_momentum_out_of_range(build, momentum):
    with pytest.raises(ValueError, match="BatchNorm: momentum must be from 0 to 1"):
        build("BatchNorm", X, use_running_average=False, momentum=momentum)(X)


@pytest.mark.parametrize(("unbiased", "expected"), [(True, 1.3667), (False, 1.25)])
def test_unbiased_variance(build, unbiased, expected, implementation):
    x, options = (
        column(1, 2, 3, 6),
        {"unbiased_variance": unbiased, "implementation": implementation},
    )
    layer = build("BatchNorm", x, use_running_average=False, momentum=0.9, **options)
    assert_close(layer(x), jaxnorm.batch_norm(x)[0])
    np.testing.assert_allclose(layer["var"], [expected], atol=1e-4)


def test_frozen_ignores_the_mode(build):
    layer = build("BatchNorm", X, frozen=True)
    layer.train()
    for y in (layer(X), layer(X, use_running_average=False)):
        assert_close(y, X / np.sqrt(1 + 1e-5))
    assert not layer["mean"].any()


@pytest.mark.parametrize("evaluate", [False, True])
def test_fixed_parameters(build, evaluate):
    layer = build("BatchNorm", X, use_running_average=evaluate, fixed_parameters=True)
    dparams, dx = layer.grad(lambda y: jnp.sum(y**3), X)
    assert {name: leaf.any() for name, leaf in dparams.items()} == {"scale": False, "bias": False}
    assert dx.any()


def test_batch_statistics_without_an_update(build):
    layer = build("BatchNorm", X, use_running_average=False)
    assert_close(layer(X, update_stats=False), jaxnorm.batch_norm(X)[0])
    assert not layer["mean"].any()


def test_without_running_statistics(build):
    layer = build("BatchNorm", X, track_running_stats=False)
    assert layer.names() == {"scale", "bias"}
    assert_close(layer(X), jaxnorm.batch_norm(X)[0])
    with pytest.raises(ValueError, match="track_running_stats=False"):
        layer(X, use_running_average=True)
    with pytest.raises(ValueError, match="frozen=True"):
        build("BatchNorm", X, track_running_stats=False, frozen=True)


def test_sown_moments(build):
    layer = build("BatchNorm", X, use_running_average=False, sow_moments=True)
    (moments,) = layer.sown(X)["moments"]
    assert_close(tuple(moments), (X.mean((0, 1)), X.var((0, 1)), np.full(4, 30)))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "InstanceNorm"])
def test_zero_centered_scale(build, name, implementation):
    options = {"param_dtype": jnp.bfloat16, "implementation": implementation}
    layer, plain = build(name, X, zero_centered_scale=True, **options), build(name, X, **options)
    assert not layer["scale"].any()
    layer["scale"] = jnp.full(4, 0.003, "bfloat16")
    assert_close(layer(X), plain(X) * 1.003, 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BatchNorm", {"use_running_average": False}),
        ("BatchNorm", {"use_running_average": True}),
        ("LayerNorm", {}),
        ("RMSNorm", {}),
        ("GroupNorm", {"num_groups": 2}),
        ("InstanceNorm", {}),
    ],
)
def test_fused_layers_equal_their_compositions(build, name, options):
    residual = normal(1, X.shape)
    fused = build(name, X, activation="silu", **options)(X, residual=residual)
    assert_close(fused, jax.nn.silu(build(name, X, **options)(X) + residual))


def test_group_norm_axes(build):
    x = normal(0, (2, 3, 5, 4))
    grouped = x.reshape(2, 3, 5, 2, 2).astype("float64")
    for axes, reduced in [((1, 3), (1, 4)), ((0, 1, 2, 3), (0, 1, 2, 4))]:
        expected = (grouped - grouped.mean(reduced, keepdims=True)) / np.sqrt(
            grouped.var(reduced, keepdims=True) + 1e-6
        )
        assert_close(
            build("GroupNorm", x, num_groups=2, reduction_axes=axes)(x), expected.reshape(x.shape)
        )
    first = x.transpose(0, 3, 1, 2)
    found = build("GroupNorm", first, width=4, num_groups=None, group_size=2, feature_axis=1)(first)
    assert_close(found.transpose(0, 2, 3, 1), build("GroupNorm", x, num_groups=2)(x))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("BatchNorm", (1, 4), {"use_running_average": False}),
        ("InstanceNorm", (3, 4), {}),
        ("GroupNorm", (3, 4), {"num_groups": 4}),
    ],
)
def test_a_single_value_warns_but_not_during_init(build, name, shape, options):
    layer = build(name, x := normal(0, shape), **options)
    with pytest.warns(UserWarning, match=f"{name}.*single value"):
        assert not layer(x).any()


@pytest.mark.parametrize(("axes", "complaint"), [(3, "out of range"), ((1, -2), "repeats")])
def test_bad_axes(build, axes, complaint):
    with pytest.raises(ValueError, match=f"LayerNorm: reduction_axes=.*{complaint}"):
        build("LayerNorm", X, reduction_axes=axes)(X)


def test_half_precision_under_strict_promotion(build):
    x = X.astype(jnp.bfloat16)
    assert build("LayerNorm", x)(x).dtype == "float32"
    assert build("LayerNorm", x, param_dtype=jnp.bfloat16)(x).dtype == "bfloat16"


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int32"])
def test_running_statistics_keep_their_dtype(build, dtype, float64):
    layer = build("BatchNorm", x := (X * 9).astype(jnp.dtype(dtype)), use_running_average=False)
    layer(x)
    assert (layer["mean"].dtype, layer["var"].dtype) == ("float32", "float32")
    assert layer["mean"].any()


def test_half_precision_running_statistics_never_overflow():
    layer = jaxnorm.BatchNorm(
        False, momentum=0.0, param_dtype=jnp.float16, force_float32_reductions=False
    )
    variables = layer.init(KEY, X)
    with pytest.warns(UserWarning, match="keeps the running statistics in float16"):
        _, updates = layer.apply(variables, X * 1000, mutable="batch_stats")
    chex.assert_trees_all_equal(updates["batch_stats"], variables["batch_stats"], strict=True)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("stored", [None, "model"])
def test_running_statistics_keep_their_sharding(kind, stored, on_cpu):
    layer, x = jaxnorm.BatchNorm(use_running_average=False), normal(0, (8, 6))
    variables = layer.init(KEY, x)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        variables = jax.device_put(variables, jax.P(stored))
        # Under an automatic mesh the compiler is free to choose, and follows x.
        x = jax.device_put(
            x, jax.P("data", stored if kind == jax.sharding.AxisType.Auto else "model")
        )
        _, updates = jax.jit(functools.partial(layer.apply, mutable="batch_stats"))(variables, x)
    for name, new in updates["batch_stats"].items():
        assert new.sharding.is_equivalent_to(variables["batch_stats"][name].sharding, 1)


def test_linen_errors_give_the_path_and_the_fix():
    model = nn.Sequential([nn.Dense(6), jaxnorm.GroupNorm(4)])
    with pytest.raises(
        ValueError, match=r"GroupNorm at layers_1: num_groups=4 does not divide the 6"
    ):
        model.init(KEY, X)
    layer = jaxnorm.BatchNorm(use_running_average=False)
    with pytest.raises(Exception, match=r"pass mutable=\['batch_stats'\]"):
        layer.apply(layer.init(KEY, X), X)


def test_traced_momentum_and_epsilon(lenient):
    def run(module, momentum, epsilon):
        layer = module.BatchNorm(False, momentum=momentum, epsilon=epsilon)
        y, updates = layer.apply(layer.init(KEY, X), X, mutable="batch_stats")
        return jnp.sum(y**4) + sum(leaf.sum() for leaf in jax.tree.leaves(updates))

    ours, theirs = (
        jax.jit(jax.grad(functools.partial(run, module), (0, 1)))(0.9, 0.1)
        for module in (jaxnorm, nn)
    )
    assert_close(ours, theirs, 1e-5)


def test_fixed_parameters_leave_soft_labels_their_gradient(build):
    labels = jax.nn.softmax(normal(1, (6, 3)))

    def gradients(**options):
        options |= {"scale_init": nn.initializers.normal(1.0), "use_running_average": False}
        layer = build("ConditionalBatchNorm", X, labels, arguments=(3,), **options)
        layer["bias"] = normal(2, (3, 4))
        dlabels = jax.grad(lambda labels: jnp.sum(layer(X, labels, update_stats=False) ** 3))
        return layer.grad(lambda y: jnp.sum(y**3), X, labels)[0], dlabels(labels)

    (dparams, dlabels), (_, expected) = gradients(fixed_parameters=True), gradients()
    assert expected.all()
    assert_close(dlabels, expected)
    assert {name: leaf.any() for name, leaf in dparams.items()} == {"scale": False, "bias": False}


@pytest.mark.parametrize("evaluate", [False, True])
def test_fixed_parameters_leave_a_convolution_its_gradient(build, evaluate):
    options = {"use_running_average": evaluate, "fixed_parameters": True}
    layer = build("ConvBatchNorm", X, arguments=(3, 2), **options)
    dparams, _ = layer.grad(lambda y: jnp.sum(y**3), X)
    assert [name for name, leaf in dparams.items() if leaf.any()] == ["kernel"]


@pytest.mark.parametrize("partitioned", [False, True])
@pytest.mark.parametrize(
    ("init", "gain"),
    [
        (nn.initializers.ones, 1),
        (nn.initializers.constant(1.0), 1),
        (nn.initializers.zeros, 1),
        (nn.initializers.constant(0.5), 1.5),
    ],
    ids=["ones", "constant 1", "zeros", "constant 0.5"],
)
def test_a_zero_centered_scale_starts_alike_however_it_is_wrapped(
    api, build, init, gain, partitioned, on_cpu
):
    if partitioned and api == "linen":
        init = nn.with_logical_partitioning(init, ("model",))
    elif partitioned:
        init = nnx.with_partitioning(init, ("model",))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))):
        layer = build("RMSNorm", X, zero_centered_scale=True, scale_init=init)
        assert_close(layer(X), gain * jaxnorm.rms_norm(X))
    if partitioned and api == "linen":
        assert layer["scale"].names == ("model",)
    elif partitioned:
        assert layer["scale"].sharding.spec == jax.P("model")


def test_a_zero_centered_conditional_scale_starts_at_zeros(build):
    options = {"zero_centered_scale": True, "use_running_average": False}
    layer = build("ConditionalBatchNorm", X, np.zeros(6, "int32"), arguments=(3,), **options)
    np.testing.assert_array_equal(layer["scale"], np.zeros((3, 4)))


@pytest.mark.parametrize(
    ("name", "options"),
    [("LayerNorm", {}), ("RMSNorm", {}), ("GroupNorm", {"num_groups": 2}), ("InstanceNorm", {})],
)
def test_only_a_call_needs_the_axis_name_bound(build, name, options):
    layer = build(name, X, axis_name="d", **options)
    np.testing.assert_array_equal(layer["scale"], np.ones(4))
    with pytest.raises(ValueError, match="axis_name='d' is not bound"):
        layer(X)


def test_init_pools_a_layer_norm_where_its_axis_is_bound():
    init = functools.partial(jaxnorm.LayerNorm(axis_name="d").init_with_output, KEY)
    y, _ = jax.vmap(init, axis_name="d")(X)
    assert_close(y, jaxnorm.layer_norm(X, reduction_axes=(0, 2)))
