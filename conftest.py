"""Settings for the examples in docstrings and docs, and for tests that need PyTorch."""

import contextlib
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

# Pages that train or export models, and take too long for the quick tests.
_SLOW_PAGES = {"tutorial.md", "transformers.md", "vision.md", "export.md"}

# tests/external/onnx_export.py runs this page, where jax2onnx is installed.
collect_ignore = ["docs/onnx.md"]


def _needs_torch(item):
    if isinstance(item, pytest.DoctestItem):
        source = "".join(example.source for example in item.dtest.examples)
    elif "torch" in vars(item.module):
        return True
    else:
        source = inspect.getsource(item.function)
    return re.search(r'import .*\btorch\b|importorskip\("torch"', source) is not None


def pytest_itemcollected(item):
    if _needs_torch(item):
        item.add_marker("torch")
    if item.name in _SLOW_PAGES:
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace, request):
    doctest_namespace["jnp"] = jnp
    if isinstance(request.node, pytest.DoctestItem) and _needs_torch(request.node):
        pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _default_promotion_in_pages(request):
    """Readers have JAX's default promotion, and optax's Adam fails under the tests' strict one."""
    is_page = request.node.path.suffix == ".md"
    with jax.numpy_dtype_promotion("standard") if is_page else contextlib.nullcontext():
        yield
