"""Recalibration, against float64 statistics of the joined data."""

import collections
import functools

import chex
import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

KEY = jax.random.key(0)
BATCHES = [seed + (1 + seed) * normal(seed, (size, 4)) for seed, size in enumerate((6, 3, 6))]
JOINED = np.concatenate(BATCHES).astype("float64")
X = BATCHES[0]


def assert_pooled(stored, data, ddof=0):
    assert_close((stored["mean"], stored["var"]), (data.mean(0), data.var(0, ddof=ddof)))


def normalized(x):
    x = np.asarray(x, "float64")
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def masked(model, batch):
    return model(batch["x"], mask=batch["mask"])


def test_unequal_masked_batches_at_a_large_mean(build):
    sizes = [700, 1, 33, 0, 700, 33, 33]
    batches = [
        {"x": 1e5 + seed + normal(seed, (size, 4)), "mask": normal(9 + seed, (size, 1)) > -1}
        for seed, size in enumerate(sizes)
    ]
    batches[2]["mask"][:] = False
    for batch in batches:
        batch["x"][~batch["mask"][:, 0]] = np.nan
    options = {"virtual_batch_size": 2, "renorm_limits": (2, 2), "axis_name": "unbound"}
    layer = build("BatchNorm", X, use_running_average=True, **options)
    layer["var"] = jnp.full(4, np.nan)
    layer.recalibrate(iter(batches), masked)
    assert_pooled(
        layer, np.concatenate([b["x"][b["mask"][:, 0]] for b in batches]).astype("float64")
    )
    assert layer.names() == {"scale", "bias", "mean", "var"}


def test_a_long_stream_through_one_buffer_is_traced_once(build):
    data, buffer, traces = 50 + normal(0, (1001, 3, 4)), np.empty((3, 4), "float32"), []

    def stream():
        for batch in data:
            buffer[:] = batch
            yield collections.UserDict(x=buffer, file=f"{batch.sum()}.png")

    layer = build("BatchNorm", X, False, unbiased_variance=True, debias=True)
    layer.recalibrate(stream(), lambda model, batch: traces.append(model(batch["x"]).shape))
    assert_pooled(layer, data.reshape(-1, 4).astype("float64"), ddof=1)
    np.testing.assert_array_equal(layer["count"], [1001] * 4)
    assert len(traces) == 1


def test_bad_empty_and_single_value_channels(build):
    layer, spoiled = build("BatchNorm", X, False), X.copy()
    spoiled[0, 0] = np.inf
    mask = np.ones(X.shape, bool)
    mask[:, 1], mask[1:, 2] = False, False
    batches = [{"x": spoiled, "mask": mask}, {"x": BATCHES[2], "mask": mask & mask[1]}]
    with pytest.warns(UserWarning, match=r"not finite at \(model\)"):
        layer.recalibrate(batches, masked)
    both = np.concatenate([X, BATCHES[2]])[:, 3]
    assert_close(layer["mean"], np.array([BATCHES[2][:, 0].mean(), 0, X[0, 2], both.mean()]))
    assert_close(layer["var"], np.array([BATCHES[2][:, 0].var(), 1, 1, both.var()]))


def test_two_feature_axes_and_a_convolution(build):
    x = normal(0, (5, 2, 4))
    layer = build("BatchNorm", x, False, width=8, axis=(1, 2))
    layer.recalibrate([x])
    assert_close(layer["var"].ravel(), x.var(0).ravel())
    layer = build("ConvBatchNorm", x, arguments=(3, 1), use_running_average=True)
    layer["var"] = jnp.full(3, 9.0)
    layer.recalibrate([x])
    assert_pooled(layer, x.reshape(-1, 4).astype("float64") @ np.asarray(layer["kernel"][0]))


def check_network(stored):
    """The statistics of the networks below, layer by layer."""
    outputs = [normalized(x) for x in BATCHES]
    assert_pooled(stored["twice"], np.concatenate([JOINED, *(np.exp(y) for y in outputs)]))
    np.testing.assert_array_equal(stored["frozen"]["var"], np.ones(4))
    inputs = [(x.astype("float64") / np.sqrt(1 + 1e-5)) for x in BATCHES]
    for depth in range(2):
        assert_pooled({k: v[depth] for k, v in stored["scanned"].items()}, np.concatenate(inputs))
        assert_pooled({k: v[depth] for k, v in stored["mapped"].items()}, JOINED * (1 + depth))
        inputs = [np.exp(normalized(x)) for x in inputs]
    assert_pooled(stored["carried"], np.concatenate([JOINED, 2 * JOINED]))


def test_a_linen_network_on_flaxs_layers():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dropout(0.5, deterministic=not train)(x)
            norm = functools.partial(nn.BatchNorm, not train)
            twice = norm(name="twice")
            twice(jnp.exp(twice(x)))
            y = jaxnorm.BatchNorm(frozen=True, name="frozen")(x)
            stacked = {"variable_axes": {True: 0}, "split_rngs": {"params": True}}
            body = nn.remat(lambda layer, y, _: (jnp.exp(layer(y)), None))
            nn.scan(body, length=2, **stacked)(norm(name="scanned"), y, None)
            pair = jnp.stack([x, 2 * x])
            nn.vmap(lambda layer, x: layer(x), **stacked)(norm(name="mapped"), pair)
            carried = norm(name="carried")
            if self.is_initializing():
                return carried(x)
            shared = {"variable_broadcast": "params", "variable_carry": "batch_stats"}
            return nn.scan(lambda layer, _, x: (None, layer(x)), **shared)(carried, None, pair)

    before = flax.core.freeze(jax.jit(lambda: Network().init(KEY, X, False))())
    after = jaxnorm.recalibrate(
        Network(), before, BATCHES, lambda model, x: model(x, False), progress=False
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    assert not before["batch_stats"]["twice"]["mean"].any()
    check_network(after["batch_stats"])


def test_an_nnx_network_on_flaxs_layers():
    class Network(nnx.Module):
        def __init__(self):
            def norm(_=None):
                return nnx.BatchNorm(4, rngs=nnx.Rngs(0))

            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            self.twice, self.carried = norm(), norm()
            self.frozen = jaxnorm.nnx.BatchNorm(4, frozen=True, rngs=nnx.Rngs(0))
            self.scanned, self.mapped = (nnx.vmap(norm)(jnp.arange(2)) for _ in range(2))

        def __call__(self, x):
            x = self.dropout(x)
            self.twice(jnp.exp(self.twice(x)))
            body = nnx.remat(lambda y, layer: jnp.exp(layer(y)))
            nnx.scan(body, out_axes=nnx.Carry)(self.frozen(x), self.scanned)
            pair = jnp.stack([x, 2 * x])
            nnx.vmap(lambda layer, x: layer(x))(self.mapped, pair)
            nnx.scan(lambda layer, x: (layer, layer(x)))(self.carried, pair)

    model = Network()
    graph, variable = nnx.graphdef(model), model.twice.mean
    jaxnorm.nnx.recalibrate(model, BATCHES, progress=False)
    assert nnx.graphdef(model) == graph
    assert model.twice.mean is variable
    check_network(nnx.to_pure_dict(nnx.state(model)))


def test_each_batch_gets_its_own_random_numbers(api):
    if api == "linen":
        model = nn.Sequential([nn.Dropout(0.5, deterministic=False), nn.BatchNorm(True)])
        variables = model.init(KEY, X)
        after = jaxnorm.recalibrate(model, variables, [np.ones((2, 4))] * 40, rngs=KEY)
        mean = after["batch_stats"]["layers_1"]["mean"]
    else:
        model = nnx.Sequential(
            nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        )
        jaxnorm.nnx.recalibrate(
            model,
            [np.ones((2, 4))] * 40,
            lambda m, x: m.layers[1](m.layers[0](x, deterministic=False)),
        )
        mean = model.layers[1].mean[...]
        assert model.layers[0].rngs.count[...] == 0
    # One mask for all batches would give means of 0, 1 or 2.
    assert np.all(abs(mean - 1) < 0.4)
    assert np.any(abs(mean - 1) > 0.01)


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_batches_sharded_across_devices(axis_name, on_cpu):
    layer = jaxnorm.BatchNorm(True, axis_name=axis_name, axis_index_groups=[[0], [1]])
    batches = BATCHES[::2]

    def mapped(model, x):
        module, variables = model.unbind()
        apply = functools.partial(module.apply, mutable="batch_stats")
        _, updates = jax.shard_map(apply, out_specs=(jax.P("data"), jax.P()))(variables, x)
        for name, value in updates["batch_stats"].items():
            model.put_variable("batch_stats", name, value)

    kinds = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))):
        before = jax.device_put(layer.init(KEY, X), jax.P(None if axis_name else "model"))
        calls = [mapped] if axis_name else []
        after = jaxnorm.recalibrate(layer, before, jax.device_put(batches, jax.P("data")), *calls)
    assert_pooled(after["batch_stats"], np.concatenate(batches).astype("float64"))
    assert after["batch_stats"]["var"].sharding == before["batch_stats"]["var"].sharding


def test_the_batches_do_not_move_the_statistics(on_cpu):
    layer = nn.BatchNorm(True)
    after = jaxnorm.recalibrate(
        layer, layer.init(KEY, X), [jax.device_put(X, jax.devices("cpu")[1])]
    )
    assert not after["batch_stats"]["mean"].committed


def test_it_adds_the_count_that_an_old_checkpoint_lacks():
    variables = jax.tree.map(np.float64, nn.BatchNorm(True).init(KEY, X))
    after = jaxnorm.recalibrate(jaxnorm.BatchNorm(debias=True), variables, [X, X])
    np.testing.assert_array_equal(after["batch_stats"]["count"], [2] * 4)


def failing():
    yield X
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("batches", "call", "complaint"),
    [
        (failing, (), "the disk is gone"),
        (lambda: iter(()), (), "recalibrate: batches is empty"),
        (lambda: 3, (), "must be an iterable"),
        (lambda: {"x": X}, (), r"pass \[batch\]"),
        (lambda: [X, X[:, :3]], (), "shape"),
        (lambda: [(X, X[0])], (), "recalibrate: BatchNorm: x must be an array"),
        (lambda: [{"x": X}], (), r"call=lambda model, batch"),
        (lambda: [(X, "a")], (lambda model, b: b[1] == "a",), "neither an array nor a number"),
        (lambda: [X], (lambda model, x: model(x, update_stats=False),), "no batch was measured"),
    ],
)
def test_a_failure_changes_nothing(build, batches, call, complaint):
    layer = build("BatchNorm", X, use_running_average=False)
    before = layer.state()
    with pytest.raises(Exception, match=complaint):
        layer.recalibrate(batches(), *call)
    chex.assert_trees_all_equal(layer.state(), before)


@pytest.mark.parametrize(
    ("batch", "part"),
    [((X, X[:, 0]), 0), ([X, X[:, 0]], 0), ((X, -X), 0), ({"image": X, "label": X[:, 0]}, "image")],
    ids=["tuple", "list", "targets of the same shape", "dict"],
)
def test_a_batch_with_targets_is_answered_with_the_call_that_works(api, batch, part, lenient):
    if api == "linen":
        model = nn.Sequential([nn.BatchNorm(True), nn.Dense(2)])
        library, held = jaxnorm, (model, model.init(KEY, X))
    else:
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Conv(4, 4, 1, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
        library, held = jaxnorm.nnx, (model,)
    advice = f"call=lambda model, batch: model(batch[{part!r}])"
    for function, data in ((library.recalibrate, [batch]), (library.diagnose, batch)):
        with pytest.raises(TypeError) as caught:
            function(*held, data)
        assert advice in str(caught.value)
    found = library.diagnose(*held, batch, call=lambda model, batch: model(batch[part])).layers
    assert list(found) == ["layers_0" if api == "linen" else "layers/1"]


def test_a_model_that_takes_a_tuple_is_given_it():
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return nn.BatchNorm(True, name="norm")(batch[0], mask=batch[1])

    batch = X, np.arange(6)[:, None] < 4
    after = jaxnorm.recalibrate(Masked(), Masked().init(KEY, batch), [batch], progress=False)
    assert_pooled(after["batch_stats"]["norm"], X[:4].astype("float64"))


def test_layers_that_cannot_be_measured_are_named():
    class Own(nn.BatchNorm):
        def __call__(self, x):
            return super().__call__(x, True)

    model = nn.Sequential([nn.BatchNorm(True), Own()])
    variables = model.init(KEY, X)
    with pytest.warns(UserWarning, match="left out: no batch was measured by layers_1"):
        after = jaxnorm.recalibrate(model, variables, [X])
    chex.assert_trees_all_equal(*(v["batch_stats"]["layers_1"] for v in (after, variables)))
    with pytest.raises(ValueError, match="no batch_stats"):
        jaxnorm.recalibrate(model, variables["params"], [X])
    with pytest.raises(TypeError, match="linen module and its variables"):
        jaxnorm.diagnose(model, X, X)


def test_misuse_in_linen():
    model = nn.Sequential([nn.BatchNorm(True), nn.BatchNorm(True)])
    variables = model.init(KEY, X)
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(lambda: jaxnorm.recalibrate(model, variables, [X]))
    with pytest.warns(UserWarning, match="gave layers_0 one value per channel"):
        jaxnorm.recalibrate(model, variables, X)
    del variables["batch_stats"]["layers_1"]
    with pytest.raises(ValueError, match="no entry for layers_1"):
        jaxnorm.recalibrate(model, variables, [X])


def test_linen_layers_in_an_nnx_model_are_named(lenient):
    bridged = nnx.bridge.ToNNX(nn.BatchNorm(True), rngs=nnx.Rngs(0)).lazy_init(X)
    model = nnx.Sequential(nnx.BatchNorm(X.shape[-1], rngs=nnx.Rngs(0)), bridged)
    with pytest.warns(UserWarning, match="linen layers in layers/1 are left out"):
        jaxnorm.nnx.recalibrate(model, [X])
    assert_close(model.layers[0].var[...], X.var(0))


def test_doing_nothing_warns(build):
    with pytest.warns(UserWarning, match="Every batch norm is frozen"):
        build("BatchNorm", X, frozen=True).recalibrate([X])
    with pytest.warns(UserWarning, match=r"empty or masked out at \(model\)"):
        build("BatchNorm", X, False).recalibrate([X[:0]])


def test_a_subclass_of_ours_and_other_state():
    class Counting(jaxnorm.BatchNorm):
        @nn.compact
        def __call__(self, x):
            self.variable("counters", "calls", lambda: 0).value += 1
            return super().__call__(x, True)

    after = jaxnorm.recalibrate(Counting(), Counting().init(KEY, X), BATCHES)
    assert_pooled(after["batch_stats"], JOINED)
    assert after["counters"]["calls"] == 1


def test_the_progress_bar(build, capsys):
    build("BatchNorm", X, False).recalibrate([X, X])
    assert "2/2" in capsys.readouterr().err
    build("BatchNorm", X, False).recalibrate([X, X], progress=False)
    assert not capsys.readouterr().err
