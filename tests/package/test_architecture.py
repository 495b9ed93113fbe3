"""Imports follow the arrows in docs/architecture.md."""

import ast
import importlib.util

import pytest

from tests.helpers.support import ROOT

BASE = {"_common", "_maths"}
# What each folder or module in jaxnorm/ may import, besides itself.
ARROWS = {
    "__main__": {"_self_check"},
    "_self_check": {"__init__", "testing"},
    "__init__": {"nnx", "testing", "_tools", "_linen", "_functions", "_dispatch", "_backends"},
    "nnx": {"_tools", "_nnx"},
    "_tools": {"_linen", "_nnx", "_layers", "_functions", *BASE},
    "_linen": {"_layers", *BASE},
    "_nnx": {"_layers", *BASE},
    "_layers": {"_functions", *BASE},
    "_functions": {"_autodiff", *BASE},
    "_autodiff": {"_dispatch", *BASE},
    "_dispatch": {"_backends", *BASE},
    "_backends": BASE,
    "_common": {"_maths"},
    "_maths": set(),
    "testing": set(),
}
FILES = sorted(path.relative_to(ROOT) for path in (ROOT / "jaxnorm").rglob("*.py"))


def imports(source, package):
    """The full name of everything that the source imports, at any depth of its code."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            for name in node.args[:1]:
                if isinstance(name, ast.Constant):
                    yield importlib.util.resolve_name(name.value, package)


def imports_of(file):
    return set(imports((ROOT / file).read_text("utf-8"), ".".join(file.parent.parts)))


def part_of(file):
    return file.parts[1].removesuffix(".py")


def violations(part, names):
    """The names that this part of jaxnorm may not import."""

    def allowed(name):
        library, target, *_ = (*name.split("."), None)
        # Anything else under `jaxnorm` is a public name.
        target = target if target in ARROWS else "__init__"
        return library != "jaxnorm" or target == part or target in ARROWS[part]

    return sorted(name for name in names if not allowed(name))


def test_the_table_lists_every_part():
    assert set(map(part_of, FILES)) == set(ARROWS)


@pytest.mark.parametrize("part", ARROWS)
def test_imports_go_one_way(part):
    found = {str(file): imports_of(file) for file in FILES if part_of(file) == part}
    assert any(name.startswith("jaxnorm") for names in found.values() for name in names)
    wrong = {file: violations(part, names) for file, names in found.items()}
    assert {file: names for file, names in wrong.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import jaxnorm._linen", ["jaxnorm._linen"]),
        ("import math, jaxnorm._linen.batch as batch", ["jaxnorm._linen.batch"]),
        ("from jaxnorm import _common, _linen", ["jaxnorm._linen"]),
        ("from jaxnorm import layer_norm", ["jaxnorm.layer_norm"]),
        ("import jaxnorm", ["jaxnorm"]),
        ("from jaxnorm._autodiff.solve import solve", ["jaxnorm._autodiff.solve.solve"]),
        ("from .. import _tools", ["jaxnorm._tools"]),
        ("from .._nnx.base import read", ["jaxnorm._nnx.base.read"]),
        ("def late():\n    from jaxnorm.testing import Report", ["jaxnorm.testing.Report"]),
        ("importlib.import_module('jaxnorm.nnx')", ["jaxnorm.nnx"]),
        ("from . import batch\nfrom .._functions import call\nimport jaxnorm._maths", []),
    ],
)
def test_a_planted_violation_is_found(source, expected):
    assert violations("_layers", imports(source, "jaxnorm._layers")) == expected


def test_a_tool_imports_no_other_tool():
    jobs = {file.parts[2] for file in FILES if part_of(file) == "_tools" and len(file.parts) > 3}
    assert {"fold", "statistics", "pytorch"} <= jobs
    for file in FILES:
        if part_of(file) == "_tools":
            others = tuple(f"jaxnorm._tools.{job}" for job in jobs - {file.parts[2]})
            assert [name for name in imports_of(file) if name.startswith(others)] == [], file


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_only_an_apis_own_files_import_it(library):
    """So that the tools' cores and `_layers` serve both, and NNX is imported only on demand."""
    prefixes = f"flax.{library}", f"jaxnorm._{library}"
    users = [file for file in FILES if any(name.startswith(prefixes) for name in imports_of(file))]
    others = {
        file.as_posix() for file in users if part_of(file) != f"_{library}" and file.stem != library
    }
    assert users
    assert others == ({"jaxnorm/__init__.py"} if library == "linen" else set())
