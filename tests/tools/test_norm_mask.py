"""`norm_mask`, on models whose names would mislead, and in optax."""

import operator

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import core, nnx, traverse_util

import jaxnorm
from tests.helpers.support import normal

pytestmark = pytest.mark.usefixtures("lenient")
X = normal(0, (2, 3, 4))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.Dense(4, name="norm")(x)
        return nn.RMSNorm(name="a", scale_init=nn.with_partitioning(nn.ones, (None,)))(x), None


class Gated(nn.LayerNorm):
    @nn.compact
    def __call__(self, x):
        return super().__call__(x) * self.param("gate", nn.ones, ()) + nn.Dense(4)(x)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        jitted = nn.jit(Block)
        x = jitted(name="first")(jitted(name="second")(x)[0])[0]
        x = nn.scan(Block, **stacked, metadata_params={nn.PARTITION_NAME: None})(name="stack")(x)[0]
        x = jaxnorm.ConvBatchNorm(4, 1, use_bias=False, name="conv")(x, not train)
        x = nn.WeightNorm(nn.Dense(4), name="wrapper")(nn.Dropout(0.5)(x, not train))
        return Gated(use_bias=False, name="gated")(x) * self.param("scale", nn.ones, ())


def marked(mask):
    return {path for path, value in traverse_util.flatten_dict(mask, sep=".").items() if value}


@pytest.mark.parametrize("container", [dict, core.freeze])
def test_linen_norms_are_found_by_class(container):
    variables = container(jax.eval_shape(lambda: Model().init(jax.random.key(0), X, False)))
    mask = jaxnorm.norm_mask(Model(), variables, X, train=True)
    assert jax.tree.structure(mask) == jax.tree.structure(variables["params"])
    assert marked(nn.unbox(mask)) == {
        *(f"{block}.a.scale" for block in ("first", "second", "stack")),
        *("conv.scale", "wrapper.Dense_0/kernel/scale", "gated.scale", "gated.gate"),
    }


def test_nnx_norms_are_found_by_class():
    def make():
        rngs = nnx.Rngs(0)
        model = nnx.Dict(
            norm=nnx.Linear(4, 4, rngs=rngs),
            conv=jaxnorm.nnx.ConvBatchNorm(4, 4, 1, use_bias=False, rngs=rngs),
            wrapper=jaxnorm.nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
            tied=nnx.RMSNorm(4, rngs=rngs),
        )
        model.norm.bias = model.tied.scale
        return model

    flat = nnx.to_flat_state(jaxnorm.nnx.norm_mask(nnx.eval_shape(make)))
    assert {path[:2] for path, value in flat if value} == {
        ("conv", "scale"),
        ("wrapper", "scales"),
        ("norm", "bias"),
    }


def test_optax_decays_all_but_the_norms(api):
    def decay(mask):
        return optax.add_decayed_weights(-0.5, jax.tree.map(operator.not_, mask))

    if api == "linen":
        variables = Block().init(jax.random.key(0), X)
        params, rule = variables["params"], decay(jaxnorm.norm_mask(Block(), variables, X))
        updates, _ = rule.update(jax.tree.map(np.zeros_like, params), rule.init(params), params)
        after = nn.unbox(optax.apply_updates(params, updates))
        old, kernel, scale = params["norm"]["kernel"], after["norm"]["kernel"], after["a"]["scale"]
    else:
        model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
        old = model.layers[0].kernel[...]
        optimizer = nnx.Optimizer(model, decay(jaxnorm.nnx.norm_mask(model)), wrt=nnx.Param)
        zeros = jax.tree.map(np.zeros_like, nnx.state(model, nnx.Param))
        nnx.jit(nnx.Optimizer.update)(optimizer, model, zeros)
        kernel, scale = model.layers[0].kernel[...], model.layers[1].scale[...]
    np.testing.assert_array_equal(kernel, old / 2)
    np.testing.assert_array_equal(scale, 1)


def test_mistakes_are_named():
    variables = jax.eval_shape(nn.Dense(4).init, jax.random.key(0), X)
    with pytest.warns(UserWarning, match="no parameter belongs to a norm") as caught:
        jaxnorm.norm_mask(nn.Dense(4), variables, X)
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="norm_mask: variables must hold 'params'"):
        jaxnorm.norm_mask(nn.Dense(4), variables["params"], X)
