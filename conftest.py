"""Settings for the examples in docstrings and docs, and for tests that need PyTorch."""

import inspect
import re

import jax.numpy as jnp
import pytest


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


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace, request):
    doctest_namespace["jnp"] = jnp
    if isinstance(request.node, pytest.DoctestItem) and _needs_torch(request.node):
        pytest.importorskip("torch")
