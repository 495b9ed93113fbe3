"""Loads timm's ResNet-50 into a model of Flax's layers, and fine-tunes, folds and deploys it.

The task is to tell pieces of two photographs apart. The folded checkpoint is restored in a new
process, which never sees the original weights.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from agreement import require_agreement
from flax import nnx
from huggingface_hub import hf_hub_download
from photographs import crops
from safetensors.numpy import load_file

import jaxnorm

DEPTHS, SIZE = (3, 4, 6, 3), 64
Conv = functools.partial(nnx.Conv, use_bias=False)


class Bottleneck(nnx.Module):
    def __init__(self, inputs: int, width: int, stride: int, rngs: nnx.Rngs):
        self.conv1 = Conv(inputs, width, (1, 1), rngs=rngs)
        self.conv2 = Conv(width, width, (3, 3), stride, padding=1, rngs=rngs)
        self.conv3 = Conv(width, 4 * width, (1, 1), rngs=rngs)
        self.bn1, self.bn2, self.bn3 = (nnx.BatchNorm(n * width, rngs=rngs) for n in (1, 1, 4))
        self.downsample = nnx.List()
        if inputs != 4 * width:
            self.downsample.append(Conv(inputs, 4 * width, (1, 1), stride, rngs=rngs))
            self.downsample.append(nnx.BatchNorm(4 * width, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x))))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(self.bn3(self.conv3(hidden)) + x)


class ResNet50(nnx.Module):
    """Its attributes are named as the checkpoint's keys are, so no key is renamed."""

    def __init__(self, classes: int, rngs: nnx.Rngs):
        self.conv1 = Conv(3, 64, (7, 7), 2, padding=3, rngs=rngs)
        self.bn1, inputs = nnx.BatchNorm(64, rngs=rngs), 64
        for stage, depth in enumerate(DEPTHS):
            width, blocks = 64 * 2**stage, nnx.List()
            for index in range(depth):
                blocks.append(Bottleneck(inputs, width, 2 if stage and not index else 1, rngs))
                inputs = 4 * width
            setattr(self, f"layer{stage + 1}", blocks)
        self.fc = nnx.Linear(inputs, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def abstract_model(classes: int) -> ResNet50:
    return nnx.eval_shape(lambda: ResNet50(classes, nnx.Rngs(0)))


def load(state: dict[str, np.ndarray]) -> ResNet50:
    model = abstract_model(1000)
    jaxnorm.nnx.load_torch(model, state)
    kernel_by_rank = {2: jaxnorm.dense_kernel_from_torch, 4: jaxnorm.conv_kernel_from_torch}
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv | nnx.Linear):
            weight = state[".".join(map(str, (*path, "weight")))]
            layer.kernel.set_value(kernel_by_rank[weight.ndim](weight))
    model.fc.bias.set_value(jax.numpy.asarray(state["fc.bias"]))
    return model


@nnx.jit
def predict(model: ResNet50, images: np.ndarray) -> jax.Array:
    return model(images)


@nnx.jit
def train_step(model: ResNet50, optimizer: nnx.Optimizer, images, labels) -> jax.Array:
    def loss(model: ResNet50) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, gradient = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradient)
    return value


def fine_tune(model: ResNet50, images: np.ndarray, steps: int) -> None:
    model.fc = nnx.Linear(2048, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    model.train()
    before = jax.device_get(nnx.state(model, nnx.BatchStat))
    is_norm = jaxnorm.nnx.norm_mask(model)
    decay = optax.add_decayed_weights(0.01, mask=jax.tree.map(lambda norm: not norm, is_norm))
    optimizer = nnx.Optimizer(model, optax.chain(decay, optax.sgd(0.002)), wrt=nnx.Param)
    labels = np.arange(len(images)) % 2
    losses = [float(train_step(model, optimizer, images, labels)) for _ in range(steps)]
    print(f"No decay on {sum(jax.tree.leaves(is_norm))} arrays. Losses:", np.round(losses, 3))
    if not losses[-1] < losses[0]:
        raise SystemExit("The loss did not fall.")
    require_agreement("Frozen statistics", nnx.state(model, nnx.BatchStat), before, 0)


def restore(folder: Path) -> None:
    images, expected = np.load(folder / "images.npy"), np.load(folder / "logits.npy")
    model = nnx.view(abstract_model(2), use_running_average=True)
    folded = jaxnorm.nnx.fold(model, images)
    nnx.update(folded, ocp.StandardCheckpointer().restore(folder / "folded", nnx.state(folded)))
    if jax.tree.leaves(nnx.state(folded, nnx.BatchStat)):
        raise SystemExit("A batch norm was not folded.")
    require_agreement("Folded logits in a new process", predict(folded, images), expected, 1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="steps of fine-tuning")
    parser.add_argument("--restore", type=Path, help="only restore what a run saved in this folder")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    # An accelerator's default would round the products to fewer bits than PyTorch's CPU keeps.
    jax.config.update("jax_default_matmul_precision", "highest")
    if options.restore:
        return restore(options.restore.resolve())

    import resnet50_torch  # Here, as restoring needs no PyTorch.

    state = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    model = jaxnorm.nnx.convert(load(state), frozen=True)
    images = crops(np.random.default_rng(0), 4, SIZE)
    expected = resnet50_torch.logits(state, images, DEPTHS)
    require_agreement("Logits against PyTorch's", predict(model, images), expected, 1e-4)

    fine_tune(model, images, options.steps)
    folded = jaxnorm.nnx.fold(model, images)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "folded", nnx.state(folded))
        np.save(folder / "images.npy", images)
        np.save(folder / "logits.npy", predict(model, images))
        sys.exit(subprocess.run([sys.executable, __file__, "--restore", folder]).returncode)


if __name__ == "__main__":
    main()
