"""Runs Flax's own normalization tests on our classes: `python -m tests.external.upstream`.

They are fetched from the source distribution of the installed Flax. This module is also the pytest
plugin that swaps the classes in.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import flax
import pytest

import jaxnorm

_CLASSES = [
    "BatchNorm",
    "LayerNorm",
    "RMSNorm",
    "GroupNorm",
    "InstanceNorm",
    "WeightNorm",
    "SpectralNorm",
]
_SELECTED = ["linen/linen_test.py::NormalizationTest", "nnx/nn/normalization_test.py"]
# At offsets of 1e6 and 1e4. test_layers.py holds the same offsets to float64.
_EXPECT_ROUNDING_ERROR = {"test_layer_norm4", "test_instance_norm3"}


def pytest_sessionstart():
    import flax.linen
    import flax.nnx

    for name in _CLASSES:
        ours = getattr(jaxnorm, name), getattr(jaxnorm.nnx, name)
        for module, kind in zip((flax.linen, flax.nnx), ours, strict=True):
            setattr(module, name, kind)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in _EXPECT_ROUNDING_ERROR:
            item.add_marker(pytest.mark.xfail(reason="expects Flax's rounding error", strict=True))


def fetch_source(folder):
    """Unpacks the source distribution of the installed Flax there, and returns its root."""
    download = ["download", "--quiet", "--no-deps", "--no-binary", "flax", "--dest", folder]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, f"flax=={flax.__version__}"], check=True
    )
    with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(Path(folder).glob("flax-*/"))


def main():
    with tempfile.TemporaryDirectory() as folder:
        tests = (fetch_source(folder) / "tests").rename(Path(folder) / "flax_tests")
        selected = [f"{tests}/{name}" for name in _SELECTED]
        options = ["-q", "-n", "auto", "-p", "tests.external.upstream", "--disable-warnings"]
        return subprocess.run([sys.executable, "-m", "pytest", *options, *selected]).returncode


if __name__ == "__main__":
    sys.exit(main())
