"""Runs GPT-2 on jaxnorm.LayerNorm, and checks it against the same model on Flax's layer."""

import functools
import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from agreement import require_agreement
from flax import traverse_util
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxnorm

REPOSITORY = "openai-community/gpt2"
LAYERS, HEADS, WIDTH = 12, 12, 768
# Each of these words is one token, so the example needs no tokenizer.
TEXT = (
    "the train was late that morning and the people who were waiting for it began to talk about "
    "the weather and the price of bread and the news from the city until at last it came into the "
    "station and they all got on and went to work in the United States of America"
)


class Block(nn.Module):
    norm: type[nn.LayerNorm]

    @nn.compact
    def __call__(self, x: jax.Array, _) -> tuple[jax.Array, None]:
        mixed = nn.Dense(3 * WIDTH, name="attn.c_attn")(self.norm(1e-5, name="ln_1")(x))
        query, key, value = mixed.reshape(len(x), 3, HEADS, -1).swapaxes(0, 1)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(WIDTH, name="attn.c_proj")(attended.reshape(x.shape))
        hidden = nn.Dense(4 * WIDTH, name="mlp.c_fc")(self.norm(1e-5, name="ln_2")(x))
        return x + nn.Dense(WIDTH, name="mlp.c_proj")(nn.gelu(hidden)), None


class GPT2(nn.Module):
    norm: type[nn.LayerNorm]

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words, positions = nn.Embed(50257, WIDTH, name="wte"), nn.Embed(1024, WIDTH, name="wpe")
        blocks = nn.scan(Block, variable_axes={"params": 0}, length=LAYERS)
        x, _ = blocks(self.norm, name="h")(words(tokens) + positions(np.arange(len(tokens))), None)
        return words.attend(self.norm(1e-5, name="ln_f")(x))


def load() -> dict:
    """The parameters, with the blocks stacked. GPT-2 keeps its kernels as Flax does, (in, out)."""
    state = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    flat = {(name, "embedding"): state[f"{name}.weight"] for name in ("wte", "wpe")}
    flat |= {("ln_f", "scale"): state["ln_f.weight"], ("ln_f", "bias"): state["ln_f.bias"]}
    for layer in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        weight = "scale" if layer.startswith("ln") else "kernel"
        for ours, theirs in ((weight, "weight"), ("bias", "bias")):
            arrays = [state.pop(f"h.{index}.{layer}.{theirs}") for index in range(LAYERS)]
            flat["h", layer, ours] = np.stack(arrays)
    return jax.device_put(traverse_util.unflatten_dict(flat))


@functools.partial(jax.jit, static_argnums=0)
def evaluate(norm: type[nn.LayerNorm], params: dict, tokens: jax.Array):
    """The loss of predicting each next token, the logits, and the loss's gradient."""

    def loss(params: dict):
        logits = GPT2(norm).apply({"params": params}, tokens[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean(), logits

    (value, logits), gradient = jax.value_and_grad(loss, has_aux=True)(params)
    return value, logits, gradient


def main() -> None:
    # An accelerator's default would round the products, and hide any difference between the norms.
    jax.config.update("jax_default_matmul_precision", "highest")
    vocabulary = json.loads(Path(hf_hub_download(REPOSITORY, "vocab.json")).read_bytes())
    # The vocabulary spells a leading space Ġ.
    params, tokens = load(), np.array([vocabulary[f"Ġ{word}"] for word in TEXT.split()])

    loss, logits, gradient = evaluate(jaxnorm.LayerNorm, params, tokens)
    _, flax_logits, flax_gradient = evaluate(nn.LayerNorm, params, tokens)
    word = {token: word for word, token in vocabulary.items()}[int(logits[-1].argmax())]
    print(f"Loss: {loss:.4f}. After 'the United States of' comes {word.lstrip('Ġ')!r}.")
    if word != "ĠAmerica":
        raise SystemExit("The model does not behave as GPT-2 does.")
    print(*jaxnorm.which_implementation(evaluate, jaxnorm.LayerNorm, params, tokens), sep="\n")
    require_agreement("Logits", logits, flax_logits, 1e-5)
    require_agreement("Gradient of each parameter", gradient, flax_gradient, 1e-4)


if __name__ == "__main__":
    main()
