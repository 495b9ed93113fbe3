"""What the package imports."""

import re
import sys

import jaxnorm
from tests.helpers.support import ROOT, run_python
from tests.package.test_architecture import FILES, imports_of

ON_DEMAND = (
    "jaxnorm.nnx",
    "jaxnorm._nnx",
    "jaxnorm.testing",
    "jaxnorm._backends.numba.kernels",
    "jaxnorm._backends.mosaic.call",
)


def test_importing_adds_no_library_to_those_of_linen():
    """Modules are counted, as times depend on the machine's load."""
    code = """
        import sys, flax.linen
        before = set(sys.modules)
        import jaxnorm
        print(*set(sys.modules) - before)
    """
    added = run_python(code).split()
    assert "jaxnorm" in added
    light = {"jaxnorm", *sys.stdlib_module_names}
    assert [name for name in added if name.partition(".")[0] not in light] == []
    assert [name for name in added if name.startswith(ON_DEMAND)] == []
    modules = {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in FILES}
    assert set(ON_DEMAND) <= modules


def test_the_version_is_the_changelogs_latest():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert jaxnorm.__version__ == re.findall(r"^## (\d\S+)", changelog, re.M)[0]


def imported_by(folder):
    return {name for file in FILES if file.is_relative_to(folder) for name in imports_of(file)}


def test_the_gradient_checker_shares_no_code_with_what_it_checks():
    own = {name for name in imported_by("jaxnorm/testing") if name.startswith("jaxnorm")}
    assert {tuple(name.split(".")[:2]) for name in own} == {("jaxnorm", "testing")}


def test_no_private_module_of_jax_or_flax_is_imported():
    theirs = {name for name in imported_by("jaxnorm") if re.match(r"(jax|jaxlib|flax)\b", name)}
    assert "jax" in theirs
    assert [name for name in theirs if "._" in name] == []
