"""Folding: the function against float64, and whole models against themselves unfolded."""

import functools
import logging
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, nnx, traverse_util
from jax.sharding import AxisType

import jaxnorm
from tests.helpers.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("lenient")
X = normal(0, (4, 4, 4))


@pytest.mark.parametrize("axes", [(2,), (0,), (1, 2)])
def test_the_function(axes):
    kernel = normal(0, (2, 3, 4))
    shape = tuple(kernel.shape[axis] for axis in axes)
    mean, var, scale, bias, own = (np.abs(normal(seed, shape)) for seed in range(1, 6))
    options = {"feature_axes": axes, "epsilon": 0.25, "zero_centered_scale": True}
    folded = jaxnorm.fold_batch_norm(kernel, mean, var, scale, bias, kernel_bias=own, **options)
    factor = (1 + scale.astype(float)) / np.sqrt(var.astype(float) + 0.25)
    factors = np.expand_dims(factor, tuple({0, 1, 2} - set(axes)))
    assert_close(folded, (kernel * factors, (own - mean) * factor + bias))


def test_the_function_rounds_once_and_names_a_wrong_shape():
    kernel, var = normal(0, (8, 3), "bfloat16"), np.full(3, 3, "bfloat16")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        folded, bias = jaxnorm.fold_batch_norm(kernel, var, var, epsilon=0.0)
    np.testing.assert_array_equal(folded, (kernel.astype(float) / np.sqrt(3)).astype("bfloat16"))
    assert bias.dtype == "float32"
    with pytest.raises(ValueError, match=r"fold_batch_norm: mean has shape \(3,\).*feature_axes"):
        jaxnorm.fold_batch_norm(kernel.T, var, var)


def randomized(tree):
    seeds = iter(range(1, 1000))
    return jax.tree.map(
        lambda a: jnp.asarray(0.5 + abs(normal(next(seeds), a.shape)), a.dtype), tree
    )


def layers_for(api):
    """Layers of four channels in and out."""
    if api == "linen":
        return types.SimpleNamespace(
            dense=functools.partial(nn.Dense, 4),
            conv=functools.partial(nn.Conv, 4, (3,)),
            up=functools.partial(nn.ConvTranspose, 4, (3,)),
            heads=functools.partial(nn.DenseGeneral, (2, 2)),
            flax=functools.partial(nn.BatchNorm, use_running_average=True),
            ours=functools.partial(jaxnorm.BatchNorm, use_running_average=True),
        )
    make = functools.partial(functools.partial, rngs=nnx.Rngs(0))
    return types.SimpleNamespace(
        dense=make(nnx.Linear, 4, 4),
        conv=make(nnx.Conv, 4, 4, (3,)),
        up=make(nnx.ConvTranspose, 4, 4, (3,)),
        heads=make(nnx.LinearGeneral, 4, (2, 2)),
        flax=make(nnx.BatchNorm, 4, use_running_average=True),
        ours=make(jaxnorm.nnx.BatchNorm, 4, use_running_average=True),
    )


class Linen(nn.Module):
    layers: tuple
    flow: object

    def __call__(self, x):
        return self.flow(x, *self.layers)


def fold_linen(module, x=X, **keywords):
    """What the model returns before and after folding, and how many norms were folded."""
    variables = randomized(jax.eval_shape(module.init, jax.random.key(0), x))
    folded, new = jaxnorm.fold(module, variables, x, **keywords)
    before, after = (
        jax.jit(functools.partial(model.apply, **keywords))(state, x)
        for model, state in ((module, variables), (folded, new))
    )
    if "mutable" in keywords:
        before, after = before[0], after[0]
    return before, after, sum(path[-1] == "shift" for path in traverse_util.flatten_dict(new))


def fold_nnx(model, x=X):
    nnx.update(model, randomized(nnx.state(model)))
    folded, run = jaxnorm.nnx.fold(model, x), nnx.jit(lambda model, x: model(x))
    kinds = [type(layer) for _, layer in nnx.iter_modules(folded)]
    return run(model, x), run(folded, x), kinds.count(jaxnorm.nnx.FoldedBatchNorm)


def in_order(x, *layers):
    return functools.reduce(lambda x, layer: layer(x), layers, x)


@pytest.fixture
def fold(api):
    def run(make, flow, x=X):
        layers = make(layers_for(api))
        if api == "linen":
            return fold_linen(Linen(layers, flow), x, mutable=["batch_stats"])

        class Model(nnx.Module):
            def __init__(self):
                self.layers = nnx.data(layers)

            def __call__(self, x):
                return flow(x, *self.layers)

        return fold_nnx(Model(), x)

    return run


def pair(of):
    return of.dense(), of.flax()


SAFE = {
    "dense": (pair, in_order),
    "no bias": (
        lambda of: (of.conv(use_bias=False), of.flax(use_scale=False, use_bias=False)),
        in_order,
    ),
    "grouped": (
        lambda of: (of.conv(feature_group_count=2, strides=2), of.ours(debias=True)),
        in_order,
    ),
    "masked kernel": (lambda of: (of.conv(mask=normal(1, (3, 4, 4)) > 0), of.flax()), in_order),
    "transposed": (lambda of: (of.up(transpose_kernel=True), of.flax(epsilon=0.5)), in_order),
    "frozen": (lambda of: (of.dense(), of.ours(frozen=True, use_running_average=False)), in_order),
    "two batch axes": (
        lambda of: (of.conv(), of.flax()),
        lambda x, a, n: n(a(x.reshape(2, 2, 4, 4))),
    ),
    "merged heads": (lambda of: (of.heads(), of.flax()), lambda x, a, n: n(a(x).reshape(16, 4))),
    "channels first": (lambda of: (of.conv(), of.flax(axis=1)), lambda x, a, n: n(a(x).mT)),
    "two branches": (lambda of: (of.conv(), *pair(of)), lambda x, a, b, n: n(a(x) - b(x))),
    "fused": (
        lambda of: (of.conv(), of.ours(activation=("leaky_relu", 0.2), zero_centered_scale=True)),
        lambda x, a, n: n(a(x), residual=x),
    ),
    "unfused": (lambda of: (of.conv(), of.ours(activation=jnp.arcsinh)), in_order),
}


@pytest.mark.parametrize("case", SAFE)
def test_a_safe_pair_is_folded(fold, case):
    before, after, count = fold(*SAFE[case])
    assert count == 1
    assert_close(after, before)


UNSAFE = {
    "used twice": (pair, lambda x, a, n: n(y := a(x)) + y, "also used elsewhere"),
    "returned": (pair, lambda x, a, n: (n(y := a(x)), y), "also used elsewhere"),
    "layer called twice": (pair, lambda x, a, n: n(a(a(x))), "also used elsewhere"),
    "norm called twice": (pair, lambda x, a, n: n(a(x)) + n(x), "called twice"),
    "in both modes": (
        lambda of: (of.dense(), of.ours(use_running_average=None)),
        lambda x, a, n: n(a(x), True) + n(x, False, update_stats=False),
        "batch's statistics",
    ),
    "wrong axis": (lambda of: (of.conv(), of.flax(axis=1)), in_order, "not the output features"),
    "wrong dense axis": (lambda of: (of.dense(), of.flax(axis=1)), in_order, "from a parameter"),
    "mixed axes": (pair, lambda x, a, n: n(a(x[0, :2]).mT.reshape(2, 4)), "mixes its channels"),
    "training": (lambda of: (of.dense(), of.flax(use_running_average=False)), in_order, "batch's"),
    "activation first": (pair, lambda x, a, n: n(jnp.tanh(a(x))), "comes from tanh"),
    "constant added first": (pair, lambda x, a, n: n(a(x) + 1), "a scalar is added"),
    "residual added first": (pair, lambda x, a, n: n(a(x) + x), "not come from a parameter"),
    "quantized": (pair, lambda x, a, n: n(a(x).astype(int).astype(float)), "through int32"),
    "mask": (lambda of: (of.dense(), of.ours()), lambda x, a, n: n(a(x), mask=x > 0), "a mask"),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_an_unsafe_pair_is_left_with_the_reason(fold, case):
    make, flow, reason = UNSAFE[case]
    with pytest.warns(UserWarning, match=f"nothing was folded.*{reason}") as caught:
        before, after, count = fold(make, flow)
    assert (count, caught[0].filename) == (0, __file__)
    assert_close(after, before, 0)


def test_a_norm_after_a_norm_is_left_and_logged(fold, caplog):
    with caplog.at_level(logging.INFO, "jaxnorm"):
        before, after, count = fold(lambda of: (*pair(of), of.ours(), *pair(of)), in_order)
    assert count == 2
    assert len(caplog.messages) == 1
    assert caplog.messages[0].replace("_", "/").startswith("fold left layers/2: ")
    assert_close(after, before)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_half_precision_keeps_its_output_dtype(fold, dtype):
    options = {"param_dtype": jnp.bfloat16, "dtype": dtype}
    before, after, count = fold(
        lambda of: (of.dense(**options), of.ours(**options)), in_order, X.astype(jnp.bfloat16)
    )
    assert (count, after.dtype) == (1, before.dtype)
    assert_close(after, before, 2**-6)


@pytest.mark.parametrize("half", ["dtype", "param_dtype"])
def test_a_kernel_that_would_overflow_is_left(half):
    module = nn.Sequential([nn.Dense(4, **{half: jnp.float16}), nn.BatchNorm(True)])
    variables = randomized(jax.eval_shape(module.init, jax.random.key(0), X))
    variables["params"]["layers_1"]["scale"] *= 1e6
    with pytest.warns(UserWarning, match="would not be finite"):
        jaxnorm.fold(module, variables, X)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_variables_stay_sharded(kind):
    module = nn.Sequential([nn.Dense(4), nn.BatchNorm(True)])
    variables = randomized(jax.eval_shape(module.init, jax.random.key(0), X))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("model",), axis_types=(kind,))
    specs = jax.tree.map(lambda array: jax.P(*[None, "model"][-array.ndim :]), variables)
    with jax.set_mesh(mesh):
        folded, new = jaxnorm.fold(module, jax.device_put(variables, specs), X)
        y = jax.jit(folded.apply)(new, X)
    assert new["params"]["layers_0"]["kernel"].sharding.spec == jax.P(None, "model")
    assert_close(y, module.apply(variables, X))
    with pytest.raises(ValueError, match=r"fold: some .* abstract, such as batch_stats/layers_1"):
        jaxnorm.fold(module, jax.eval_shape(lambda: variables) | {"params": variables["params"]}, X)


class Block(nn.Module):
    sows: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        init = nn.with_partitioning(nn.ones, (None, "model"))
        x = nn.Dense(4, kernel_init=init)(x)
        if self.sows:
            self.sow("intermediates", "raw", x)
        return nn.BatchNorm(not train)(x)

    def encode(self, x):
        return self(x) + 1


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.BatchNorm(True)(nn.Dense(4)(x)), None


class Lifted(nn.Module):
    @nn.compact
    def __call__(self, x):
        stacked = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
        jitted = nn.jit(Block)
        x = jitted()(jitted()(nn.remat(Block)()(x)))
        x = nn.remat(nn.BatchNorm)(True)(nn.Dense(4)(x))
        x = nn.vmap(Step, **stacked)()(Block(sows=True)(x), None)[0]
        return nn.scan(Step, length=2, **stacked)()(x, None)[0]


def test_linen_folds_through_jit_and_remat_but_not_scan_vmap_or_sow():
    before, after, count = fold_linen(Lifted())
    assert count == 4
    assert_close(after, before)


def test_a_folded_linen_model_is_a_module_like_any_other():
    variables = core.freeze(randomized(Block().init(jax.random.key(0), X)))
    expected = Block().apply(variables, X[:1])
    with jaxnorm.intercept():
        folded, new = jaxnorm.fold(Block(), variables, X)
        assert_close(folded.apply(new, X[:1]), expected)
    assert isinstance(new, core.FrozenDict)
    assert new["params"]["Dense_0"]["kernel"].names == (None, "model")
    assert_close(folded.bind(new)(X[:1]), expected)
    nested = {"params": {"layers_0": new["params"]}}
    assert_close(nn.Sequential([folded]).apply(nested, X[:1]), expected)
    assert_close(folded.apply(new, X[:1], method=Block.encode), expected + 1)
    blank = jax.eval_shape(folded.init, jax.random.key(0), X)
    assert jax.tree.structure(blank) == jax.tree.structure(core.unfreeze(new))
    assert "rsqrt" in jax.jit(Block().apply).lower(variables, X).compile().as_text()
    assert "rsqrt" not in jax.jit(folded.apply).lower(new, X).compile().as_text()
    with pytest.raises(ValueError, match="BatchNorm at BatchNorm_0: this batch norm was folded"):
        folded.apply(new, X, train=True, mutable=["batch_stats"])
    with pytest.raises(ValueError, match="variables that fold returned"):
        folded.apply(variables, X)


def test_another_method():
    before, after, count = fold_linen(Block(), method=Block.encode)
    assert count == 1
    assert_close(after, before)
    with pytest.raises(ValueError, match="fold: method must be a method of Block or its name"):
        fold_linen(Block(), method="decode")


def test_nnx_sharing_transforms_and_subclasses():
    of = layers_for("nnx")

    class Preset(nnx.BatchNorm):
        def __init__(self):
            super().__init__(4, use_running_average=True, rngs=nnx.Rngs(0))

    class Calling(Preset):
        def __call__(self, x):
            return super().__call__(x + 1)

    class Model(nnx.Module):
        def __init__(self):
            self.jitted, self.saved, self.tied, self.branch, self.mapped = (
                nnx.Sequential(*pair(of)) for _ in range(5)
            )
            self.rest = nnx.Sequential(of.dense(), Preset(), of.dense(), Calling())
            self.uncalled = of.dense()
            self.uncalled.kernel = self.tied.layers[0].kernel

        def __call__(self, x):
            def call(block, x):
                return block(x)

            x = nnx.remat(call)(self.saved, nnx.jit(call)(self.jitted, x))
            x = nnx.cond(x.sum() > 0, call, lambda _, x: x, self.branch, self.tied(x))
            return self.rest(nnx.vmap(call, in_axes=(None, 2))(self.mapped, x))

    before, after, count = fold_nnx(Model())
    assert count == 3
    assert_close(after, before)


def test_a_folded_nnx_model_refuses_to_train_and_spares_the_arguments():
    model = nnx.Sequential(*pair(layers_for("nnx")), nnx.Dropout(0.5, deterministic=False))
    rngs = nnx.Rngs(dropout=0)
    folded = jaxnorm.nnx.fold(model, X, rngs=rngs)
    assert rngs.dropout.count[...] == 0
    assert set(nnx.state(folded.layers[1])) == {"shift"}
    assert type(model.layers[1]) is nnx.BatchNorm
    with pytest.raises(ValueError, match="FoldedBatchNorm: this batch norm was folded"):
        nnx.view(folded, use_running_average=False)(X, rngs=rngs)
