"""Several devices: pooled statistics, and sharded programs. They run on four CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxnorm
from tests.helpers.support import (
    assert_close,
    implementations_in,
    in_float64,
    normal,
    textbook,
    with_gradients,
)

P = jax.P
X, SCALE, BIAS = normal(0, (32, 6, 8)) + 100, normal(1, (8,)), normal(2, (8,))
# Shards of 8, 3, 0 and 1 examples.
MASK = (np.arange(8) < np.array([8, 3, 0, 1])[:, None]).reshape(32, 1, 1)
DY = normal(3, X.shape)

pytestmark = pytest.mark.usefixtures("on_cpu")


def _mesh(kind=AxisType.Auto, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def _spread(mapper, local):
    """`local(x, mask, scale, bias) -> (y, moments)` on four shards, as a function of all data."""
    if mapper.startswith("shard_map"):
        specs = {"in_specs": (P("data"), P("data"), P(), P()), "out_specs": (P("data"), P())}
        return jax.shard_map(local, mesh=_mesh(), check_vma=mapper == "shard_map", **specs)
    axes = {"axis_name": "data", "in_axes": (0, 0, None, None), "out_axes": (0, None)}
    mapped = jax.vmap(local, **axes) if mapper == "vmap" else jax.pmap(local, backend="cpu", **axes)

    def run(x, mask, scale, bias):
        y, moments = mapped(
            *(array.reshape(4, -1, *array.shape[1:]) for array in (x, mask)), scale, bias
        )
        return y.reshape(x.shape), moments

    return run


def _joined(x, mask, scale, bias):
    y = textbook(x, scale[None, None], bias[None, None], axes=(0, 1), mask=mask, epsilon=1e-5)
    where = jnp.broadcast_to(mask, x.shape)
    count = where.sum((0, 1)).astype(x.dtype)
    return y, jaxnorm.Moments(x.mean((0, 1), where=where), x.var((0, 1), where=where), count)


def _derivatives(function, x, scale, bias):
    def loss(x, scale, bias):
        y, moments = function(x, MASK, scale, bias)
        return jnp.sum(y * y * DY.astype(y.dtype)) + jnp.sum(moments.mean * scale + moments.var**2)

    def penalty(*args):
        return sum(jnp.sum(part**2) for part in jax.grad(loss, (0, 1, 2))(*args))

    args = (x, scale, bias)
    tangent = jax.jvp(
        lambda x, *rest: function(x, MASK, *rest), args, (jnp.asarray(DY, x.dtype), bias, scale)
    )
    return tangent, jax.grad(loss, (0, 1, 2))(*args), jax.grad(penalty, (0, 1, 2))(*args)


def _synced(implementation=None, **options):
    def local(x, mask, scale, bias):
        return jaxnorm.batch_norm(
            x, scale, bias, mask=mask, axis_name="data", implementation=implementation, **options
        )

    return local


@pytest.mark.parametrize("mapper", ["shard_map", "shard_map unchecked", "vmap", "pmap"])
def test_unequal_and_empty_shards_equal_the_joined_batch(mapper, implementation):
    program = functools.partial(_derivatives, _spread(mapper, _synced(implementation)))
    found = program(X, SCALE, BIAS) if mapper == "pmap" else jax.jit(program)(X, SCALE, BIAS)
    expected = in_float64(jax.jit(functools.partial(_derivatives, _joined)), X, SCALE, BIAS)
    assert_close((found[0][0], found[1]), (expected[0][0], expected[1]))
    assert_close(found, expected, 1e-5)


def test_running_statistics_equal_those_of_the_joined_batch(build, implementation):
    def train(x, mask, **options):
        options |= {"unbiased_variance": True, "implementation": implementation}
        layer = build("BatchNorm", X, use_running_average=False, momentum=0.5, **options)
        return layer(x, mask=mask), (layer["mean"], layer["var"])

    specs = {"mesh": _mesh(), "in_specs": P("data"), "out_specs": (P("data"), P())}
    synced = jax.jit(jax.shard_map(functools.partial(train, axis_name="data"), **specs))
    assert_close(synced(X, MASK), train(X, MASK))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_inside_shard_map(check_vma, implementation):
    def local(x, mask, dy, scale):
        loss = lambda x, scale: jnp.sum(_synced(implementation)(x, mask, scale, None)[0] * dy)  # noqa: E731
        dx, dscale = jax.grad(loss, (0, 1))(x, scale)
        return dx, dscale if check_vma else jax.lax.psum(dscale, "data")

    specs = {"in_specs": (*[P("data")] * 3, P()), "out_specs": (P("data"), P())}
    step = jax.jit(jax.shard_map(local, mesh=_mesh(), check_vma=check_vma, **specs))
    reference = jax.grad(
        lambda x, s, dy: jnp.sum(_joined(x, MASK, s, s)[0] * dy - s[None, None] * dy), (0, 1)
    )
    assert_close(step(X, MASK, DY, SCALE), in_float64(reference, X, SCALE, DY))
    assert implementations_in(step, X, MASK, DY, SCALE) == {
        ("forward", implementation),
        ("backward", implementation),
    }
    program = step.lower(X, MASK, DY, SCALE).as_text()
    assert len(re.findall(r"stablehlo\.all_(reduce|gather)", program)) == 3  # One is dscale's.


@pytest.mark.parametrize(("mean", "std"), [(1e6, 1), (0, "largest"), (1234.567, 0)])
def test_pooled_statistics_are_as_accurate(mean, std, implementation):
    if std == "largest":
        std = 1e29 if implementation == "numba" else 2e23
    x = normal(0, X.shape) * np.float32(std) + np.float32(mean)

    def run(function, x, scale, dy):
        y, pull_back = jax.vjp(lambda x, scale: function(x, MASK, scale, 0 * scale)[0], x, scale)
        return y, pull_back(dy)

    found = jax.jit(functools.partial(run, _spread("shard_map", _synced(implementation))))(
        x, SCALE, DY
    )
    assert_close(found, in_float64(functools.partial(run, _joined), x, SCALE, DY))


@pytest.mark.parametrize(("second", "expected"), [(True, (22, 1522)), (False, (2.5, 1.25))])
def test_pooling_weighs_by_count(second, expected, implementation):
    x = np.array([[1, 2, 3, 4], [100, 0, 0, 0]], "float32")
    mask = np.array([[1, 1, 1, 1], [second, 0, 0, 0]])
    pooled = jax.vmap(
        lambda x, mask: jaxnorm.moments(
            x, 0, mask=mask, axis_name="i", implementation=implementation
        ),
        axis_name="i",
        out_axes=None,
    )
    assert_close(pooled(x, mask)[:2], expected)


def test_axis_index_groups(implementation):
    def local(x):
        groups = [[0, 1], [2, 3]]
        return jaxnorm.batch_norm(
            x, axis_name="data", axis_index_groups=groups, implementation=implementation
        )[0]

    def run(function, x, dy):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(dy)

    ours = jax.shard_map(local, mesh=_mesh(), in_specs=P("data"), out_specs=P("data"))
    halves = lambda x: textbook(x.reshape(2, -1, 8), axes=1, epsilon=1e-5).reshape(x.shape)  # noqa: E731
    assert_close(
        jax.jit(functools.partial(run, ours))(X, DY),
        in_float64(functools.partial(run, halves), X, DY),
    )


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "l2_normalize", "add_layer_norm"])
def test_features_split_across_devices(name, implementation):
    def run(function):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sum(jax.tree.leaves(function(x))[0] * DY)))(
            X - 99
        )[1]

    function = getattr(jaxnorm, name)
    whole = (lambda x, **options: function(x, x, **options)) if name.startswith("add") else function
    local = functools.partial(whole, axis_name="data", implementation=implementation)
    spec = P(None, None, "data")
    assert_close(
        run(jax.shard_map(local, mesh=_mesh(), in_specs=spec, out_specs=spec)), run(whole), 2e-6
    )


def test_data_that_is_the_same_on_every_device_stays_so():
    same = jax.shard_map(
        lambda x: jaxnorm.batch_norm(x, axis_name="data")[0],
        mesh=_mesh(),
        in_specs=P(),
        out_specs=P(),
    )
    assert_close(same(X), jaxnorm.batch_norm(X)[0])


def test_moments_do_not_vary_with_the_parameters():
    specs = {"in_specs": (P(), P("data")), "out_specs": (P("data"), P())}
    y, moments = jax.shard_map(lambda x, s: jaxnorm.batch_norm(x, s[0]), mesh=_mesh(), **specs)(
        X, DY[:4, 0]
    )
    assert_close((y[-32:], moments), jaxnorm.batch_norm(X, DY[3, 0]))


def _network(x, scale, bias):
    x, moments = jaxnorm.batch_norm(x, scale, bias, activation="tanh", mask=MASK)
    x = jaxnorm.group_norm(jaxnorm.batch_norm(x)[0], scale, num_groups=4, residual=bias)
    x = jaxnorm.batch_norm_inference(x, bias, moments.var, scale)
    return jnp.sum(jnp.sin(jaxnorm.add_layer_norm(x, x * x, scale, bias)[0]))


_step = jax.grad(_network, (0, 1, 2))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("data"), P("data", None, "model")], ids=str)
@pytest.mark.parametrize("device", ["cpu", "accelerator"])
def test_sharded_jit_gathers_no_activations(kind, spec, device, request):
    expected = jax.jit(_step)(X, SCALE, BIAS)
    if device == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
    mesh = _mesh(kind, (2, 2), ("data", "model"))
    with jax.set_mesh(mesh), jaxnorm.use_implementation("xla" if device == "accelerator" else None):
        args = jax.device_put(
            (X, SCALE, BIAS), (NamedSharding(mesh, spec), *[NamedSharding(mesh, P())] * 2)
        )
        compiled = jax.jit(lambda *args: _step(*args)).lower(*args).compile()
        assert_close(compiled(*args), expected, 1e-4)
        if kind == AxisType.Auto:
            assert {name for _, name in implementations_in(_step, *args)} == {"xla"}
    # Only parameters' gradients may be gathered, to give them their parameters' sharding.
    for shape in re.findall(r"\[([\d,]*)\]\S* all-gather", compiled.as_text()):
        assert np.prod([int(size) for size in shape.split(",")]) <= SCALE.size


@pytest.mark.parametrize("layer", ["batch", "layer", "add_rms", "group"])
@pytest.mark.parametrize("spec", [P("data"), P("data", "model"), P(None, None, "model")], ids=str)
def test_each_shard_of_an_explicit_mesh_runs_the_kernels(spec, layer, implementation):
    def step(implementation, arrays, dy):
        # The mask is not sharded, unlike x, and leaves one shard of the batch empty.
        options = {
            "activation": "silu",
            "implementation": implementation,
        }
        options["mask"] = MASK & (np.arange(32) < 16)[:, None, None]
        options |= {"num_groups": 4} if layer == "group" else {}

        def call(x, scale):
            added = [x * x / 128] * (layer == "add_rms")
            function = getattr(jaxnorm, f"{layer}_norm")
            return jax.tree.leaves(function(x, *added, scale, **options))[0]

        return with_gradients(call, arrays, dy)

    x, dy, scale = normal(0, (32, 6, 128)) + 100, normal(1, (32, 6, 128)), normal(2, (128,))
    expected = jax.jit(functools.partial(step, "autodiff"))({"x": x, "scale": scale}, dy)
    with jax.set_mesh(_mesh(AxisType.Explicit, (2, 2), ("data", "model"))):
        x, dy, scale = jax.device_put((x, dy, scale), (spec, spec, P()))
        ours = jax.jit(functools.partial(step, implementation))
        args = {"x": x, "scale": scale}, dy
        assert_close(ours(*args), expected, 1e-5)
        assert {name for _, name in implementations_in(ours, *args)} == {implementation}


@pytest.mark.parametrize("spec", [P("data"), P("data", None, "model")], ids=str)
def test_forward_mode_and_second_order_under_an_explicit_mesh(spec):
    def loss(x, scale):
        x = jaxnorm.group_norm(jaxnorm.batch_norm(x, scale)[0], scale, num_groups=4)
        return jnp.sin(jaxnorm.layer_norm(x, scale)).sum()

    def derivatives(x, scale):
        penalty = jax.grad(lambda *args: (jax.grad(loss)(*args) ** 2).sum(), (0, 1))(x, scale)
        return penalty, jax.jvp(jax.grad(loss), (x, scale), (jnp.sin(x), scale))[1]

    args = normal(0, (32, 6, 32)), normal(1, (32,))
    expected = jax.jit(derivatives)(*args)
    with jax.set_mesh(_mesh(AxisType.Explicit, (2, 2), ("data", "model"))):
        assert_close(jax.jit(derivatives)(*jax.device_put(args, (spec, P()))), expected, 1e-5)


def test_a_partly_manual_mesh_stays_on_xla():
    mesh = _mesh(shape=(2, 2), names=("data", "model"))
    x, loss = normal(0, (64, 64)), lambda f: lambda x: jnp.sin(f(x)).sum()
    specs = {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data")}
    partly = jax.grad(loss(jax.shard_map(jaxnorm.layer_norm, axis_names={"data"}, **specs)))
    wholly = jax.grad(loss(jax.shard_map(jaxnorm.layer_norm, **specs)))
    assert {name for _, name in implementations_in(partly, x)} == {"xla"}
    assert {name for _, name in implementations_in(wholly, x)} == {"numba"}
    assert_close(jax.jit(partly)(x), jax.jit(wholly)(x), 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_vmap_over_a_mesh_axis(kind):
    def step(x, scale, **options):
        mapped = jax.vmap(lambda x: jaxnorm.batch_norm(x, scale)[0], **options)
        return jnp.sum(jnp.sin(mapped(x)))

    expected = jax.grad(step, (0, 1))(X, SCALE)
    options = {"spmd_axis_name": "data"} if kind == AxisType.Auto else {}
    with jax.set_mesh(mesh := _mesh(kind)):
        args = jax.device_put(
            (X, SCALE), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P()))
        )
        compiled = (
            jax.jit(jax.grad(functools.partial(step, **options), (0, 1))).lower(*args).compile()
        )
        assert_close(compiled(*args), expected, 1e-5)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="needs a hook that is new in 0.12.2")
def test_the_opt_in_partitioner():
    def loss(x, scale):
        return jnp.sin(jaxnorm.layer_norm(jaxnorm.batch_norm(x, scale)[0], scale)).sum()

    expected = jax.grad(loss, (0, 1))(X, SCALE)
    jax.config.update("jax_partitioning", True)
    try:
        with jax.set_mesh(_mesh(AxisType.Explicit)):
            args = jax.device_put((X, SCALE), (P("data"), P()))
            assert_close(jax.jit(jax.grad(loss, (0, 1)))(*args), expected, 1e-4)
    finally:
        jax.config.update("jax_partitioning", False)
