"""What a new user gets wrong. Each error has to say what to do."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from flax.errors import FlaxError

import jaxnorm

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).standard_normal((4, 5, 5, 8), "float32")
CHANNELS_FIRST = IMAGES.transpose(0, 3, 1, 2)
TOKENS = IMAGES[:, 0]


def assert_advice(mistake, advice):
    with pytest.raises((TypeError, ValueError, FlaxError), match=re.escape(advice)):
        mistake()


def trained():
    return jaxnorm.BatchNorm(False).init(KEY, IMAGES)


FUNCTIONS = {
    "a wrong width": (
        lambda: jaxnorm.layer_norm(IMAGES, np.ones(6)),
        "Give scale the shape (8,).",
    ),
    "channels first": (
        lambda: jaxnorm.batch_norm(CHANNELS_FIRST, np.ones(8)),
        "It would fit axis 1: if the features are there, name that as their axis.",
    ),
    "reduction_axes without feature_axes": (
        lambda: jaxnorm.layer_norm(TOKENS, np.ones((5, 8)), reduction_axes=(1, 2)),
        "It would fit axes (1, 2)",
    ),
    "normalized_shape": (
        lambda: jaxnorm.layer_norm(TOKENS, (8,)),
        "looks like a normalized_shape. Leave it out",
    ),
    "eps": (lambda: jaxnorm.rms_norm(TOKENS, eps=1e-6), "Pass it as epsilon."),
    "eps in batch norm": (lambda: jaxnorm.batch_norm(TOKENS, eps=1e-6), "Pass it as epsilon."),
    "weight": (lambda: jaxnorm.instance_norm(IMAGES, weight=np.ones(8)), "Pass it as scale."),
    "axis": (lambda: jaxnorm.layer_norm(TOKENS, axis=1), "such as reduction_axes"),
    "training": (
        lambda: jaxnorm.batch_norm(TOKENS, training=True),
        "to train, call batch_norm(x), and to test, batch_norm_inference(x, mean, var).",
    ),
    "a layer's mode": (
        lambda: jaxnorm.layer_norm(TOKENS, use_running_average=False),
        "layer_norm is the same in training and in testing.",
    ),
    "affine": (
        lambda: jaxnorm.group_norm(IMAGES, num_groups=2, affine=False),
        "scale and bias are applied if you pass them.",
    ),
    "axis in batch norm": (lambda: jaxnorm.batch_norm(TOKENS, axis=1), "such as feature_axes."),
    "dim": (lambda: jaxnorm.l2_normalize(TOKENS, dim=1), "such as axis."),
    "eps where there is none": (
        lambda: jaxnorm.normalize(TOKENS, 0.0, 1.0, eps=1e-6),
        "normalize has no epsilon: leave it out.",
    ),
    "no epsilon": (lambda: jaxnorm.rms_norm(TOKENS, epsilon=None), "A usual value is 1e-5."),
    "None for all axes": (lambda: jaxnorm.moments(TOKENS, None), "pass (0, 1, 2)."),
    "a result left packed": (
        lambda: jaxnorm.layer_norm(jaxnorm.batch_norm(TOKENS)),
        "unpack it and pass the first.",
    ),
    "groups that do not divide": (
        lambda: jaxnorm.group_norm(IMAGES, num_groups=3),
        "Use one of [1, 2, 4, 8]",
    ),
    "a misspelt activation": (
        lambda: jaxnorm.layer_norm(TOKENS, activation="ReLU"),
        "must be one of relu, relu6",
    ),
}

LINEN = {
    "no mutable": (
        lambda: jaxnorm.BatchNorm(False).apply(trained(), IMAGES),
        "pass mutable=['batch_stats']",
    ),
    "no mode": (
        lambda: jaxnorm.BatchNorm().init(KEY, IMAGES),
        '"use_running_average" must be passed to the constructor or at call time',
    ),
    "a width for the epsilon": (
        lambda: jaxnorm.LayerNorm(8).init(KEY, TOKENS),
        "looks like a width. A linen layer reads that from x: leave it out.",
    ),
    "a shape for the epsilon": (
        lambda: jaxnorm.RMSNorm((5, 8)).init(KEY, TOKENS),
        "looks like a width",
    ),
    "a mask of the wrong rank": (
        lambda: jaxnorm.LayerNorm().init(KEY, TOKENS, mask=np.ones((4, 5), bool)),
        "Pass mask[..., None].",
    ),
    "the default groups on few channels": (
        lambda: jaxnorm.GroupNorm().init(KEY, IMAGES),
        "Use one of [1, 2, 4, 8]",
    ),
    "groups with channels first": (
        lambda: jaxnorm.GroupNorm(4).init(KEY, CHANNELS_FIRST),
        "set feature_axis if the channels are on another axis",
    ),
    "a group size beside the default groups": (
        lambda: jaxnorm.GroupNorm(group_size=4).init(KEY, IMAGES),
        "pass num_groups=None",
    ),
    "an unbound axis_name": (
        lambda: jaxnorm.BatchNorm(False, axis_name="batch").apply(trained(), IMAGES, mutable=True),
        "leave axis_name=None",
    ),
    "a momentum in percent": (
        lambda: jaxnorm.BatchNorm(False, momentum=99).init(KEY, IMAGES),
        "It is the weight of the old value, such as 0.99",
    ),
}

NNX = {
    "a wrong width": (
        lambda rngs: jaxnorm.nnx.LayerNorm(6, rngs=rngs)(TOKENS),
        "Set num_features",
    ),
    "groups that do not divide": (
        lambda rngs: jaxnorm.nnx.GroupNorm(8, 3, rngs=rngs),
        "Use one of [1, 2, 4, 8]",
    ),
    "a mask of the wrong rank": (
        lambda rngs: jaxnorm.nnx.BatchNorm(8, rngs=rngs)(IMAGES, mask=np.ones(4, bool)),
        "Pass mask[..., None, None, None].",
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_with_a_function(name):
    assert_advice(*FUNCTIONS[name])


@pytest.mark.parametrize("name", LINEN)
def test_in_linen(name):
    assert_advice(*LINEN[name])


@pytest.mark.parametrize("name", NNX)
def test_in_nnx(name):
    mistake, advice = NNX[name]
    assert_advice(lambda: mistake(nnx.Rngs(0)), advice)


def test_what_resembles_a_mistake_is_accepted():
    x = np.array([-6.0, 6.0], "float32")
    np.testing.assert_allclose(jaxnorm.layer_norm(x, epsilon=64), [-0.6, 0.6], rtol=1e-6)
    np.testing.assert_allclose(jaxnorm.layer_norm(x, (2, 3), epsilon=0), [-2, 3], rtol=1e-6)
