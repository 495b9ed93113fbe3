"""`fuse` on Flax's layers and our own, through control flow and across devices."""

import functools
import re

import chex
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding

import jaxnorm
from tests.helpers.support import assert_close, in_float64, normal, textbook

pytestmark = pytest.mark.usefixtures("lenient", "unoptimized")
P = jax.P
X, W = normal(0, (4, 6, 8)), 1 + normal(1, (8,)) / 4


def norm(x, w=1.0, axes=-1, mean=jnp.mean):
    """In one pass, which is wrong for a large mean."""
    centre = mean(x, axes, keepdims=True)
    return (x - centre) * lax.rsqrt(mean(x * x, axes, keepdims=True) - centre**2 + 1e-6) * w


def report(function, *args):
    """The names of the calls that run, and the reasons for what was left."""
    choices = jaxnorm.which_implementation(function, *args)
    left = [choice for choice in choices if choice.reason.startswith("fuse left")]
    return {choice.layer for choice in choices if choice not in left}, " ".join(map(str, left))


def value_and_gradient(function, *args):
    def loss(*args):
        results = function(*args)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return jax.jit(jax.grad(loss, range(len(args)), has_aux=True))(*args)


def check(function, args, calls, implementation="xla"):
    """The fused function makes these calls, and agrees with the plain one in float64."""
    fused = jaxnorm.fuse(function, implementation=implementation)
    assert report(fused, *args)[0] == set(calls.split())
    with jax.enable_x64():
        wide = jax.tree.map(lambda array: jnp.asarray(array, "float64"), args)
        found, expected = (value_and_gradient(f, *wide) for f in (fused, function))
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-9, atol=1e-9)


class Block(nn.Module):
    layer: functools.partial
    mask: np.ndarray | None = None
    dtype: str | None = None

    @nn.compact
    def __call__(self, x):
        h = nn.Dense(x.shape[-1], use_bias=False, dtype=self.dtype)(x)
        return nn.relu(self.layer(dtype=self.dtype)(h, mask=self.mask) + x)


def _layer(name, library=nn, **options):
    options |= {"use_running_average": False} if name == "BatchNorm" else {}
    return functools.partial(getattr(library, name), **options)


def _forward(model, x):
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda kind: 1 + normal(2, kind.shape) / 4, variables)
    if "Dense_0" in variables["params"]:
        variables["params"]["Dense_0"]["kernel"] -= 1
    return functools.partial(model.apply, mutable=["batch_stats"]), (variables, x)


LAYERS = {
    "batch_norm": ("BatchNorm", {}),
    "layer_norm": ("LayerNorm", {"use_fast_variance": False}),
    "rms_norm": ("RMSNorm", {}),
    "group_norm": ("GroupNorm", {"num_groups": 2}),
    "instance_norm": ("InstanceNorm", {}),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("library", "masked"),
    [(nn, False), (nn, True), (jaxnorm, True)],
    ids=["flax", "masked", "ours"],
)
def test_a_layer_takes_in_the_add_and_the_activation(kind, library, masked, on_cpu):
    name, options = LAYERS[kind]
    mask = normal(3, X.shape) > -1 if masked else None
    model = Block(_layer(name, library, **options), mask)
    check(*_forward(model, X), f"{kind}_add_relu")


@pytest.mark.parametrize("kind", LAYERS)
def test_half_precision_layers_keep_their_types_and_save_little(kind):
    name, options = LAYERS[kind]
    x = normal(0, (4, 128, 64), "bfloat16")
    forward, args = _forward(Block(_layer(name, **options), dtype="bfloat16"), x)
    fused = jaxnorm.fuse(forward, implementation="xla")
    assert report(fused, *args)[0] == {f"{kind}_add_relu"}
    assert jax.eval_shape(fused, *args) == jax.eval_shape(forward, *args)
    saved = jax.eval_shape(lambda *args: jax.vjp(fused, *args)[1], *args)
    assert {leaf.dtype for leaf in jax.tree.leaves(saved) if leaf.size >= x.size} == {x.dtype}


def test_outputs_and_running_averages_are_right_at_a_large_mean(implementation):
    x = normal(0, (64, 64)) + np.float32(1e4)
    forward, args = _forward(_layer("BatchNorm", momentum=0.0)(), x)
    y, state = jax.jit(jaxnorm.fuse(forward, implementation=implementation))(*args)
    wide = x.astype("float64")
    assert_close(state["batch_stats"], {"mean": wide.mean(0), "var": wide.var(0)})
    reference = functools.partial(textbook, axes=0, epsilon=1e-5)
    assert_close(y, in_float64(lambda x, p: reference(x, **p), x, args[0]["params"]))


def _pre_norm(norm, x, w):
    total = x + x @ jnp.diag(w)
    return total * norm(total, w)


def _statistics_first(x, w):
    """The residual needs the statistics before the norm can run."""
    return norm(x, w) + jnp.sin(x * x.var(-1, keepdims=True))


@jax.custom_vjp
def _halved_gradient(z):
    return jnp.tanh(z)


_halved_gradient.defvjp(lambda z: (jnp.tanh(z), None), lambda _, dy: (dy / 2,))
_ours = jaxnorm.layer_norm


def _prelu(z, slope):
    return jnp.where(z >= 0, z, slope * z)


NEIGHBOURS = {
    "add before": (functools.partial(_pre_norm, norm), "add_layer_norm"),
    "add before ours": (functools.partial(_pre_norm, _ours), "add_layer_norm"),
    "any activation": (lambda x, w: jax.nn.mish(norm(x, w)), "layer_norm_elementwise"),
    "a slope": (lambda x, w: jax.nn.leaky_relu(norm(x, w), 0.3), "layer_norm_leaky_relu"),
    "recomputed": (lambda x, w: jnp.sin(norm(x, w)), "layer_norm"),
    "a rule of its own": (lambda x, w: _halved_gradient(norm(x, w)), "layer_norm"),
    "a learned slope": (lambda x, w: _prelu(norm(x), w), "layer_norm"),
    "a gate from its own mean": (
        lambda x, w: (y := nn.relu(norm(x))) * y.mean((0, 1)),
        "layer_norm_relu",
    ),
    "used twice": (lambda x, w: (y := norm(x, w), nn.relu(y)), "layer_norm"),
    "two branches": (
        lambda x, w: nn.relu(norm(x, w) + norm(x * x, w, (0, 1))),
        "layer_norm_add_relu batch_norm",
    ),
    "two norms of one x": (
        lambda x, w: (norm(x, w), norm(x, w, (0, 1))),
        "layer_norm batch_norm",
    ),
    "statistics first": (_statistics_first, "layer_norm_add moments"),
    "a scale for each example": (lambda x, w: norm(x, 1 + x[:, :1] * w), "layer_norm"),
    "a traced epsilon": (
        lambda x, w: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + w[0]),
        "rms_norm",
    ),
    "a negative epsilon": (
        lambda x, w: x * lax.rsqrt((x * x).mean((1, 2), keepdims=True) + -w[0] / 9),
        "rms_norm",
    ),
    "no epsilon": (lambda x, w: x / jnp.linalg.norm(x, axis=-1, keepdims=True) * w, "rms_norm"),
    "a mask in jnp.var": (
        lambda x, w: (
            (x - x.mean(1, keepdims=True, where=X > -1)) / x.std(1, keepdims=True, where=X > -1) * w
        ),
        "instance_norm",
    ),
    "standardize": (lambda x, w: jax.nn.standardize(x) * w, "layer_norm"),
    "fused twice": (jaxnorm.fuse(lambda x, w: nn.relu(norm(x, w))), "layer_norm_relu"),
    "ours in a jit": (lambda x, w: nn.relu(jax.jit(_ours)(x, w)), "layer_norm_relu"),
    "ours with moments": (
        lambda x, w: (nn.relu((out := jaxnorm.batch_norm(x, w))[0]), out[1]),
        "batch_norm_relu",
    ),
}


@pytest.mark.parametrize("case", NEIGHBOURS)
def test_neighbours(case, on_cpu):
    function, calls = NEIGHBOURS[case]
    check(function, (X, W), calls)


ACTIVATIONS = {
    "hard_swish": lambda z, _: jax.nn.hard_swish(z),
    "mish": lambda z, _: jax.nn.mish(z),
    "exact gelu": lambda z, _: jax.nn.gelu(z, approximate=False),
    "squared relu": lambda z, _: jax.nn.relu(z) ** 2,
    "sine of a relu": lambda z, _: jnp.sin(jax.nn.relu(z)),
    "prelu": _prelu,
    "snake": lambda z, w: z + jnp.sin(w * z) ** 2 / w,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_keeps_only_x(name):
    fused = jaxnorm.fuse(lambda x, w: ACTIVATIONS[name](norm(x, w), w))
    x, w = normal(0, (64, 256)), normal(1, (256,))
    saved = jax.eval_shape(lambda x, w: jax.vjp(fused, x, w)[1], x, w)
    assert sum(leaf.size for leaf in jax.tree.leaves(saved)) < 1.1 * x.size


def test_integer_pixels_are_standardized():
    x = np.random.default_rng(0).integers(0, 256, (4, 64), "uint8")
    fused = jaxnorm.fuse(lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True))
    assert report(fused, x)[0] == {"layer_norm"}
    assert_close(jax.jit(fused)(x), scipy.stats.zscore(x.astype("float64"), -1))


def test_no_tracer_leaks():
    with jax.checking_leaks():
        kind = jax.eval_shape(jaxnorm.fuse(norm), X)
    assert kind.shape == X.shape


def _block(x, w):
    return nn.silu(norm(x, w) + x)


def _our_block(x, w):
    return nn.silu(_ours(x, w) + x)


WRAPPERS = {
    "jit": lambda f: jax.jit(lambda x, w: f(x @ jnp.diag(w), w)),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x, w: lax.scan(lambda x, w: (f(x, w), x), x, jnp.stack([w, -w])),
    "cond": lambda f: lambda x, w: lax.cond(w[0] > 0, f, jnp.multiply, x, w),
    "fori_loop": lambda f: lambda x, w: lax.fori_loop(0, 2, lambda _, x: f(x, w), x),
    "vmap": lambda f: jax.vmap(f, (1, None), 1),
    "vmap twice": lambda f: lambda x, w: jax.vmap(jax.vmap(f, (0, None)))(x, x[:, 0] * w),
    "nested": lambda f: WRAPPERS["scan"](jax.checkpoint(jax.vmap(f, (0, None)))),
}


@pytest.mark.parametrize(
    ("wrapper", "block"),
    [(name, _block) for name in WRAPPERS] + [("vmap twice", _our_block), ("nested", _our_block)],
)
def test_control_flow(wrapper, block, on_cpu):
    fused = jaxnorm.fuse(WRAPPERS[wrapper](block))
    (name,), _ = report(fused, X, W)
    assert name.endswith("_norm_add_silu")
    check(WRAPPERS[wrapper](block), (X, W), name)


def test_a_while_loop_in_forward_mode(float64):
    def loop(x):
        step = lambda state: (state[0] + 1, _block(state[1], W))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

    x = X.astype("float64")
    assert report(jaxnorm.fuse(loop), x)[0] == {"layer_norm_add_silu"}
    found, expected = (
        jax.jit(functools.partial(jax.jvp, f))((x,), (x * x,)) for f in (jaxnorm.fuse(loop), loop)
    )
    assert_close(found, expected, 1e-12)


def test_effects_happen_once_and_in_order():
    seen = []

    def body(x, _):
        jax.debug.callback(lambda mean: seen.append(float(mean[0, 0])), x.mean(-1), ordered=True)
        y = _block(x, W)
        jax.debug.callback(lambda: seen.append("after"), ordered=True)
        return y, None

    def function(x):
        total = jax.new_ref(jnp.zeros_like(x))

        def add(index, _):
            total[...] += norm(total[...] + x * x)

        lax.fori_loop(0, 2, add, None)
        return lax.scan(body, total[...] + x, length=2)[0]

    results = []
    for each in (function, jaxnorm.fuse(function)):
        y = jax.jit(each)(X)
        jax.effects_barrier()
        results.append((y, np.array(seen[::2])))
        assert seen[1::2] == ["after", "after"]
        seen.clear()
    assert_close(*results, 1e-5)


def test_names_and_checkpoint_policies_stay():
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("h"))
    def function(x, w):
        with jax.named_scope("encoder"):
            return jnp.cumsum(checkpoint_name(nn.relu(norm(x, w)), "h"), 0) ** 2 @ w

    def saved(function):
        kept = jax.eval_shape(lambda: jax.vjp(function, X, W)[1])
        return sorted(leaf.shape for leaf in jax.tree.leaves(kept))

    assert saved(jaxnorm.fuse(function)) == saved(function) == [X.shape, X.shape, W.shape]
    text = jax.jit(jaxnorm.fuse(function)).lower(X, W).compile().as_text()
    assert re.search(r"encoder/[^\"]*layer_norm_relu", text)


def _pooled(x, axes, keepdims):
    return lax.pmean(x.mean(axes, keepdims=keepdims), "data")


def _mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


@pytest.mark.parametrize("mapping", ["shard_map", "unchecked shard_map", "vmap"])
@pytest.mark.parametrize(("spelling", "inside"), [("flax", False), ("by hand", True)])
def test_statistics_across_devices(mapping, inside, spelling, float64):
    _, (variables, _) = _forward(_layer("BatchNorm")(), X)
    pooled = functools.partial(
        _layer("BatchNorm", axis_name="data")().apply, mutable=["batch_stats"]
    )

    def local(variables, x):
        if spelling == "flax":
            y, state = pooled(variables, x)
        else:
            y, state = norm(x, variables["params"]["scale"], (0, 1), _pooled), {}
        return nn.relu(y), state

    def mapped(local):
        if mapping == "vmap":
            each = jax.vmap(local, (None, 0), (0, None), axis_name="data")
            return lambda variables, x: each(variables, x.reshape(2, 2, 6, 8))
        specs = {"in_specs": (P(), P("data")), "out_specs": (P("data"), P())}
        mesh = _mesh(AxisType.Auto)
        return jax.shard_map(local, mesh=mesh, check_vma=mapping == "shard_map", **specs)

    args = jax.tree.map(np.float64, (variables, X))
    fused = mapped(jaxnorm.fuse(local)) if inside else jaxnorm.fuse(mapped(local))
    assert "batch_norm_relu" in report(fused, *args)[0]
    found, expected = (value_and_gradient(f, *args) for f in (fused, mapped(local)))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("batch_norm", AxisType.Auto),
        *((f"{k}_norm", AxisType.Explicit) for k in ("batch", "layer", "group")),
    ],
)
def test_shardings_stay(mesh, kind, float64):
    name, options = LAYERS[kind]
    apply, args = _forward(Block(_layer(name, **options)), X)
    variables, x = jax.tree.map(np.float64, args)
    expected = value_and_gradient(apply, variables, x)
    with jax.set_mesh(mesh := _mesh(mesh)):
        spec = P("data", "model")

        def forward(variables, x):
            y, state = apply(variables, x)
            return (lax.with_sharding_constraint(y, spec) if mesh.auto_axes else y), state

        x, fused = jax.device_put(x, spec), jaxnorm.fuse(forward)
        assert report(fused, variables, x)[0] == {f"{kind}_add_relu"}
        found = value_and_gradient(fused, variables, x)
        assert found[1][0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-9, atol=1e-9)


def test_static_arguments_and_results_pass_through():
    def function(batch, *, name, scaled):
        return {"y": norm(batch["x"], W if scaled else 1.0), "name": name, "x": batch["x"]}

    x = X + np.float32(1e4)
    results = jaxnorm.fuse(function)({"x": x, "path": "a.png"}, name="first", scaled=False)
    assert results["name"] == "first"
    np.testing.assert_array_equal(results["x"], x)
    assert_close(results["y"], in_float64(functools.partial(textbook, axes=-1), x))


@jax.custom_jvp
def _norm_with_a_rule(x):
    return norm(x)


_norm_with_a_rule.defjvp(lambda primals, tangents: (norm(*primals), *tangents))

LEFT = {
    "rather than its gradient": jax.grad(lambda x: norm(x)[0].sum()),
    "a derivative rule of its own": _norm_with_a_rule,
    "running averages": lambda x: x * lax.rsqrt(x[0] ** 2 + 1e-5),
    "not a variance or mean square": lambda x: x * lax.rsqrt(x.mean(-1, keepdims=True) + 9),
    "not x less the same mean": lambda x: x * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
}


@pytest.mark.parametrize("reason", LEFT)
def test_with_no_norm_it_warns_and_changes_nothing(reason):
    function = LEFT[reason]
    with pytest.warns(UserWarning, match=f"fuse: no norm was found.*{reason}") as warned:
        found = jax.jit(lambda x: jaxnorm.fuse(function)(x)).lower(X)
    assert [warning.filename for warning in warned] == [__file__]
    np.testing.assert_array_equal(found.compile()(X), jax.jit(function)(X))


def test_the_report_tells_what_was_left_and_why_each_time():
    @jax.jit
    @jaxnorm.fuse
    def function(x):
        y = norm(x)
        return y, nn.relu(y), _norm_with_a_rule(x)

    function.lower(X)
    for _ in range(2):
        calls, left = report(function, X)
        assert calls == {"layer_norm"}
        assert re.search("activation after layer_norm.*also used elsewhere", left)
        assert "a derivative rule of its own" in left


def test_a_named_implementation_wins_over_that_of_fuse(on_cpu):
    def function(x):
        return jaxnorm.rms_norm(x, implementation="xla"), _ours(x), norm(x, axes=(0, 1))

    choices = jaxnorm.which_implementation(jaxnorm.fuse(function, implementation="autodiff"), X)
    found = {choice.layer: choice.implementation for choice in choices}
    assert found == {"rms_norm": "xla", "layer_norm": "autodiff", "batch_norm": "autodiff"}


@pytest.mark.parametrize(("named", "expected"), [("xla", "xla"), (None, "autodiff")])
def test_the_implementation_of_fuse_wins_over_the_default(named, expected, on_cpu):
    body = jax.checkpoint(lambda x: (_ours(x), norm(x, axes=(0, 1))))
    fused = jaxnorm.fuse(body, implementation=named)
    jax.eval_shape(fused, X)
    with jaxnorm.use_implementation("autodiff"):
        choices = jaxnorm.which_implementation(fused, X)
    assert [choice.implementation for choice in choices] == [expected] * 2


def test_a_symbolic_batch_can_be_exported():
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 8"), "float32")
    exported = jax.export.export(jax.jit(jaxnorm.fuse(_our_block)))(kind, W)
    assert_close(exported.call(X, W), in_float64(_block, X, W))


def test_mistakes():
    with pytest.raises(TypeError, match="fuse: function must be callable, but is ndarray"):
        jaxnorm.fuse(X)
    with pytest.raises(ValueError, match=r"fuse: implementation.*'triton'"):
        jaxnorm.fuse(norm, implementation="triton")


def test_an_nnx_module_that_is_not_carried_is_named_as_the_cause():
    model = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    with pytest.raises(flax.errors.TraceContextError, match=r"Use jaxnorm\.nnx\.fuse"):
        jaxnorm.fuse(model)(X)


@pytest.mark.parametrize("target", ["function", "module", "method", "under jit and grad"])
def test_nnx_modules_keep_their_state(target):
    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

        def __call__(self, x, *, drop):
            return self.dropout(nnx.relu(self.norm(x) + x), deterministic=not drop)

    def run(fuse):
        model = Model()
        if target == "under jit and grad":
            loss = fuse(lambda model, x: model(x, drop=True).sum())
            forward = lambda x, drop: nnx.jit(nnx.grad(loss))(model, x)  # noqa: E731
        elif target == "function":
            forward = functools.partial(fuse(Model.__call__), model)
        else:
            forward = fuse(model if target == "module" else model.__call__)
        results = [forward(X, drop=True) for _ in range(2)]
        return jax.tree.leaves((results, nnx.state(model, nnx.Not(nnx.RngKey))))

    assert_close(run(jaxnorm.nnx.fuse), run(lambda function: function), 1e-5)
