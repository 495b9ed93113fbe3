"""`RunningNorm`, against float64 statistics of the whole stream."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

X = 3 + 2 * normal(0, (6, 5, 3))


@pytest.fixture
def pure(api):
    """`pure(x, **options)` gives a layer's variables, and a training step on them."""

    def make(x, **options):
        if api == "linen":
            layer = jaxnorm.RunningNorm(False, **options)

            def step(state, x, mask=None):
                y, after = layer.apply({"batch_stats": state}, x, mask=mask, mutable="batch_stats")
                return after["batch_stats"], y

            return layer.init(jax.random.key(0), x)["batch_stats"], step
        graph, initial = nnx.split(jaxnorm.nnx.RunningNorm(x.shape[-1], **options))

        def step(state, x, mask=None):
            y = (layer := nnx.merge(graph, state))(x, mask=mask)
            return nnx.to_pure_dict(nnx.state(layer)), y

        return nnx.to_pure_dict(initial), step

    return make


def after_stream(step, state, batches):
    return jax.jit(lambda state, xs: jax.lax.scan(lambda s, x: (step(s, x)[0], None), state, xs))(
        state, batches
    )[0]


def assert_each_close(state, **expected):
    for name, value in expected.items():
        np.testing.assert_allclose(state[name], value, rtol=2e-7, err_msg=name)


def drifting(steps):
    """Features that drift from 0 to 100, sit at a huge mean, and shrink a thousandfold."""
    time = np.linspace(0, 1, steps)[:, None, None]
    centre = time * [100, 10, 0] + [0, 1e6, 1]
    return (centre + normal(1, (steps, 2, 3)) * 1000.0 ** (time * [0, 0, -1])).astype("float32")


@pytest.mark.parametrize(("steps", "count"), [(1000, 1e10), (1_000_000, 0), (1_000_000, 1e10)])
def test_a_long_drifting_stream(pure, steps, count):
    data, (state, step) = drifting(steps), pure(X)
    mean, var = np.array([-50, 1e6, 2]), np.array([0.25, 4, 1])
    restored = {"mean": mean, "var": var, "count": np.full(3, count)}
    state = after_stream(step, state | jax.tree.map(np.float32, restored), data)
    wide = data.astype("float64").reshape(-1, 3)
    total = count + len(wide)
    right_mean = (count * mean + wide.sum(0)) / total
    squares = count * (var + (mean - right_mean) ** 2) + ((wide - right_mean) ** 2).sum(0)
    assert_each_close(state, mean=right_mean, var=squares / total, count=total)
    # At a count of 1e10, a mean that had stalled could pass the test above.
    moved = np.float64(state["mean"]) + np.float64(state["mean_remainder"]) - mean
    np.testing.assert_allclose(moved[::2], (right_mean - mean)[::2], rtol=1e-4)
    assert (np.float64(state["count"]) + np.float64(state["count_remainder"]) == total).all()


@pytest.mark.parametrize("mapping", ["shard_map", "vmap", "explicit mesh"])
def test_four_devices_with_unequal_masks(pure, mapping):
    data = 1e3 + normal(2, (20, 4, 8, 3)) + np.arange(4, dtype="float32")[:, None, None]
    masks = np.random.default_rng(3).random(data.shape) < np.array([0, 0.1, 0.6, 1])[:, None, None]
    state, step = pure(X, axis_name=None if mapping == "explicit mesh" else "data")

    def run(state, data, masks):
        return jax.lax.scan(lambda state, pair: step(state, *pair), state, (data, masks))

    kind = jax.sharding.AxisType.Explicit
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",), axis_types=(kind,))
    split = jax.P(None, "data")
    padded = np.where(masks, data, np.nan)
    if mapping == "vmap":
        state, y = jax.vmap(run, (None, 1, 1), (None, 1), "data")(state, padded, masks)
    else:
        if mapping == "shard_map":
            run = jax.shard_map(run, in_specs=(jax.P(), split, split), out_specs=(jax.P(), split))
        with jax.set_mesh(mesh):
            state, y = jax.jit(run)(jax.device_get(state), *jax.device_put((padded, masks), split))
    wide, axes = data.astype("float64"), (0, 1, 2)
    mean, var = wide.mean(axes, where=masks), wide.var(axes, where=masks)
    assert_each_close(state, mean=mean, var=var, count=masks.sum(axes))
    assert_close(np.asarray(y)[-1], np.where(masks, (wide - mean) / np.sqrt(var), 0)[-1])


@pytest.mark.parametrize("axis", [-1, 1, (1, 2), ()], ids=str)
def test_outputs_in_training_and_in_evaluation(build, axis):
    features = np.arange(3)[list(np.ravel(axis).astype(int))]
    width = int(np.prod(np.array(X.shape)[features]))
    options = {"axis": axis, "epsilon": 0.5, "clip": 1.5, "use_running_average": None}
    layer, far = build("RunningNorm", X, True, width=width, **options), X + 1e5
    layer(far[:2], False)
    wide, others = far.astype("float64"), tuple({0, 1, 2} - {*features})
    y = (wide - wide.mean(others, keepdims=True)) / np.sqrt(wide.var(others, keepdims=True) + 0.5)
    assert_close(layer(far[2:], False), y.clip(-1.5, 1.5)[2:])
    before = layer.state()
    assert_close(layer(far, True), y.clip(-1.5, 1.5))
    chex.assert_trees_all_equal(layer.state(), before)


def test_single_observations_of_integers(pure):
    data = np.random.default_rng(0).integers(256, size=(50, 3), dtype="uint8")
    data[:, 0] = 7
    state, step = pure(data[0], epsilon=0.0)
    state = after_stream(step, state, data)
    assert_each_close(state, mean=data.mean(0), var=data.var(0))
    y = step(state, data[0])[1]
    assert (y.dtype, y[0]) == ("float32", 0)


def test_a_bad_batch_is_left_out_of_its_feature(pure):
    state, step = pure(X)
    bad = X.copy()
    bad[0, 0, :2] = np.nan, 1e30
    state = after_stream(step, state, np.stack([bad, X, bad]))
    wide = X.astype("float64")
    assert_each_close(state, mean=wide.mean((0, 1)), var=wide.var((0, 1)), count=[30, 30, 90])


def test_a_count_that_is_reset_starts_afresh(pure):
    state, step = pure(X)
    state, _ = step(state | {"count": np.full(3, 1e10, "float32")}, X + 5)
    assert state["count_remainder"].all()
    state, _ = step(state | {"count": np.zeros(3, "float32")}, X)
    assert_each_close(state, mean=X.astype("float64").mean((0, 1)), count=30)


def test_narrow_statistics_widen_and_no_gradient_passes_through_them(build):
    layer = build("RunningNorm", X, use_running_average=False)
    layer.cast("bfloat16")
    dx = layer.grad(jnp.sum, X)[1]
    assert_close(dx, np.broadcast_to(1 / X.astype("float64").std((0, 1)), X.shape))
    layer(X)
    assert {value.dtype.name for value in layer.state().values()} == {"float32"}


def test_nnx_modes_and_the_layer_as_a_carry():
    def step(layer, x):
        layer(x)
        return layer

    layer = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
        jaxnorm.nnx.RunningNorm(3), X
    )
    nnx.view(layer, use_running_average=True)(X)
    layer.eval()
    layer(X)
    np.testing.assert_array_equal(layer.count[...], 30)


def test_the_tools_for_batch_norm_leave_it_alone():
    model = nn.Sequential([jaxnorm.RunningNorm(True), nn.BatchNorm(True, use_bias=False)])
    variables = model.init(jax.random.key(0), X)
    state = {f"layers_1.{name}": np.ones(3) for name in ("weight", "running_mean", "running_var")}
    after = jaxnorm.recalibrate(model, jaxnorm.load_torch(variables, state), [X], progress=False)
    chex.assert_trees_all_equal(*(tree["batch_stats"]["layers_0"] for tree in (after, variables)))


@pytest.mark.parametrize(
    ("options", "x", "complaint"),
    [
        ({"clip": -1.0}, X, "clip must be finite and not negative"),
        ({"axis_name": "data"}, X, "axis_name='data' is not bound"),
        ({}, X[..., :1], "x of shape .6, 5, 1. has"),
        ({}, X * 1j, "x must be real"),
    ],
)
def test_a_mistake_is_named(build, options, x, complaint):
    with pytest.raises(ValueError, match=f"RunningNorm: .*{complaint}"):
        build("RunningNorm", X, use_running_average=False, **options)(x)
