"""Running statistics that are free of their initial values: `debias` and `momentum=None`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, in_float64, normal

KEY = jax.random.key(0)
BATCHES = [3 * step + (1 + step) * normal(step, (6, 4)) for step in range(5)]


def average(values, momentum):
    weights = (1.0 if momentum is None else momentum) ** np.arange(len(values))[::-1]
    return np.average(np.array(values, "float64"), 0, weights)


@pytest.mark.parametrize("momentum", [None, 0.0, 0.9, 0.99999, 1.0])
def test_the_statistics_are_a_weighted_average_of_the_batches_alone(build, momentum):
    options = {"momentum": momentum, "debias": momentum is not None}
    layer = build("BatchNorm", BATCHES[0], use_running_average=False, **options)
    for steps, x in enumerate(BATCHES, 1):
        layer(x)
        assert_close(layer["mean"], average([x.mean(0) for x in BATCHES[:steps]], momentum))
        assert_close(layer["var"], average([x.var(0) for x in BATCHES[:steps]], momentum))
        chex.assert_trees_all_equal(layer["count"], jnp.full(4, steps, "float32"), strict=True)


def test_the_cumulative_average_is_pytorchs(build):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.BatchNorm1d(4, momentum=None)
    options = {"momentum": None, "unbiased_variance": True}
    layer = build("BatchNorm", BATCHES[0], use_running_average=False, **options)
    for x in BATCHES:
        layer(x), theirs(torch.tensor(x))
    assert_close(layer["mean"], theirs.running_mean.numpy())
    assert_close(layer["var"], theirs.running_var.numpy())


def test_the_count_exists_only_where_it_is_needed(build):
    x = BATCHES[0]
    assert "count" not in build("BatchNorm", x, use_running_average=False).names()
    assert "count" not in build("BatchNorm", x, momentum=None, track_running_stats=False).names()


def test_channels_count_only_the_batches_that_they_use(build):
    layer = build("BatchNorm", np.ones((2, 5)), use_running_average=False, momentum=None)
    # Sound, infinite, empty, a single value first, and a single value later.
    x = np.array([[1, np.inf, 5, 3, 1], [5, 1, 7, 9, 5]], "float32")
    layer(x, mask=np.array([[1, 1, 0, 1, 1], [1, 1, 0, 0, 1]]))
    np.testing.assert_array_equal(layer["mean"], [3, 0, 0, 3, 3])
    np.testing.assert_array_equal(layer["var"], [4, 1, 1, 1, 4])
    x = np.array([[2] * 5, [8] * 5], "float32")
    layer(x, mask=np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]]))
    np.testing.assert_array_equal(layer["mean"], [4, 5, 5, 5, 2.5])
    np.testing.assert_array_equal(layer["var"], [6.5, 9, 9, 9, 4])
    np.testing.assert_array_equal(layer["count"], [2, 1, 1, 1, 2])


def test_a_linen_checkpoint_without_a_count_evaluates_and_is_not_overwritten():
    x, layer = BATCHES[1], jaxnorm.BatchNorm(debias=True)
    variables = jaxnorm.BatchNorm().init(KEY, x, False)
    assert_close(layer.apply(variables, x, True), x / np.sqrt(1 + 1e-5))
    with pytest.raises(ValueError, match=r"BatchNorm.*`count`.*jnp.full\(\(4,\)"):
        layer.apply(variables, x, False, mutable="batch_stats")
    variables["batch_stats"]["count"] = jnp.full((4,), 1e4)
    _, updates = layer.apply(variables, x, False, mutable="batch_stats")
    assert_close(updates["batch_stats"]["var"], 0.99 + 0.01 * x.var(0))


def test_an_nnx_option_set_after_construction_asks_for_its_count():
    layer = jaxnorm.nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    layer.momentum = None
    with pytest.raises(ValueError, match=r"BatchNorm.*`count`"):
        layer(BATCHES[1])
    layer.count = nnx.BatchStat(jnp.zeros(4))
    layer(BATCHES[1])
    assert_close(layer.mean[...], BATCHES[1].mean(0))


@pytest.mark.parametrize("debias", [True, False], ids=["debias", "cumulative"])
def test_linens_averages_to_second_order(debias):
    def ours(batches, momentum):
        layer = jaxnorm.BatchNorm(False, momentum=momentum if debias else None, debias=debias)

        def step(variables, x):
            return variables | layer.apply(variables, x, mutable="batch_stats")[1], None

        stored = jax.lax.scan(step, layer.init(KEY, batches[0]), batches)[0]["batch_stats"]
        return jnp.sum(stored["mean"] * stored["var"])

    def reference(batches, momentum):
        weights = (momentum if debias else 1.0) ** jnp.arange(4.0, -1, -1)[:, None]
        mean, var = (
            (weights * s).sum(0) / weights.sum() for s in (batches.mean(1), batches.var(1))
        )
        return jnp.sum(mean * var)

    def derivatives(function):
        return jax.jit(lambda *args: jax.jvp(jax.grad(function, (0, 1)), args, args))

    args = np.stack(BATCHES), np.float32(0.7)
    assert_close(derivatives(ours)(*args), in_float64(derivatives(reference), *args), 1e-5)


@pytest.mark.parametrize(("debias", "lowest", "highest"), [(False, 0.4, 0.6), (True, 1, 1)])
def test_a_toy_classifier_at_step_100(debias, lowest, highest):
    labels = np.arange(100 * 64).reshape(100, 64, 1) % 2 * 2 - np.float32(1)
    batches = 10 + labels + normal(0, labels.shape) / 10
    layer = jaxnorm.BatchNorm(momentum=0.99, debias=debias)

    def step(variables, batch):
        def loss(params):
            y, stored = layer.apply(
                variables | {"params": params}, batch[0], False, mutable="batch_stats"
            )
            return jax.nn.softplus(-y * batch[1]).mean(), (stored, y)

        slopes, (stored, y) = jax.grad(loss, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda p, slope: p - 0.1 * slope, variables["params"], slopes)
        return stored | {"params": params}, y

    variables, ys = jax.lax.scan(step, layer.init(KEY, batches[0], False), (batches, labels))
    assert (np.sign(ys[-1]) == labels[-1]).all()
    accuracy = np.mean(np.sign(layer.apply(variables, batches[-1], True)) == labels[-1])
    assert lowest <= accuracy <= highest
