"""Trains a small ResNet with jaxnorm.BatchNorm on scikit-learn's handwritten digits."""

import argparse
import functools
from pathlib import Path

import digits_config
import flax.linen as nn
import jax
import numpy as np
import optax
from digits_config import Config, ConfigError
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from timing import median_times
from tqdm import trange

import jaxnorm


class ResNet(nn.Module):
    config: digits_config.Model
    norm: type[nn.BatchNorm] = jaxnorm.BatchNorm
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        dtype, momentum = self.config.dtype, self.config.momentum
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), use_bias=False, dtype=dtype)
        norm = functools.partial(
            self.norm, not train, momentum=momentum, dtype=dtype, axis_name=self.axis_name
        )
        for stage, width in enumerate(self.config.widths):
            x = nn.relu(norm()(conv(width, strides=2 if stage else 1)(x)))
            for _ in range(self.config.blocks):
                hidden = nn.relu(norm()(conv(width)(x)))
                x = nn.relu(x + norm()(conv(width)(hidden)))
        return nn.Dense(10)(x.mean((1, 2)))


def make_step(config: Config, norm: type[nn.BatchNorm], optimizer, mesh):
    """One jitted update. On several devices each takes a share of the batch."""
    model = ResNet(config.model, norm, "batch" if mesh.size > 1 else None)

    def losses(variables, images, labels):
        logits, updates = model.apply(variables, images, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels), updates

    if mesh.size > 1:
        whole, split = jax.P(), jax.P("batch")
        losses = jax.shard_map(
            losses, mesh=mesh, in_specs=(whole, split, split), out_specs=(split, whole)
        )

    @jax.jit
    def step(variables, state, images, labels):
        def loss(params):
            values, updates = losses(variables | {"params": params}, images, labels)
            return values.mean(), updates

        (value, updates), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        changes, state = optimizer.update(gradients, state, variables["params"])
        return (
            {"params": optax.apply_updates(variables["params"], changes), **updates},
            state,
            value,
        )

    return step


def make_mesh(count: int) -> jax.sharding.Mesh:
    if count > 1:
        jax.config.update("jax_num_cpu_devices", min(count, 64))
    if count > jax.device_count():
        raise ConfigError(f"training.devices = {count}, but JAX has {jax.device_count()}.")
    return jax.sharding.Mesh(jax.devices()[:count], ("batch",))


def train(config: Config) -> None:
    training, digits = config.training, load_digits()
    mesh = make_mesh(training.devices)
    images, test_images, labels, test_labels = train_test_split(
        digits.images[..., None].astype("float32") / 16,
        digits.target,
        test_size=training.held_out,
        random_state=config.seed,
        stratify=digits.target,
    )
    batches = len(images) // training.batch_size
    if batches == 0:
        raise ConfigError(
            f"training.batch_size = {training.batch_size}, but only "
            f"{len(images)} images are left to train on."
        )

    model = ResNet(config.model)
    schedule = optax.cosine_decay_schedule(training.learning_rate, training.epochs * batches)
    optimizer = optax.adamw(schedule, weight_decay=training.weight_decay)
    variables = jax.jit(model.init, static_argnums=2)(
        jax.random.key(config.seed), images[:2], False
    )
    everywhere = jax.NamedSharding(mesh, jax.P())
    variables, state = jax.device_put((variables, optimizer.init(variables["params"])), everywhere)
    step, flax_step = (
        make_step(config, norm, optimizer, mesh) for norm in (jaxnorm.BatchNorm, nn.BatchNorm)
    )

    random = np.random.default_rng(config.seed)
    for _ in (progress := trange(training.epochs, unit="epoch")):
        for batch in random.permutation(len(images))[: batches * training.batch_size].reshape(
            batches, -1
        ):
            variables, state, loss = step(variables, state, images[batch], labels[batch])
            # Steps that pile up on simulated devices can starve each other's collectives.
            loss.block_until_ready()
        progress.set_postfix(loss=f"{loss:.4f}")

    logits = jax.jit(model.apply, static_argnums=2)(variables, test_images, False)
    correct = int((np.argmax(logits, -1) == test_labels).sum())
    print(f"Held-out accuracy: {correct / len(test_labels):.2%} ({correct} of {len(test_labels)})")
    arguments = (variables, state, images[batch], labels[batch])
    choices = jaxnorm.which_implementation(step, *arguments)
    print(
        "Implementation:", "; ".join(sorted({f"{c.implementation} ({c.reason})" for c in choices}))
    )
    ours, theirs = median_times((step, flax_step), arguments)
    print(f"Step time: {ours:.1f} ms with jaxnorm.BatchNorm, {theirs:.1f} ms with Flax's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file, such as configs/digits.toml")
    path = parser.parse_args().config
    try:
        train(digits_config.load(path))
    except ConfigError as error:
        parser.exit(2, f"{path}: {error}\n")


if __name__ == "__main__":
    main()
