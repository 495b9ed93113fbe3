"""`jaxnorm.nnx.convert`."""

import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, implementations_in, normal

pytestmark = pytest.mark.usefixtures("lenient")
X = normal(0, (3, 5, 4))


def every_norm(library):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        library.BatchNorm(4, momentum=0.5, scale_init=jax.nn.initializers.normal(1), rngs=rngs),
        library.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
        library.LayerNorm(4, epsilon=0.1, use_bias=False, rngs=rngs),
        library.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
        library.RMSNorm(4, rngs=rngs),
        library.GroupNorm(4, 2, rngs=rngs),
        library.InstanceNorm(4, use_scale=False, rngs=rngs),
    )


def test_every_norm_becomes_the_one_that_we_build():
    theirs, built = every_norm(nnx), every_norm(jaxnorm.nnx)
    ours = jaxnorm.nnx.convert(theirs)
    assert [type(layer) for layer in ours.layers] == [type(layer) for layer in built.layers]
    assert [vars(layer).keys() for layer in ours.layers] == [vars(x).keys() for x in built.layers]
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(built))
    step = nnx.jit(lambda model: model(X))
    y = step(ours)
    assert type(theirs.layers[0]) is nnx.BatchNorm
    assert not theirs.layers[0].mean[...].any()
    assert_close((y, ours.layers[0].var[...]), (step(theirs), theirs.layers[0].var[...]), 1e-5)


def test_sharing_metadata_and_modes_are_kept():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.BatchNorm(4, scale_metadata={"tag": "kept"}, rngs=rngs)
            self.second = nnx.LayerNorm(4, rngs=rngs)
            self.second.scale = self.first.scale
            self.again = nnx.data(({"norm": self.first},))

    model = Model(nnx.Rngs(0))
    model.eval()
    ours = jaxnorm.nnx.convert(jaxnorm.nnx.convert(model))
    assert type(ours.first) is jaxnorm.nnx.BatchNorm
    assert ours.again[0]["norm"] is ours.first
    assert ours.second.scale is ours.first.scale
    assert ours.first.scale.tag == "kept"
    assert ours.first.use_running_average


def test_subclasses():
    class Preset(nnx.LayerNorm):
        def __init__(self):
            super().__init__(4, rngs=nnx.Rngs(0))

        def twice(self, x):
            return 2 * self(x)

    class Calling(Preset):
        def __call__(self, x):
            return super().__call__(x) + 1

    class Clashing(Preset):
        activation = "relu"

    preset, calling, clashing = jaxnorm.nnx.convert([Preset(), Calling(), Clashing()])
    assert isinstance(preset, Preset)
    assert isinstance(preset, jaxnorm.nnx.LayerNorm)
    far = np.array([40000, 40001, 40002, 40003], "float32")
    assert_close(nnx.jit(Preset.twice)(preset, far), np.array([-6, -2, 2, 6]) / np.sqrt(5))
    assert (type(calling), type(clashing)) == (Calling, Clashing)


def test_a_converted_subclass_can_be_pickled(monkeypatch):
    kind = type("Wide", (nnx.LayerNorm,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Wide", kind)
    layer = jaxnorm.nnx.convert(kind(4, rngs=nnx.Rngs(0)))
    loaded = pickle.loads(pickle.dumps(layer))
    assert type(loaded) is type(layer)
    np.testing.assert_array_equal(loaded(X), layer(X))


def test_a_bare_stacked_or_abstract_layer(implementation):
    def make(key):
        return nnx.LayerNorm(64, rngs=nnx.Rngs(key))

    stacked = nnx.vmap(make)(jax.random.split(jax.random.key(0)))
    ours = jaxnorm.nnx.convert(stacked, implementation=implementation)
    mapped, x = nnx.vmap(lambda layer, x: layer(x)), normal(0, (2, 64, 64))
    assert_close(mapped(ours, x), mapped(stacked, x))
    assert implementations_in(mapped, ours, x) == {("forward", implementation)}
    assert type(jaxnorm.nnx.convert(nnx.eval_shape(lambda: make(0)))) is jaxnorm.nnx.LayerNorm


def test_a_linen_module_is_refused():
    with pytest.raises(TypeError, match=r"convert: the model must be an nnx\.Module"):
        jaxnorm.nnx.convert(nn.LayerNorm())


def test_it_warns_if_there_is_nothing_to_convert():
    with pytest.warns(UserWarning, match="convert: no layer was replaced.*jaxnorm.fuse") as caught:
        jaxnorm.nnx.convert(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    assert caught[0].filename == __file__
