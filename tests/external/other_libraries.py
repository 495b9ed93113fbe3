"""Runs models from Equinox, Haiku and Keras, and a Llama, under `fuse`. It needs those libraries.

    python -m tests.external.other_libraries [equinox haiku keras llama]

Each model has to get the CPU kernels for all of its norms, to match itself in values, state and
derivatives to second order, and to be right at a mean of 1e4.
"""

import argparse
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from tests.helpers.support import error, normal

IMAGES = (4, 6, 6, 8)


class Model(NamedTuple):
    forward: Callable
    """From the parameters and x to the output and any new state."""
    parameters: object
    shape: tuple[int, ...]
    calls: str
    """The calls that `fuse` should make of it."""
    large_mean: Callable
    """From x to a norm of x itself, by the same library."""
    exact: Callable
    """The same in NumPy."""


def _standardize(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def equinox():
    import equinox as eqx

    class Net(eqx.Module):
        layers: list

        def __call__(self, x, state):
            conv, batch, group, layer, rms = self.layers
            h, state = batch(conv(x), state)
            h = jax.nn.silu(group(conv(jax.nn.relu(h + x))))
            h = jax.vmap(layer)(h.reshape(len(h), -1).T)
            return jax.vmap(rms)(jnp.cumsum(h, 1)), state

    def build():
        conv = eqx.nn.Conv2d(8, 8, 3, padding=1, key=jax.random.key(0))
        batch = eqx.nn.BatchNorm(8, "batch", mode="batch")
        others = eqx.nn.GroupNorm(2, 8), eqx.nn.LayerNorm(8), eqx.nn.RMSNorm(8)
        return Net([conv, batch, *others])

    net, state = eqx.nn.make_with_state(build)()
    parameters, static = eqx.partition(net, eqx.is_inexact_array)

    def forward(parameters, x):
        mapped = jax.vmap(eqx.combine(parameters, static), (0, None), (0, None), axis_name="batch")
        return mapped(x, state)

    calls = "batch_norm_add_relu group_norm_silu layer_norm rms_norm"
    return Model(
        forward,
        parameters,
        (4, 8, 6, 6),
        calls,
        jax.vmap(eqx.nn.GroupNorm(2, 8)),
        lambda x: _standardize(x.reshape(4, 2, -1), -1, 1e-5).reshape(x.shape),
    )


def equinox_leaves_running_averages():
    """Its default batch norm divides by averages that include this batch: no batch norm."""
    import equinox as eqx

    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="ema")
    mapped = jax.vmap(layer, (0, None), (0, None), axis_name="batch")

    def forward(x):
        return mapped(2 * x, mapped(x, state)[1])[0], jaxnorm.rms_norm(x)

    x = normal(0, (4, 8, 36))
    found, expected = (jax.jit(f)(x) for f in (jaxnorm.fuse(forward), forward))
    assert _calls(jaxnorm.fuse(forward), x) == {"rms_norm"}
    np.testing.assert_array_equal(found[0], expected[0])
    print("equinox: batch norm on running averages is left as it is")


def haiku():
    import haiku as hk

    def batch_norm(x):
        return hk.BatchNorm(True, True, 0.9)(x, is_training=True)

    def net(x):
        h = jax.nn.relu(batch_norm(hk.Conv2D(8, 3)(x)) + x)
        h = jax.nn.silu(hk.GroupNorm(2)(hk.Conv2D(8, 3)(h)))
        h = jax.nn.mish(hk.InstanceNorm(True, True)(hk.Conv2D(8, 3)(h)))
        h = hk.LayerNorm(-1, True, True, use_fast_variance=True)(hk.Linear(8)(h))
        return hk.RMSNorm(-1)(hk.Linear(8)(h))

    def pure(function):
        transformed = hk.without_apply_rng(hk.transform_with_state(function))
        parameters, state = jax.jit(transformed.init)(jax.random.key(0), jnp.ones(IMAGES))
        return lambda parameters, x: transformed.apply(parameters, state, x), parameters

    alone, own = pure(batch_norm)
    calls = "batch_norm_add_relu group_norm_silu instance_norm_elementwise layer_norm rms_norm"
    return Model(
        *pure(net),
        IMAGES,
        calls,
        lambda x: alone(own, x)[0],
        lambda x: _standardize(x, (0, 1, 2), 1e-5),
    )


def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)

    def conv(x):
        return layers.Conv2D(8, 3, padding="same")(x)

    x = keras.Input(IMAGES[1:])
    h = layers.ReLU()(layers.BatchNormalization()(conv(x)) + x)
    h = layers.Activation("silu")(layers.GroupNormalization(2)(conv(h)))
    h = layers.Activation("gelu")(layers.LayerNormalization()(conv(h)))
    model = keras.Model(x, layers.RMSNormalization()(conv(h)))
    alone = keras.Model(x, layers.BatchNormalization()(x))

    def values(variables):
        return [variable.value for variable in variables]

    def run(model, parameters, x):
        state = values(model.non_trainable_variables)
        return model.stateless_call(parameters, state, x, training=True)

    return Model(
        lambda parameters, x: run(model, parameters, x),
        values(model.trainable_variables),
        IMAGES,
        "batch_norm_add_relu group_norm_silu layer_norm_elementwise rms_norm",
        lambda x: run(alone, values(alone.trainable_variables), x)[0],
        lambda x: _standardize(x, (0, 1, 2), 1e-3),
    )


def llama(width=32, depth=2):
    def rms_norm(x, weight):
        wide = x.astype(jnp.promote_types(x.dtype, "float32"))
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
        return weight * wide.astype(x.dtype)

    def rotate(x):
        angles = jnp.arange(x.shape[1])[:, None] * 1e4 ** -jnp.linspace(0, 1, x.shape[2] // 2)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    @jax.checkpoint
    def block(x, layer):
        (first, second), (q, k, v, out, gate, up, down) = layer
        h = rms_norm(x, first)
        scores = rotate(h @ q) @ rotate(h @ k).mT / width**0.5
        x += jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool)) @ (h @ v) @ out
        h = rms_norm(x, second)
        return x + (jax.nn.silu(h @ gate) * (h @ up)) @ down, None

    def forward(parameters, x):
        *layers, last = parameters
        return rms_norm(jax.lax.scan(block, x, layers)[0], last)

    matrices = normal(1, (depth, 7, width, width), "float32") / width**0.5
    parameters = np.ones((depth, 2, width), "float32"), matrices, np.ones(width, "float32")
    return Model(
        forward,
        parameters,
        (4, 8, width),
        "rms_norm add_rms_norm",
        lambda x: rms_norm(x, 1.0),
        lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
    )


def _calls(function, *args):
    choices = jaxnorm.which_implementation(function, *args)
    ours = [choice for choice in choices if not choice.reason.startswith("fuse left")]
    assert all(choice.implementation == "numba" for choice in ours), ours
    return {choice.layer for choice in ours}


def _derivatives(forward, parameters, x):
    """The output, the state and the gradient, and their derivatives in one direction."""

    def loss(parameters, x):
        results = forward(parameters, x)
        return jnp.sin(jax.tree.leaves(results)[0]).sum(), results

    gradient = jax.grad(loss, (0, 1), has_aux=True)
    both = jax.jvp(gradient, (parameters, x), jax.tree.map(jnp.cos, (parameters, x)))
    return [leaf for leaf in jax.tree.leaves(both) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def check(build):
    model = build()
    x = normal(0, model.shape)
    parameters = jax.tree.map(lambda p: p + normal(2, p.shape) / 8, model.parameters)
    fused = jaxnorm.fuse(model.forward)
    calls = _calls(fused, parameters, x)
    assert calls == set(model.calls.split()), calls

    run = jax.jit(_derivatives, static_argnums=0)
    found, expected = (run(f, parameters, x) for f in (fused, model.forward))
    # Both sides round in float32. Some gradients are 0 but for that, so all share one scale.
    scale = float(np.median([np.abs(leaf).max() for leaf in expected]))
    pairs = zip(found, expected, strict=True)
    mismatch = max(error(a, b, max(scale, np.abs(b).max())) for a, b in pairs)

    shifted = x + np.float32(1e4)
    exact = model.exact(shifted.astype("float64"))
    before, after = (
        error(jax.jit(f)(shifted), exact)
        for f in (model.large_mean, jaxnorm.fuse(model.large_mean))
    )
    print(
        f"{build.__name__}: {', '.join(sorted(calls))}. To second order it differs by "
        f"{mismatch:.0e}. At a mean of 1e4 the error goes from {before:.0e} to {after:.0e}."
    )
    assert mismatch < 1e-4
    assert after < 1e-6


if __name__ == "__main__":
    builders = {build.__name__: build for build in (equinox, haiku, keras, llama)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=builders)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    for name in parser.parse_args().names or builders:
        check(builders[name])
        if name == "equinox":
            equinox_leaves_running_averages()
