"""The tests run on whatever device JAX offers, under its strictest settings."""

import gc

import jax
import pytest

import jaxnorm
from jaxnorm._backends import xla
from jaxnorm._dispatch import choice
from tests.helpers import modules, selection

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Each full collection visits all of JAX's caches, which grow throughout a run.
gc.set_threshold(50_000)

# Not searched for doctests, as they import what only some environments have.
collect_ignore = ["helpers/interpreter.py", "external"]


def pytest_addoption(parser):
    parser.addoption(
        "--every-value",
        action="store_true",
        help="run enough cases of each test to use every value of its parameters",
    )
    parser.addoption(
        "--interpret",
        action="store_true",
        help="without a GPU, run the Mosaic kernels in JAX's interpreter, which is slow",
    )


def pytest_configure(config):
    # The interpreter runs inside the tests' programs, so it needs a device that they leave idle.
    jax.config.update("jax_num_cpu_devices", 4 + config.getoption("interpret"))


@pytest.hookimpl(tryfirst=True)  # Before -m reads the markers.
def pytest_collection_modifyitems(config, items):
    for item in selection.slow(items, config.getoption("every_value")):
        item.add_marker("slow")


def _available(name, request):
    platform = "cpu" if "on_cpu" in request.fixturenames else jax.default_backend()
    if name == "numba" and platform != "cpu":
        pytest.skip("the Numba kernels run on a CPU")
    if name == "mosaic" and "float64" in request.fixturenames:
        pytest.skip("the Mosaic kernels refuse float64")
    if name == "mosaic" and platform != "gpu":
        if not request.config.getoption("interpret"):
            pytest.skip("the Mosaic kernels need a GPU, or --interpret")
        from tests.helpers import interpreter

        interpreter.install(request.getfixturevalue("monkeypatch"))
    return name


@pytest.fixture(params=["xla", "numba", "mosaic"])
def implementation(request):
    """A named implementation raises where it cannot serve, so a pass shows that it ran."""
    return _available(request.param, request)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """XLA's implementation gets the barriers and the order of sums of a GPU, on any device."""
    plain = xla.Compilation
    monkeypatch.setattr(xla, "Compilation", lambda _=None, *rest: plain("accelerator", *rest))
    # A record is part of the key of JAX's caches, so no other test's program is reused.
    with choice.recording(choice.Record()):
        yield


@pytest.fixture(params=["xla", "numba", "mosaic", "accelerator"])
def form(request):
    """`implementation`, and also the form of XLA's that accelerators get."""
    if request.param == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
        return "xla"
    return _available(request.param, request)


@pytest.fixture
def kernels(request):
    """The Mosaic kernels alone."""
    return _available("mosaic", request)


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def float64(on_cpu):
    with jax.enable_x64():
        yield


@pytest.fixture
def unoptimized():
    """Spares a CPU LLVM's optimizations, for tests of rules and wiring rather than of rounding."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def lenient():
    """JAX's default promotion, which Flax's own layers need."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(params=["linen", "nnx"])
def api(request):
    return request.param


@pytest.fixture
def build(api):
    """`build(name, x, **options)` gives one of our layers, initialized for x."""
    return modules.builder(api, jaxnorm)
