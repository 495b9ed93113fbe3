"""Imports follow the arrows in docs/architecture.md."""

import re

import pytest

from tests.helpers.support import ROOT

ORDER = [
    "_linen",
    "nnx",
    "_layers",
    "_functions",
    "_autodiff",
    "_dispatch",
    "_backends",
    "_common",
    "_maths",
]


@pytest.mark.parametrize("package", ORDER)
def test_imports_go_one_way(package):
    text = "".join(path.read_text() for path in (ROOT / "jaxnorm" / package).rglob("*.py"))
    imported = set(re.findall(r"^\s*from jaxnorm\.(\w+)", text, re.M))
    assert package in imported
    assert imported <= set(ORDER[ORDER.index(package) :])
