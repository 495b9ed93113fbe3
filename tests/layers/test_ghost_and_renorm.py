"""Ghost batch norm and batch renormalization, against their definitions in float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import assert_close, implementations_in, in_float64, normal

KEY = jax.random.key(0)
SHAPE = (8, 5, 6)
X, RESIDUAL, DY = (normal(seed, SHAPE) for seed in range(3))
MASK = normal(3, (8, 5, 1)) > -0.8
PARAMS = {"scale": 1 + normal(4, 6) / 4, "bias": normal(5, 6)}
# Each limit binds from above in one channel, from below in another, and not at all in the rest.
RUNNING = {
    "mean": np.array([0.1, -3, 3, 0.2, 0, -0.1], "float32"),
    "var": np.array([1.2, 1, 0.9, 25, 0.04, 0.8], "float32"),
}
OPTIONS = {
    "ghost": {"virtual_batch_size": 4},
    "renorm": {"renorm_limits": (2.0, 1.5)},
    "both": {"virtual_batch_size": 4, "renorm_limits": (2.0, 1.5)},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def definition(x, running, mask=True, virtual_batch_size=None, renorm_limits=None):
    """The normalized x, as Hoffer et al. and Ioffe give it, one virtual batch at a time."""
    mask, outputs = jnp.broadcast_to(mask, x.shape), []
    for start in range(0, len(x), size := virtual_batch_size or len(x)):
        part, where = x[start : start + size], mask[start : start + size]
        mean = part.mean((0, 1), keepdims=True, where=where)
        std = jnp.sqrt(part.var((0, 1), keepdims=True, where=where) + 1e-5)
        r, d = 1, 0
        if renorm_limits is not None:
            r_max, d_max = renorm_limits
            running_std = jnp.sqrt(running["var"] + 1e-5)[None, None]
            r = jnp.clip(std / running_std, 1 / r_max, r_max)
            d = jnp.clip((mean - running["mean"][None, None]) / running_std, -d_max, d_max)
            r, d = jax.lax.stop_gradient((r, d))
        outputs.append((part - mean) / std * r + d)
    return jnp.concatenate(outputs)


def expected(x, running=RUNNING, **options):
    return in_float64(jax.jit(functools.partial(definition, **options)), x, running)


def train(params, x, residual=None, mask=None, running=RUNNING, **options):
    variables = {"params": params, "batch_stats": running}
    y, updates = jaxnorm.BatchNorm(False, **options).apply(
        variables, x, mask=mask, residual=residual, mutable="batch_stats"
    )
    return y, updates["batch_stats"]


def loaded(layer):
    for name, value in RUNNING.items():
        layer[name] = jnp.asarray(value)
    return layer


@each_option
def test_to_second_order_with_a_mask_a_residual_and_an_activation(options, implementation):
    def ours(params, x, residual):
        fused = {"activation": "silu", "implementation": implementation}
        return train(params, x, residual, MASK, **fused, **options)[0]

    def reference(params, x, residual):
        scale, bias = params["scale"][None, None], params["bias"][None, None]
        running = {name: value.astype(x.dtype) for name, value in RUNNING.items()}
        return jax.nn.silu(definition(x, running, MASK, **options) * scale + bias + residual)

    def derivatives(function):
        def first(dy, *args):
            y, pull_back = jax.vjp(function, *args)
            return y, pull_back(dy)

        # Forward over reverse on one back end and reverse over reverse on the other.
        def second(*args):
            if implementation == "xla":
                return jax.jvp(first, args, jax.tree.map(jnp.flip, args))
            results, pull_back = jax.vjp(first, *args)
            return results, pull_back(jax.tree.map(jnp.flip, (args[0], args[1:])))

        return jax.jit(second)

    args = DY, PARAMS, X, RESIDUAL
    (first, second), wanted = derivatives(ours)(*args), in_float64(derivatives(reference), *args)
    assert_close(first, wanted[0])
    assert_close(second, wanted[1], 1e-5)


def test_both_apis_at_a_large_mean(build):
    x, running = X + np.float32(1e5), RUNNING | {"mean": RUNNING["mean"] + np.float32(1e5)}
    layer = loaded(build("BatchNorm", x[:1], False, momentum=0.0, **OPTIONS["both"]))
    layer["mean"] = jnp.asarray(running["mean"])
    assert_close(layer(x, False, mask=MASK), expected(x, running, mask=MASK, **OPTIONS["both"]))
    valid = x[MASK[..., 0]].astype("float64")
    assert_close((layer["mean"], layer["var"]), (valid.mean(0), valid.var(0)))
    # Evaluation takes any batch.
    assert_close(
        layer(x[:3], True), jaxnorm.batch_norm_inference(x[:3], layer["mean"], layer["var"])
    )


def test_conditional_and_convolutional_layers(build):
    options = {"use_running_average": False, **OPTIONS["both"]}
    labels, table = np.arange(8) % 3, normal(6, (3, 6))
    layer = loaded(build("ConditionalBatchNorm", X, labels, arguments=(3,), **options))
    layer["scale"] = jnp.asarray(table)
    assert_close(layer(X, labels), expected(X, **OPTIONS["both"]) * table[labels, None])
    layer = loaded(build("ConvBatchNorm", X, arguments=(6, 1), debias=True, **options))
    convolved = X.astype("float64") @ np.asarray(layer["kernel"][0])
    assert_close(layer(X), expected(convolved, **OPTIONS["both"]))
    assert_close(layer["var"], convolved.var((0, 1)))


def test_a_schedule_runs_from_batch_norm_to_evaluation_with_traced_limits(build):
    @jax.jit
    def run(*limits):
        return loaded(build("BatchNorm", X, use_running_average=False))(X, renorm_limits=limits)

    assert_close(run(1.0, 0.0), expected(X))
    assert_close(run(np.inf, np.inf), jaxnorm.batch_norm_inference(X, *RUNNING.values()))


def test_bad_channels_and_empty_virtual_batches_spoil_nothing():
    running = {"mean": RUNNING["mean"], "var": np.array([np.nan, *RUNNING["var"][1:]], "float32")}
    mask = (np.arange(8) < 4)[:, None, None]

    def loss(x):
        y, stored = train({}, x, None, mask, running, **options)
        return jnp.sum(y**3), (y, stored)

    options = {"use_scale": False, "use_bias": False, "momentum": 0.0, **OPTIONS["both"]}
    dx, (y, stored) = jax.jit(jax.grad(loss, has_aux=True))(np.where(mask, X, np.nan))
    chex.assert_tree_all_finite(dx)
    assert not y[4:].any()
    assert_close(y[:4, :, 0], expected(X[:4])[..., 0])
    assert_close(stored["var"][1:], X[:4].var((0, 1))[1:])


def mesh(count):
    kinds = (jax.sharding.AxisType.Explicit,)
    return jax.set_mesh(jax.make_mesh((count,), ("data",), kinds, devices=jax.devices("cpu")))


@pytest.mark.parametrize(
    ("name", "how"), [("renorm", "shard_map"), ("both", "shard_map"), ("both", "explicit")]
)
def test_devices_agree_with_one(name, how, on_cpu):
    def step(params, x, mask, axis_name=None):
        return train(params, x, None, mask, axis_name=axis_name, activation="relu", **OPTIONS[name])

    def with_gradients(step, *args):
        def loss(*args):
            y, stored = step(*args)
            return jnp.sum(y**3) + stored["var"].sum(), (y, stored)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*args)

    alone = with_gradients(step, PARAMS, X, MASK)
    with mesh(2):
        if how == "shard_map":
            bound = functools.partial(step, axis_name="data")
            step = jax.shard_map(bound, out_specs=(jax.P("data"), jax.P()))
        together = with_gradients(step, PARAMS, *jax.device_put((X, MASK), jax.P("data")))
    assert_close(together, alone, 2e-6)


def test_a_virtual_batch_cannot_straddle_explicit_shards(on_cpu):
    with mesh(4):
        x = jax.device_put(X, jax.P("data"))
        jax.eval_shape(functools.partial(train, virtual_batch_size=8), PARAMS, x)
        with pytest.raises(ValueError, match="the 2 examples that each device holds"):
            train(PARAMS, x, virtual_batch_size=4)


@each_option
def test_the_kernels_run_and_only_x_is_kept(options, on_cpu):
    def loss(params, x):
        return train(params, x, activation="relu", **options)[0].sum()

    x = jax.ShapeDtypeStruct((8, 64, 6), "float32")
    ran = implementations_in(jax.grad(loss, (0, 1)), PARAMS, x)
    assert ran == {("forward", "numba"), ("backward", "numba")}
    saved = jax.eval_shape(lambda *args: jax.vjp(loss, *args)[1], PARAMS, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(saved)) <= 1.05 * x.size


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"virtual_batch_size": 3}, "does not divide the 8 examples"),
        ({"virtual_batch_size": 0}, "at least 1"),
        ({"virtual_batch_size": 2.0}, "must be a Python integer"),
        ({"virtual_batch_size": 2, "axis": 0, "width": 8}, "batch axis first"),
        ({"renorm_limits": True}, "must be a pair"),
        ({"renorm_limits": (0.5, 1)}, "r_max >= 1"),
        ({"renorm_limits": (2, np.nan)}, "d_max >= 0"),
        ({"renorm_limits": (2, 1), "track_running_stats": False}, "track_running_stats=False"),
    ],
)
def test_bad_options(build, options, complaint):
    with pytest.raises(ValueError, match=f"BatchNorm.*{complaint}"):
        build("BatchNorm", X, use_running_average=False, **options)(X)


@pytest.mark.parametrize("name", ["numba", "mosaic"])
def test_no_kernel_takes_complex_input(name):
    with pytest.raises(ValueError, match=f"implementation='{name}' has no kernel for complex64"):
        train(PARAMS, X * 1j, implementation=name)


def test_virtual_batches_of_one_value_warn():
    with pytest.warns(UserWarning, match="single value"):
        jax.eval_shape(functools.partial(train, virtual_batch_size=1), PARAMS, X[:, 0])
