"""BatchNorm's options for a whole model, through `intercept` and `convert`."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("lenient")
X = 3 + 2 * normal(0, (8, 4))
WIDE = X.astype("float64")
BY_THE_BATCH = (WIDE - WIDE.mean(0)) / np.sqrt(WIDE.var(0) + 1e-5)
BY_THE_INITIAL = WIDE / np.sqrt(1 + 1e-5)


@pytest.fixture(params=["flax", "jaxnorm"])
def library(request, api):
    if api == "linen":
        return nn if request.param == "flax" else jaxnorm
    return nnx if request.param == "flax" else jaxnorm.nnx


def call(kind, x, evaluate, **options):
    """A new layer's output under these options, and its statistics afterwards."""
    if issubclass(kind, nn.Module):
        variables = kind().init(jax.random.key(0), x, True)
        with jaxnorm.intercept(**options):
            y, after = kind().apply(variables, x, evaluate, mutable="batch_stats")
        return y, after["batch_stats"]
    layer = jaxnorm.nnx.convert(kind(4, rngs=nnx.Rngs(0)), **options)
    return layer(x, evaluate), nnx.to_pure_dict(nnx.state(layer, nnx.BatchStat))


@pytest.mark.parametrize("evaluate", [False, True])
def test_one_option_overrides_the_mode(library, evaluate):
    for options, expected in (
        ({"frozen": True}, BY_THE_INITIAL),
        ({"track_running_stats": False}, BY_THE_BATCH),
    ):
        y, statistics = call(library.BatchNorm, X, evaluate, **options)
        assert_close((y, statistics), (expected, {"mean": np.zeros(4), "var": np.ones(4)}))


def test_a_model_syncs_across_devices(library):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",))
    step = functools.partial(call, library.BatchNorm, evaluate=False, axis_name="data", momentum=0)
    specs = {"in_specs": jax.P("data"), "out_specs": (jax.P("data"), jax.P())}
    y, statistics = jax.jit(jax.shard_map(step, mesh=mesh, **specs))(X)
    assert_close((y, statistics), (BY_THE_BATCH, {"mean": WIDE.mean(0), "var": WIDE.var(0)}))


def test_options_are_part_of_the_cache_key_and_nest():
    layer = jaxnorm.ConditionalBatchNorm(1, use_running_average=False)
    variables = layer.init(jax.random.key(0), X, labels := np.zeros(8, int))
    step = jax.jit(lambda x: layer.apply(variables, x, labels, mutable="batch_stats")[0])
    for _ in range(2):
        assert_close(step(X), BY_THE_BATCH)
        with jaxnorm.intercept(frozen=True, renorm_limits=[1, 0]):
            assert_close(step(X), BY_THE_INITIAL)
            with jaxnorm.intercept(epsilon=3.0):
                assert_close(step(X), WIDE / 2)


def test_fold_sees_the_options():
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=False)])
    variables = model.init(jax.random.key(0), X)
    with jaxnorm.intercept(frozen=True, epsilon=3.0):
        folded, new = jaxnorm.fold(model, variables, X)
        assert_close(folded.apply(new, X), X @ variables["params"]["layers_0"]["kernel"] / 2)


def test_convert_adds_the_count_that_an_option_needs():
    _, statistics = call(nnx.BatchNorm, X, False, debias=True)
    assert_close(statistics, {"mean": WIDE.mean(0), "var": WIDE.var(0), "count": np.ones(4)})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"use_running_average": True}, "cannot be set for a whole model.*frozen=True"),
        ({"momentum": np.ones(1)}, "momentum must be a plain Python value"),
        ({"momentum": 2.0}, "momentum must be from 0 to 1"),
        ({"frozen": True, "track_running_stats": False}, "frozen=True asks for running"),
    ],
)
def test_a_bad_option_is_named(library, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        call(library.BatchNorm, X, False, **options)


def test_options_that_miss_a_layer_warn(api):
    theirs = nn if api == "linen" else pytest.importorskip("flax.nnx")
    ours = jaxnorm if api == "linen" else jaxnorm.nnx

    def with_own_call(base):
        return type("Own", (base,), {"__call__": lambda *args: base.__call__(*args)})

    assert_close(call(with_own_call(ours.BatchNorm), X, False, frozen=True)[0], BY_THE_INITIAL)
    with pytest.warns(UserWarning, match="the options do not reach the model"):
        call(with_own_call(theirs.BatchNorm), X, False, frozen=True)
    stateless = type("Stateless", (theirs.Module,), {"__call__": lambda self, x, _: x})
    with pytest.warns(UserWarning, match="no batch norm took the options"):
        if api == "linen":
            jaxnorm.intercept(frozen=True)(stateless().apply)({}, X, False)
        else:
            jaxnorm.nnx.convert([stateless(), theirs.RMSNorm(4, rngs=theirs.Rngs(0))], frozen=True)
