"""A folded model's checkpoint loads where the unfolded weights are not at hand."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx, serialization

import jaxnorm
from tests.helpers.support import assert_close, normal
from tests.tools.test_fold import randomized

pytestmark = pytest.mark.usefixtures("lenient")
X = normal(0, (3, 4))
SHAPE = jax.ShapeDtypeStruct((1, 4), "float32")


class Model(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        x = jaxnorm.BatchNorm(True, activation="tanh", name="first")(nn.relu(x))
        x = nn.BatchNorm(True, name="second")(nn.Dense(4)(x))
        return nn.BatchNorm(True, name="third")(nn.Dense(4, dtype=self.dtype)(x))


def linen_variables(model):
    abstract = jax.eval_shape(model.init, jax.random.key(0), X)
    return abstract, randomized(abstract)


def nnx_models():
    def make():
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm)

    nnx.update(model := make(), randomized(nnx.state(model)))
    return nnx.eval_shape(make), model


def test_linen_is_rebuilt_from_abstract_variables_or_a_pickle():
    abstract, variables = linen_variables(model := Model())
    folded, new = jaxnorm.fold(model, variables, X)
    rebuilt, shapes = jaxnorm.fold(model, abstract, SHAPE)
    assert shapes == jax.eval_shape(lambda: new)
    assert list(new["batch_stats"]) == ["first"]
    restored = serialization.from_bytes(shapes, serialization.to_bytes(new))
    for module in (rebuilt, pickle.loads(pickle.dumps(folded))):
        assert module == folded
        assert_close(jax.jit(module.apply)(restored, X), jax.jit(model.apply)(variables, X))


def test_nnx_is_rebuilt_from_an_abstract_model_or_a_pickle():
    abstract, model = nnx_models()
    folded, rebuilt = jaxnorm.nnx.fold(model, X), jaxnorm.nnx.fold(abstract, SHAPE)
    assert nnx.state(rebuilt) == jax.eval_shape(lambda: nnx.state(folded))
    nnx.update(rebuilt, nnx.to_pure_dict(nnx.state(folded)))
    for module in (rebuilt, pickle.loads(pickle.dumps(folded))):
        assert_close(module(X), model(X))


def test_a_linen_checkpoint_whose_kernel_overflowed_does_not_fit():
    abstract, variables = linen_variables(model := Model(jnp.float16))
    variables["params"]["third"]["scale"] *= 1e6
    folded, new = jaxnorm.fold(model, variables, X)
    with pytest.raises(ValueError, match=r"at third: .*no `shift`.*pickle it"):
        jax.eval_shape(jaxnorm.fold(model, abstract, SHAPE)[0].apply, new, X)
    assert jax.eval_shape(pickle.loads(pickle.dumps(folded)).apply, new, X).shape == X.shape


@pytest.mark.parametrize("source", ["abstract", "concrete"])
def test_an_nnx_checkpoint_that_was_not_folded_does_not_fit(source):
    abstract, model = nnx_models()
    rebuilt = jaxnorm.nnx.fold(abstract if source == "abstract" else model, X)
    with pytest.raises(ValueError, match=r"no `shift`.*pickle it"):
        nnx.update(rebuilt, nnx.state(model))
        rebuilt(X)
