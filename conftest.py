"""Settings for the examples in docstrings and docs."""

import contextlib
import importlib

import jax.numpy as jnp
import pytest

# PyTorch is optional, and Flax 0.12.12's own NNX does not import on JAX 0.12.
_UNAVAILABLE = ImportError, AttributeError
_MODULES = {"import torch": "torch", "nnx": "flax.nnx"}

collect_ignore = ["jaxnorm/nnx"]
with contextlib.suppress(*_UNAVAILABLE):
    importlib.import_module("flax.nnx")
    collect_ignore.clear()


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace, request):
    doctest_namespace["jnp"] = jnp
    if isinstance(request.node, pytest.DoctestItem):
        for mention, module in _MODULES.items():
            if any(mention in example.source for example in request.node.dtest.examples):
                pytest.importorskip(module, exc_type=_UNAVAILABLE)
