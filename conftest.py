"""Settings for the examples in docstrings and docs."""

import jax.numpy as jnp
import pytest


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace):
    doctest_namespace["jnp"] = jnp
