"""The time of a second-order check, in both modes, of a network with a million parameters."""

import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from jaxnorm.testing import check_gradients

WIDTHS = (784, 640, 512, 384)
CLASSES, BATCH = 10, 32


def loss(params, x, labels):
    for layer in params["hidden"]:
        x = jax.nn.relu(jaxnorm.layer_norm(x @ layer["kernel"], layer["scale"], layer["bias"]))
    return -jnp.mean(jax.nn.log_softmax(x @ params["head"])[jnp.arange(BATCH), labels])


def main():
    random = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(random.normal(size=shape) / np.sqrt(shape[0]), jnp.float32)

    hidden = [
        {"kernel": normal(inputs, width), "scale": jnp.ones(width), "bias": jnp.zeros(width)}
        for inputs, width in itertools.pairwise(WIDTHS)
    ]
    params = {"hidden": hidden, "head": normal(WIDTHS[-1], CLASSES)}
    args = params, normal(BATCH, WIDTHS[0]), jnp.arange(BATCH) % CLASSES

    start = time.perf_counter()
    report = check_gradients(loss, args)
    seconds = time.perf_counter() - start
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{count:,} parameters, {seconds:.1f} s with compilation\n{report}")
    return int(not report)


if __name__ == "__main__":
    sys.exit(main())
