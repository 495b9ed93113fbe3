"""Ports the norms of Hugging Face's models, and compares them with the originals.

    python -m tests.external.transformers_norms

It needs transformers and PyTorch, and downloads SmolLM2 and BERT.
"""

import importlib

import numpy as np
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import jaxnorm
from tests.helpers.support import assert_close, error, normal

# The checkpoint's prefix, our class, the path of the stack, the norms in it, and the one outside.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "model",
        jaxnorm.nnx.RMSNorm,
        "layers",
        ("input_layernorm", "post_attention_layernorm"),
        "norm",
    ),
    "google-bert/bert-base-uncased": (
        "bert",
        jaxnorm.nnx.LayerNorm,
        "encoder.layer",
        ("attention.output.LayerNorm", "output.LayerNorm"),
        "embeddings.LayerNorm",
    ),
}
# The module, the class, its keywords, and whether it takes images with channels first.
CLASSES = [
    ("llama.modeling_llama", "LlamaRMSNorm", {"eps": 1e-5}, False),
    ("gemma.modeling_gemma", "GemmaRMSNorm", {}, False),
    ("t5.modeling_t5", "T5LayerNorm", {}, False),
    ("cohere.modeling_cohere", "CohereLayerNorm", {}, False),
    ("olmo.modeling_olmo", "OlmoLayerNorm", {}, False),
    ("detr.modeling_detr", "DetrFrozenBatchNorm2d", {}, True),
    ("convnext.modeling_convnext", "ConvNextLayerNorm", {"data_format": "channels_first"}, True),
]


def compare(title, actual, expected):
    assert_close(actual, expected)
    print(f"{title}: error {max(map(error, actual, expected)):.1e}", flush=True)


def compare_stack(name, prefix, kind, stack, inside, outside):
    reference = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    config = reference.config
    epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_eps

    def norm():
        return kind(config.hidden_size, epsilon=epsilon, rngs=nnx.Rngs(0))

    @nnx.vmap(in_axes=(), axis_size=config.num_hidden_layers)
    def blocks():
        return nnx.List([norm() for _ in inside])

    @nnx.scan(in_axes=(None, 0), out_axes=0)
    def run(x, block):
        return [layer(x) for layer in block]

    model = nnx.eval_shape(lambda: nnx.Dict(blocks=blocks(), single=norm()))
    paths = {f"blocks.{index}": f"{stack}.{path}" for index, path in enumerate(inside)}
    # The file's own keys, where BERT has gamma and beta, and SmolLM2 has bfloat16.
    with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as file:
        state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    jaxnorm.nnx.load_torch(model, state, prefix, rename=(paths | {"single": outside}).get)

    x = 3 * normal(0, (2, 7, config.hidden_size))
    actual, sources = [model.single(x)], [outside]
    for path, outputs in zip(inside, run(x, model.blocks), strict=True):
        actual += list(np.asarray(outputs))
        sources += [f"{stack}.{index}.{path}" for index in range(len(outputs))]
    expected = [reference.get_submodule(path)(torch.tensor(x)).numpy() for path in sources]
    compare(f"{name}, {len(sources)} norms", actual, expected)


def compare_class(module, name, keywords, channels_first):
    layer = getattr(importlib.import_module(f"transformers.models.{module}"), name)(16, **keywords)
    for seed, tensor in enumerate(layer.state_dict().values()):
        tensor.copy_(torch.tensor(1 + normal(seed, 16) / 4))
    x, axis = normal(9, (2, 3, 5, 16)) / 100, 1 if channels_first else -1
    expected = layer(torch.tensor(x).movedim(-1, axis)).movedim(axis, -1).numpy()
    module, variables = jaxnorm.from_torch(layer)
    actual = module.apply(variables, x), jaxnorm.nnx.from_torch(layer)(x)
    compare(f"{name} as {type(module).__name__}, epsilon {module.epsilon}", actual, (expected,) * 2)


@torch.no_grad()
def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, layout in MODELS.items():
        compare_stack(name, *layout)
    for case in CLASSES:
        compare_class(*case)


if __name__ == "__main__":
    main()
