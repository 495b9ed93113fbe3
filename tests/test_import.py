"""`import jaxnorm` stays quick. Modules are counted, as times depend on the machine's load."""

import sys

from tests.support import run_python

ON_DEMAND = (
    "jaxnorm.nnx",
    "jaxnorm.testing",
    "jaxnorm._backends.numba.kernels",
    "jaxnorm._backends.mosaic.call",
)


def test_importing_adds_no_library_to_those_of_linen():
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
