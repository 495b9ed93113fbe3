"""Trains two of Flax's example models under `intercept`.

    python -m tests.external.upstream_models

Each `models.py` is imported, unedited, from the source distribution of the installed Flax. The
training loops beside them need TensorFlow and its data sets, so the loop and the data are ours.
"""

import importlib.util
import sys
import tempfile

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxnorm
from tests.external.upstream import fetch_source
from tests.helpers.support import assert_close, error, implementations_in, normal

STEPS = 5
KEY = jax.random.key(0, impl="rbg")  # The default generator takes seconds longer to compile.
OPTIMIZER = optax.sgd(0.01, momentum=0.9, nesterov=True)


def models_of(example):
    spec = importlib.util.spec_from_file_location(example.name, example / "models.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def resnet(models):
    labels = np.random.default_rng(0).integers(10, size=8)
    return models.ResNet18(num_classes=10, num_filters=32), normal(0, (8, 64, 64, 3)), labels


def transformer(models):
    widths = {"emb_dim": 64, "qkv_dim": 64, "mlp_dim": 128, "num_heads": 4}
    config = models.TransformerConfig(100, 100, num_layers=2, max_len=32, **widths)
    tokens = np.random.default_rng(0).integers(1, 100, (8, 32))
    return models.TransformerLM(config), tokens, tokens


def make_step(model):
    """One update, mapped as the examples map theirs: the ResNet's norms name the axis."""

    def step(variables, state, inputs, labels, index):
        def loss(params):
            logits, updates = model.apply(
                variables | {"params": params},
                inputs,
                mutable=["batch_stats"],
                rngs={"dropout": jax.random.fold_in(KEY, index)},
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updates

        (value, updates), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        changes, state = OPTIMIZER.update(jax.lax.pmean(gradients, "batch"), state)
        params = optax.apply_updates(variables["params"], changes)
        return {"params": params, **updates}, state, value

    return jax.pmap(step, "batch", in_axes=(0, 0, 0, 0, None))


def train(step, variables, state, *batch):
    """The losses, and the first step's running statistics, which no flipped ReLU has yet moved."""
    losses, statistics = [], []
    for index in range(STEPS):
        variables, state, loss = step(variables, state, *batch, index)
        losses.append(loss.item())
        statistics.append(variables.get("batch_stats"))
    return np.array(losses), statistics[0]


def compare(name, model, inputs, labels):
    variables = nn.unbox(jax.jit(model.init)(KEY, inputs))
    start = variables, OPTIMIZER.init(variables["params"]), inputs, labels
    start = jax.tree.map(lambda array: np.asarray(array)[None], start)
    step = make_step(model)

    expected, their_statistics = train(step, *start)
    with jaxnorm.intercept():
        losses, statistics = train(step, *start)
        used = implementations_in(step, *start, 0)
    print(f"{name}: losses {losses.round(4)}, within {error(losses, expected):.1e} of Flax's")
    print(f"{name}: ran on {sorted(used)}", flush=True)
    assert used == {("forward", "numba"), ("backward", "numba")}
    assert not implementations_in(step, *start, 0), "the run outside intercept was not Flax's"
    assert losses[-1] < losses[0]
    assert_close(losses, expected, 1e-4)
    assert_close(statistics, their_statistics, 1e-5)


def main():
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        examples = fetch_source(folder) / "examples"
        for name, build in (("imagenet", resnet), ("lm1b", transformer)):
            compare(name, *build(models_of(examples / name)))


if __name__ == "__main__":
    main()
