"""Settings for the examples in docstrings and docs, and for tests of optional libraries."""

import contextlib
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

# PyTorch is optional, and Flax 0.12.12's own NNX does not import on JAX 0.12.2.
_UNAVAILABLE = ImportError, AttributeError
_MENTIONS = {
    "torch": r'import .*\btorch\b|importorskip\("torch"',
    "flax.nnx": "nnx",
    "jax2onnx": "jax2onnx",
    "onnxruntime": "onnxruntime",
}
# Pages that train or export models, and take too long for the quick tests.
_SLOW_PAGES = {"transformers.md", "vision.md", "export.md", "onnx.md"}

collect_ignore_glob = ["jaxnorm/_nnx", "jaxnorm/*nnx.py"]
with contextlib.suppress(*_UNAVAILABLE):
    importlib.import_module("flax.nnx")
    collect_ignore_glob.clear()


def _needs(item, module):
    if isinstance(item, pytest.DoctestItem):
        source = "".join(example.source for example in item.dtest.examples)
    elif module in vars(item.module):
        return True
    else:
        source = inspect.getsource(item.function)
    return re.search(_MENTIONS[module], source) is not None


def pytest_itemcollected(item):
    if _needs(item, "torch"):
        item.add_marker("torch")
    if item.name in _SLOW_PAGES:
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace, request):
    doctest_namespace["jnp"] = jnp
    if isinstance(request.node, pytest.DoctestItem):
        for module in _MENTIONS:
            if _needs(request.node, module):
                pytest.importorskip(module, exc_type=_UNAVAILABLE)


@pytest.fixture(autouse=True)
def _default_promotion_in_pages(request):
    """Readers have JAX's default promotion, and optax's Adam fails under the tests' strict one."""
    is_page = request.node.path.suffix == ".md"
    with jax.numpy_dtype_promotion("standard") if is_page else contextlib.nullcontext():
        yield
