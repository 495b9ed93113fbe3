"""Loads timm's ResNet-18 into NNX, checks it against PyTorch, and folds its batch norms."""

import argparse
import functools

import jax
import numpy as np
import optax
import resnet18_torch
import torch
from agreement import require_agreement
from flax import nnx
from huggingface_hub import hf_hub_download
from photographs import crops
from safetensors.numpy import load_file
from timing import median_times

import jaxnorm

LEARNING_RATE = 1e-3
Conv = functools.partial(nnx.Conv, use_bias=False)
# PyTorch's defaults: its momentum of 0.1 is the weight of the new value.
BatchNorm = functools.partial(jaxnorm.nnx.BatchNorm, momentum=0.9, unbiased_variance=True)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        self.conv1 = Conv(inputs, outputs, (3, 3), stride, padding=1, rngs=rngs)
        self.bn1 = BatchNorm(outputs, activation="relu", rngs=rngs)
        self.conv2 = Conv(outputs, outputs, (3, 3), padding=1, rngs=rngs)
        self.bn2 = BatchNorm(outputs, activation="relu", rngs=rngs)
        self.downsample = nnx.List()
        if stride > 1:
            self.downsample.append(Conv(inputs, outputs, (1, 1), stride, rngs=rngs))
            self.downsample.append(BatchNorm(outputs, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.conv2(self.bn1(self.conv1(x)))
        for layer in self.downsample:
            x = layer(x)
        return self.bn2(hidden, residual=x)


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def stage(inputs: int, outputs: int, stride: int) -> nnx.List:
            return nnx.List(
                [Block(inputs, outputs, stride, rngs), Block(outputs, outputs, 1, rngs)]
            )

        self.conv1 = Conv(3, 64, (7, 7), 2, padding=3, rngs=rngs)
        self.bn1 = BatchNorm(64, activation="relu", rngs=rngs)
        self.layer1, self.layer2 = stage(64, 64, 1), stage(64, 128, 2)
        self.layer3, self.layer4 = stage(128, 256, 2), stage(256, 512, 2)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(self.bn1(self.conv1(x)), (3, 3), (2, 2), padding=[(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def key(*path) -> str:
    return ".".join(map(str, path))


def load(state: dict[str, np.ndarray]) -> ResNet18:
    """The model's attributes are named as the checkpoint's keys are, so no key is renamed."""
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    jaxnorm.nnx.load_torch(model, state)
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv):
            layer.kernel.set_value(jaxnorm.conv_kernel_from_torch(state[key(*path, "weight")]))
    model.fc.kernel.set_value(jaxnorm.dense_kernel_from_torch(state["fc.weight"]))
    model.fc.bias.set_value(jax.numpy.asarray(state["fc.bias"]))
    return model


def load_both(state: dict[str, np.ndarray], training: bool) -> tuple[ResNet18, torch.nn.Module]:
    reference = resnet18_torch.ResNet18().train(training)
    reference.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return nnx.view(load(state), use_running_average=not training), reference


def channels_first(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous()


def compiled(model: ResNet18):
    """The weights are arguments, as in `nnx.jit`, but the model is taken apart only once."""
    graph, state = nnx.split(model)
    return functools.partial(jax.jit(lambda state, x: nnx.merge(graph, state)(x)), state)


@nnx.jit
def train_step(model: ResNet18, optimizer: nnx.Optimizer, images, labels) -> None:
    def loss(model: ResNet18) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def compare_statistics(title: str, model: ResNet18, reference: torch.nn.Module, limit: float):
    statistics = {
        key(*path[:-1], f"running_{path[-1]}"): variable[...]
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.BatchStat))
    }
    buffers = {name: value for name, value in reference.named_buffers() if "running" in name}
    require_agreement(f"Running statistics after {title}", statistics, buffers, limit)


def compare_training(state: dict[str, np.ndarray], random: np.random.Generator) -> None:
    batches = [(crops(random, 4, 64), random.integers(1000, size=4)) for _ in range(3)]
    model, reference = load_both(state, training=True)
    forward = nnx.jit(ResNet18.__call__)
    for images, _ in batches:
        forward(model, images)
        reference(channels_first(images))
    compare_statistics("three training steps on fixed weights", model, reference, 1e-4)

    # In float32, rounding flips a ReLU here and there. That changes the gradient enough for even
    # PyTorch to stray by more than 1e-4 from its own float64 result, so updates need float64.
    with jax.enable_x64():
        model, reference = load_both(state, training=True)
        nnx.update(model, jax.tree.map(np.float64, nnx.state(model)))
        ours = nnx.Optimizer(model, optax.sgd(LEARNING_RATE), wrt=nnx.Param)
        theirs = torch.optim.SGD(reference.double().parameters(), LEARNING_RATE)
        for images, labels in batches:
            train_step(model, ours, images, labels)
            theirs.zero_grad()
            logits = reference(channels_first(images).double())
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
            theirs.step()
        compare_statistics("three steps of SGD in float64", model, reference, 1e-9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4, help="images to evaluate at once")
    parser.add_argument("--rounds", type=int, default=30, help="timed calls of each model")
    options = parser.parse_args()
    if min(options.batch, options.rounds) < 1:
        parser.error("--batch and --rounds must be at least 1")
    # An accelerator's default would round the products to fewer bits than PyTorch's CPU keeps.
    jax.config.update("jax_default_matmul_precision", "highest")

    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model, reference = load_both(state, training=False)
    random = np.random.default_rng(0)
    images = crops(random, options.batch, 224)
    expected = reference(channels_first(images)).detach().numpy()

    folded = jaxnorm.nnx.fold(model, images)
    if any(isinstance(layer, nnx.BatchNorm) for _, layer in nnx.iter_modules(folded)):
        raise SystemExit("A batch norm was not folded.")
    runs = compiled(model), compiled(folded)
    for title, run in zip(("Logits", "Logits after folding"), runs, strict=True):
        require_agreement(title, run(images), expected, 1e-4, absolute=True)
    before, after = median_times(runs, (jax.device_put(images),), options.rounds)
    print(
        f"{options.batch} images of 224 x 224: {before:.1f} ms, or {after:.1f} ms folded "
        f"({before / after:.2f} x)"
    )
    compare_training(state, random)


if __name__ == "__main__":
    main()
