"""A layer of each kind that holds state, and files of their variables as releases made them.

`python -m tests.helpers.stored FILE [CASE...]` writes one with whichever jaxnorm it imports.
A file is never written again: a release that changes the variables adds one.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import nnx, serialization

import jaxnorm

X = np.random.default_rng(0).normal(2, 3, (4, 3, 4)).astype("float32")
_RANDOM = {"scale_init": nn.initializers.normal(1.0)}
_BIASED = _RANDOM | {"bias_init": nn.initializers.normal(1.0)}
_TRAINING = _BIASED | {"use_running_average": False, "momentum": 0.5}

# The class, its positional arguments after NNX's number of features, and its keywords.
LAYERS = {
    "batch": ("BatchNorm", (), _TRAINING),
    "debiased": ("BatchNorm", (), _TRAINING | {"debias": True}),
    "cumulative": ("BatchNorm", (), _TRAINING | {"momentum": None}),
    "conditional": ("ConditionalBatchNorm", (2,), _TRAINING),
    "convolution": ("ConvBatchNorm", (2, 3), _TRAINING),
    "layer": ("LayerNorm", (), _BIASED),
    "rms": ("RMSNorm", (), _RANDOM),
    "zero-centred": ("RMSNorm", (), _RANDOM | {"zero_centered_scale": True}),
    "group": ("GroupNorm", (2,), _BIASED),
    "instance": ("InstanceNorm", (), _BIASED),
    "weight": ("WeightNorm", None, _RANDOM),
    "spectral": ("SpectralNorm", None, {}),
}
LATER_LAYERS = {"running": ("RunningNorm", (), {"use_running_average": False, "clip": 2.0})}


def step(api, case, stored=None):
    """Calls a layer on these variables, or on new ones. Returns y and the variables after it."""
    name, arguments, options = (LAYERS | LATER_LAYERS)[case]
    inputs = (X, np.array([0, 1, 1, 0])) if name == "ConditionalBatchNorm" else (X,)
    mode = {"update_stats": True} if name == "SpectralNorm" else {}
    if api == "linen":
        layer = getattr(jaxnorm, name)(
            *[nn.Dense(2)] if arguments is None else arguments, **options
        )
        variables = stored or layer.init(jax.random.key(0), *inputs, **mode)
        y, updates = layer.apply(variables, *inputs, mutable=["batch_stats"], **mode)
        return y, variables | updates
    rngs = nnx.Rngs(0 if stored is None else 1)
    arguments = [nnx.Linear(4, 2, rngs=rngs)] if arguments is None else [4, *arguments]
    layer = getattr(jaxnorm.nnx, name)(*arguments, rngs=rngs, **options)
    leaves, structure = jax.tree.flatten_with_path(nnx.to_pure_dict(nnx.state(layer)))
    keys = [jax.tree_util.keystr(path) for path, _ in leaves]
    if stored is not None:
        assert set(keys) == set(stored)
        nnx.update(layer, structure.unflatten(jax.device_put(stored[key]) for key in keys))
    y = layer(*inputs, **mode)
    return y, dict(zip(keys, jax.tree.leaves(nnx.to_pure_dict(nnx.state(layer))), strict=True))


def _record(api, case):
    _, variables = step(api, case)
    y, after = step(api, case, variables)
    return {"variables": variables, "y": y, "after": after}


if __name__ == "__main__":
    cases = sys.argv[2:] or LAYERS
    records = {api: {case: _record(api, case) for case in cases} for api in ("linen", "nnx")}
    Path(sys.argv[1]).write_bytes(serialization.msgpack_serialize(jax.device_get(records)))
