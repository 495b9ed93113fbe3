"""Exports norms to ONNX with jax2onnx, and compares ONNX Runtime's results with float64.

python -m tests.external.onnx_export

It also runs the manual's example. It needs jax2onnx and onnxruntime.
"""

import doctest
import sys

import jax
import numpy as np
import onnxruntime
from flax import nnx
from jax2onnx import to_onnx

import jaxnorm
from tests.helpers.support import ROOT, assert_close, error, normal

SHAPE = (6, 6, 8)
WEIGHTS = dict(zip(("scale", "bias", "mean", "var"), 1 + normal(0, (4, 8)) / 4, strict=True))


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def in_groups(x):
    return standardized(x.reshape(len(x), -1, 2, 4), (1, 3)).reshape(x.shape)


# The layer, its options, and its output before the scale and the bias.
CASES = {
    "batch norm, evaluation": (
        "BatchNorm",
        {"use_running_average": True},
        lambda x: (x - WEIGHTS["mean"]) / np.sqrt(np.float64(WEIGHTS["var"]) + 1e-5),
    ),
    "batch norm, on the batch": (
        "BatchNorm",
        {"track_running_stats": False},
        lambda x: standardized(x, (0, 1, 2)),
    ),
    "layer norm": ("LayerNorm", {}, lambda x: standardized(x, -1)),
    "group norm": ("GroupNorm", {"num_groups": 2}, in_groups),
}


def filled(tree):
    return jax.tree.map_with_path(lambda path, _: jax.numpy.array(WEIGHTS[path[-1].key]), tree)


def linen_layer(name, options):
    layer = getattr(jaxnorm, name)(epsilon=1e-5, **options)
    variables = filled(jax.eval_shape(layer.init, jax.random.key(0), np.ones((2, *SHAPE), "f")))
    return lambda x: layer.apply(variables, x)


def nnx_layer(name, options):
    layer = getattr(jaxnorm.nnx, name)(8, epsilon=1e-5, **options, rngs=nnx.Rngs(0))
    nnx.update(layer, filled(nnx.to_pure_dict(nnx.state(layer))))
    return layer


def exported(function, batch):
    with jaxnorm.use_implementation("autodiff"):
        model = to_onnx(function, [(batch, *SHAPE)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0], len(model.graph.node)


def main():
    for title, (name, options, reference) in CASES.items():
        for make, batch in ((linen_layer, 3), (nnx_layer, "batch")):
            run, nodes = exported(make(name, options), batch)
            errors = []
            for mean in (0, 1e4):
                x = normal(1, (3, *SHAPE)) + np.float32(mean)
                y, expected = run(x), reference(np.float64(x)) * WEIGHTS["scale"] + WEIGHTS["bias"]
                assert_close(y, expected)
                errors.append(error(y, expected))
            print(f"{title}, {make.__name__}: {nodes} nodes, error {max(errors):.1e}", flush=True)
    sys.exit(doctest.testfile(str(ROOT / "docs/onnx.md"), module_relative=False).failed)


if __name__ == "__main__":
    main()
