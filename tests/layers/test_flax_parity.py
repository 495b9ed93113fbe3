"""Seeded random configurations against Flax and float64, and checkpoints in both directions."""

import dataclasses
import inspect

import chex
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers import modules
from tests.helpers.support import assert_close, in_float64, normal, textbook, with_gradients

NAMES = ["BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"]
RANDOM = nn.initializers.normal(1.0)

pytestmark = pytest.mark.usefixtures("lenient")


def _subset(random, choices):
    return tuple(
        sorted(random.choice(choices, random.integers(1, len(choices) + 1), replace=False).tolist())
    )


def _draw(seed):
    """A layer that Flax gets right, its input, and its number of features."""
    random, name = np.random.default_rng(seed), NAMES[seed % 5]
    rank = int(random.integers(3, 5))
    shape = (*random.integers(4, 8, rank - 1).tolist(), 12)
    options = {
        "epsilon": float(random.choice([1e-5, 1e-2])),
        "scale_init": RANDOM,
        "use_scale": bool(random.integers(4)),
    }
    if name != "RMSNorm":
        options |= {"bias_init": RANDOM, "use_bias": bool(random.integers(4))}
    features = (rank - 1,)
    if name == "BatchNorm":
        features = (int(random.integers(rank)),)
        options |= {
            "axis": features[0],
            "momentum": 0.7,
            "use_running_average": not random.integers(3),
        }
    elif name == "GroupNorm":
        options["num_groups"] = int(random.choice([1, 2, 3]))
    elif name == "InstanceNorm":
        features = options["feature_axes"] = (int(random.integers(1, rank)),)
    else:
        features = options["feature_axes"] = _subset(random, range(rank))
        options["reduction_axes"] = tuple(sorted({*_subset(random, range(rank)), rank - 1}))
    x = (normal(seed, shape) * 4).astype(
        jnp.dtype(random.choice(["float32", "float32", "bfloat16", "float16"]))
    )
    mask = random.random(shape) > 0.15 if random.integers(2) else None
    return name, x, mask, options | {"width": int(np.prod([shape[axis] for axis in features]))}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.usefixtures("unoptimized")
def test_random_layers_agree_with_flax(api, seed):
    name, x, mask, options = _draw(seed)
    ours = modules.builder(api, jaxnorm)(name, x, **options)
    theirs = modules.builder(api, nn if api == "linen" else flax)(name, x, **options)
    chex.assert_trees_all_equal(ours.state(), theirs.state(), strict=True)
    weights = normal(99, x.shape)

    def run(layer):
        gradients = layer.grad(lambda y: jnp.sum(y * weights), x, mask=mask)
        return gradients, layer(x, mask=mask), layer.state()

    found, expected = run(ours), run(theirs)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_close(one, other, max(2e-5, 4 * float(jnp.finfo(one.dtype).eps)))


@pytest.mark.parametrize("seed", range(24))
def test_random_axes_on_hard_data_agree_with_float64(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.choice([1, 5, 7, 18, 33], random.integers(1, 5)).tolist())
    shape = (*shape[:-1], 35) if np.prod(shape) < 30 else shape
    axes = tuple(sorted({*_subset(random, range(len(shape))), int(np.argmax(shape))}))
    part = lambda: tuple(size if random.integers(2) else 1 for size in shape)  # noqa: E731
    offset, spread = [(1e5, 1), (0, 2e23), (-1e24, 1e20), (0, 1)][seed % 4]
    x = normal(seed, shape) * np.float32(spread) + np.float32(offset)
    arrays = {"x": x, "scale": 1 + normal(1, part()) / 4, "bias": normal(2, part())}
    mask = random.random(shape) > 0.1 if seed % 3 == 0 else None
    function, dy = jaxnorm.layer_norm if seed % 5 else jaxnorm.rms_norm, normal(3, shape)

    def reference(**arrays):
        return textbook(**arrays, axes=axes, mask=mask, centered=seed % 5 > 0)

    ours = lambda **arrays: function(**arrays, reduction_axes=axes, mask=mask)  # noqa: E731
    found = jax.jit(with_gradients, static_argnums=0)(ours, arrays, dy)
    expected = in_float64(jax.jit(lambda *args: with_gradients(reference, *args)), arrays, dy)
    assert_close((found["y"], found["x"]), (expected["y"], expected["x"]))
    # A parameter may have a single entry, whose terms can cancel by chance.
    for name in ("scale", "bias"):
        typical = np.sqrt(x.size / expected[name].size)
        assert np.abs(found[name] - expected[name]).max() <= 1e-6 * max(
            typical, np.abs(expected[name]).max()
        )


@pytest.mark.parametrize("name", [*NAMES, "WeightNorm", "SpectralNorm"])
def test_linen_classes_take_flaxs_arguments_in_flaxs_order(name):
    ours, theirs = getattr(jaxnorm, name), getattr(nn, name)
    assert issubclass(ours, theirs)
    assert ours.__name__ == name
    mine, flaxs = (
        {
            field.name: field
            for field in dataclasses.fields(kind)
            if field.name not in ("parent", "name")
        }
        for kind in (ours, theirs)
    )
    assert [name for name in inspect.signature(ours).parameters if name in mine][
        : len(flaxs)
    ] == list(flaxs)
    assert all(mine[name].default == field.default for name, field in flaxs.items())


def test_tabulate_has_flaxs_rows():
    x = normal(0, (4, 6, 8))
    ours, theirs = (
        nn.Sequential([m.BatchNorm(False), m.LayerNorm(), m.GroupNorm(2)]).tabulate(
            jax.random.key(0), x
        )
        for m in (jaxnorm, nn)
    )
    assert ours == theirs


def test_complex_input_makes_the_running_mean_complex():
    x = (normal(0, (6, 4)) + 1j * normal(1, (6, 4))).astype("complex64")
    ours, theirs = (
        modules.Linen(m, "BatchNorm", x, use_running_average=False) for m in (jaxnorm, nn)
    )
    for _ in range(2):
        found, expected = ((layer(x), layer.state()) for layer in (ours, theirs))
        chex.assert_trees_all_equal_dtypes(found, expected)
        assert_close(found, expected, 1e-5)
    assert_close(
        *(
            layer.module.clone(use_running_average=True).apply(layer.variables, x)
            for layer in (ours, theirs)
        ),
        1e-5,
    )


def test_gradients_flow_through_linens_running_statistics_only():
    x = normal(0, (6, 4))

    def through(api, library):
        def updated(x):
            layer = modules.builder(api, library)("BatchNorm", x, use_running_average=False)
            layer(x)
            return jnp.sum(layer["mean"] + layer["var"])

        return jax.grad(updated)(x)

    assert_close(through("linen", jaxnorm), through("linen", nn), 1e-5)
    assert not through("nnx", jaxnorm).any()


def test_linen_uses_no_collective_during_init_and_keeps_partitioning():
    init = nn.with_partitioning(nn.initializers.ones, ("model",))
    variables = jaxnorm.BatchNorm(False, axis_name="unbound", scale_init=init).init(
        jax.random.key(0), normal(0, (3, 4))
    )
    assert variables["params"]["scale"].names == ("model",)
    assert not variables["batch_stats"]["mean"].any()


def test_nnx_modes_and_hooks():
    x, seen = normal(0, (6, 4)), []

    def hook(arrays, dtype):
        seen.append(len(arrays))
        return tuple(array * 2 if index == 3 else array for index, array in enumerate(arrays))

    layer = jaxnorm.nnx.BatchNorm(4, epsilon=0.0, promote_dtype=hook, rngs=nnx.Rngs(0))
    assert isinstance(layer, nnx.BatchNorm)
    assert_close(nnx.view(layer, use_running_average=True)(x), 2 * x)
    layer.eval()
    assert_close(layer(x, use_running_average=False), 2 * jaxnorm.batch_norm(x, epsilon=0.0)[0])
    assert seen == [5, 5]
    with pytest.raises(ValueError, match=r"BatchNorm: num_features=4, but x of shape \(6, 3\)"):
        layer(x[:, :3])


def _linen_model(m):
    def network(x):
        x = m.SpectralNorm(nn.Dense(8))(m.WeightNorm(nn.Dense(8))(x), update_stats=False)
        for layer in (
            m.BatchNorm(True),
            m.LayerNorm(),
            m.RMSNorm(),
            m.GroupNorm(2),
            m.InstanceNorm(),
        ):
            x = jnp.sin(layer(x))
        return x

    return type("Network", (nn.Module,), {"__call__": nn.compact(lambda self, x: network(x))})()


def _nnx_model(m):
    rngs, linear = nnx.Rngs(0), lambda: nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    layers = [m.BatchNorm(8, rngs=rngs), m.LayerNorm(8, rngs=rngs), m.RMSNorm(8, rngs=rngs)]
    layers += [
        m.GroupNorm(8, 2, rngs=rngs),
        m.InstanceNorm(8, rngs=rngs),
        m.SpectralNorm(linear(), rngs=rngs),
    ]
    if isinstance(nnx.WeightNorm(linear(), rngs=rngs).scales["kernel",], nnx.Param):
        layers.append(m.WeightNorm(linear(), rngs=rngs))
    model = nnx.Sequential(*layers)
    model.eval()
    return model


@pytest.mark.parametrize("direction", [1, -1], ids=["into ours", "into Flax's"])
@pytest.mark.filterwarnings("ignore")
def test_orbax_checkpoints(api, direction, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    x = normal(0, (3, 6, 8))
    if api == "linen":
        source, target = map(_linen_model, (nn, jaxnorm)[::direction])
        state, blank = (model.init(jax.random.key(0), x) for model in (source, target))
        apply = lambda model, state: model.apply(state, x)  # noqa: E731
    else:
        source, target = (_nnx_model(m) for m in (nnx, jaxnorm.nnx)[::direction])
        state, blank = nnx.state(source), nnx.state(target)
        apply = lambda model, state: nnx.merge(nnx.graphdef(model), state, copy=True)(x)  # noqa: E731
    state = jax.tree.map(lambda leaf: leaf + np.abs(normal(1, leaf.shape)) / 4, state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", blank)
    chex.assert_trees_all_equal(restored, state)
    assert_close(apply(target, restored), apply(source, state), 1e-4)
