"""The machinery around the CPU kernels: the ABI, the cache, threads and bounds."""

import ast
import concurrent.futures
import ctypes
import functools
import os
import pickle
import re
import shutil
import subprocess
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxnorm
from jaxnorm._backends import numba
from jaxnorm._backends.numba import abi, cache, loading
from jaxnorm._maths.problem import Arrays, Pass, Problem
from tests.helpers.support import (
    BATCH,
    LAYER,
    assert_close,
    normal,
    run_python,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

_DIGEST = """
    import hashlib, jax, numpy as np
    from tests.helpers.support import *
    digest = hashlib.sha256()
    for layout in [*MAIN, *OTHERS]:
        arrays, dy = layout.arrays(), normal(3, layout.shape)
        arrays["x"][-1] += 1e4
        call = functools.partial(layout.call, implementation="numba")
        step = jax.jit(functools.partial(with_gradients, call))
        for leaf in jax.tree.leaves(step(arrays, dy)):
            digest.update(np.asarray(leaf).tobytes())
    print(digest.hexdigest())
"""
_CALL = """
    import sys, jax, jaxnorm
    y = jaxnorm.rms_norm(jax.numpy.full((64, 64), 3.0), epsilon=0.0, implementation="numba")
    assert (y == 1).all()
    print("compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_struct_layouts_match_jaxlibs_header(tmp_path):
    structs = [
        v for v in vars(abi).values() if isinstance(v, type) and issubclass(v, ctypes.Structure)
    ]
    lines = ["#include <cstddef>", '#include "xla/ffi/api/c_api.h"']
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    renamed = {
        "Extension_Base": "InternalExtension",
        "Error_GetMessage": "Error_GetDetails",
        "ExecutionContext_Get": "InvokeContext_Get",
    }
    lines += [
        f"#define XLA_FFI_{old} XLA_FFI_{new}" for old, new in renamed.items() if new in header
    ]
    for struct in structs:
        for name, _ in struct._fields_:
            field, kind = getattr(struct, name), struct.__name__
            lines.append(f"static_assert(offsetof({kind}, {name}) == {field.offset});")
            lines.append(f"static_assert(sizeof((({kind}*)0)->{name}) == {field.size});")
    lines.append(f"static_assert(XLA_FFI_Extension_Metadata == {abi.EXTENSION_METADATA});")
    (tmp_path / "check.cc").write_text("\n".join(lines))
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-fpermissive",
        "-I",
        jax.ffi.include_dir(),
        tmp_path / "check.cc",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert len(structs) > 10
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_bits_do_not_depend_on_the_threads():
    one_core = "\n    import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    digests = run_python(_DIGEST), run_python(one_core + _DIGEST), run_python(_DIGEST, NPROC="7")
    assert len(set(digests)) == 1


def test_a_row_does_not_depend_on_its_neighbours():
    x = normal(0, (64, 100))
    shifted = x + np.float32(1e5) * (np.arange(64) % 2)[:, None].astype("float32")
    np.testing.assert_array_equal(jaxnorm.layer_norm(shifted)[::2], jaxnorm.layer_norm(x[::2]))


@pytest.mark.parametrize(("shape", "axis"), [((3, 40001), 1), ((2000, 50), 0)], ids=str)
def test_a_second_attempt_at_one_statistic_leaves_the_others_alone(shape, axis):
    """Long rows and columns pass the second attempt's pivots from task to task."""
    call = functools.partial(jaxnorm.layer_norm, reduction_axes=axis, implementation="numba")
    x = normal(0, shape)
    shifted = x.copy()
    np.moveaxis(shifted, axis, -1)[1] += 1e5
    found, plain = (np.delete(call(each), 1, 1 - axis) for each in (shifted, x))
    np.testing.assert_array_equal(found, plain)
    assert_close(call(shifted), call(shifted, implementation="xla"))


def test_many_python_threads_at_once():
    def step(layout):
        jitted = jax.jit(functools.partial(with_gradients, layout.call))
        return functools.partial(jitted, layout.arrays(), normal(3, layout.shape))

    steps = [step(BATCH), step(LAYER)]
    expected = [run() for run in steps]

    def agrees(index):
        with jax.default_device(jax.devices("cpu")[index % 4]):
            return jax.tree.all(
                jax.tree.map(np.array_equal, steps[index % 2](), expected[index % 2])
            )

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert all(pool.map(agrees, range(200), timeout=120))


def test_more_devices_than_cores():
    code = """
        import jax, numpy as np, jaxnorm
        from tests.helpers.support import assert_close, normal
        x, mesh = normal(0, (8 * 2048, 64)), jax.sharding.Mesh(jax.devices(), ("data",))
        def step(x, **options):
            y, pull_back = jax.vjp(lambda x: jaxnorm.batch_norm(x, **options)[0], x)
            return pull_back(y**3)
        specs = dict(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        synced = jax.jit(jax.shard_map(lambda x: step(x, axis_name="data"), **specs))
        results = {np.asarray(synced(x)[0]).tobytes() for _ in range(20)}
        assert_close(synced(x), step(x))
        print(len(results))
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="8").strip() == "1"


def test_the_cache(tmp_path):
    run = functools.partial(run_python, _CALL, JAXNORM_CACHE_DIR=str(tmp_path / "kernels"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert "compiled\n" in [job.result() for job in [pool.submit(run), pool.submit(run)]]
    (entry,) = (tmp_path / "kernels").iterdir()
    assert run() == "loaded\n"

    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 8] ^= 1
    entry.write_bytes(damaged)
    assert (run(), run()) == ("compiled\n", "loaded\n")
    # A folder that cannot be made stands for a read-only one, which root could write to.
    assert run_python(_CALL, JAXNORM_CACHE_DIR=str(entry / "kernels")) == "compiled\n"


def test_a_source_folder_that_has_moved_is_an_error(monkeypatch):
    monkeypatch.setattr(cache, "_SOURCE_FOLDERS", (*cache._SOURCE_FOLDERS, "moved"))
    with pytest.raises(FileNotFoundError, match=r"sources are missing from .*moved"):
        cache._toolchain.__wrapped__()


def _imported_files(path):
    """The files of this package that a file imports, at any depth of its code."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        else:
            continue
        files = (Path(jaxnorm.__file__).parents[1] / f"{n.replace('.', '/')}.py" for n in names)
        yield from filter(Path.exists, files)


def test_the_cache_hashes_every_file_that_the_kernels_import():
    reached, new = set(), {Path(cache.__file__).parent / "kernels" / "build.py"}
    while new:
        reached |= new
        new = {file for path in new for file in _imported_files(path)} - reached
    assert {"activations.py", "sweeps.py", "machine.py"} <= {path.name for path in reached}
    assert reached <= set(cache._sources())


@pytest.fixture
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(cache, "_registered", set())
    monkeypatch.setattr(loading, "_failures", {})
    monkeypatch.setattr(loading, "_warned", threading.Event())


def test_asking_whether_a_pass_is_supported_loads_nothing(nothing_loaded):
    float32 = np.dtype("float32")
    request = Pass(Problem("test", (-1,), "variance", float32, float32), "forward", ("y",))
    arrays = Arrays(x=normal(0, (64, 64)), epsilon=np.float32(1e-6))
    assert numba.unsupported_reason(request, arrays) is None
    assert not cache._registered and not loading._failures


def test_a_failed_handshake_warns_once_and_uses_xla(monkeypatch, nothing_loaded):
    def refuse(*args, **kwargs):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: incompatible FFI version")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    x = normal(0, (41, 43))
    with pytest.warns(UserWarning, match="uses the slower XLA"):
        (choice,) = jaxnorm.which_implementation(jaxnorm.layer_norm, x)
    assert (choice.implementation, "incompatible FFI version" in choice.reason) == ("xla", True)
    assert_close(jaxnorm.layer_norm(x), jaxnorm.layer_norm(x, implementation="xla"))


def test_a_kernel_that_fails_is_tried_once_and_all_share_one_warning(monkeypatch, nothing_loaded):
    tried = []

    def fail(variant):
        tried.append(variant.direction)
        raise (AttributeError if len(tried) == 1 else KeyError)("broken")

    monkeypatch.setattr(cache, "register", fail)
    gradient = jax.grad(lambda x, **options: jaxnorm.layer_norm(x, **options)[0, 0])
    with pytest.warns(UserWarning, match="AttributeError: broken") as caught:
        for rows in (47, 53):
            x = normal(0, (rows, 43))
            assert_close(gradient(x), gradient(x, implementation="xla"))
    assert (len(caught), tried) == (1, ["forward", "backward"])
    with pytest.raises(ValueError, match=r"'numba' cannot serve.*AttributeError: broken"):
        jaxnorm.layer_norm(x, implementation="numba")
    assert len(tried) == 2


_INTERRUPT_AN_IMPORT = """
        class Finder:
            def find_spec(self, name, *_):
                if name == "numba.np.ufunc":
                    sys.meta_path.remove(self)
                    raise KeyboardInterrupt
        sys.meta_path.insert(0, Finder())
"""
_BREAKAGES = {
    "no JIT": ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT is set"),
    "no llvmlite": ("sys.modules['llvmlite'] = None", "ModuleNotFoundError"),
    "an FFI version that XLA refuses": (
        "from jaxnorm._backends.numba import abi; abi.VERSION = (0, 0)",
        "API version (0.0)",
    ),
    "Ctrl-C": (_INTERRUPT_AN_IMPORT.strip(), "Error"),
}


@pytest.mark.parametrize("name", _BREAKAGES)
def test_a_broken_numba_ends_in_one_warning_and_xla(name, tmp_path):
    breakage, cause = _BREAKAGES[name]
    code = f"""
        import contextlib, os, sys, warnings, jax, numpy as np, jaxnorm
        {breakage}
        x = np.full((64, 64), 3, "float32")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with contextlib.suppress(KeyboardInterrupt):
                jaxnorm.rms_norm(x)
            np.testing.assert_allclose(jaxnorm.rms_norm(x), 1, rtol=1e-6)
            assert not jaxnorm.layer_norm(x).any()
        print(*(warning.message for warning in caught), sep="\\n")
        try:
            jaxnorm.rms_norm(x, implementation="numba")
        except ValueError as error:
            print(error)
    """
    warning, error = run_python(code, JAXNORM_CACHE_DIR=str(tmp_path)).splitlines()
    assert "uses the slower XLA" in warning and cause in warning
    assert "cannot serve" in error and cause in error


def test_jaxprs_and_compiled_programs_name_the_layer_and_the_direction():
    step = jax.jit(jax.grad(lambda x: (jaxnorm.rms_norm(x) ** 3).sum())).trace(normal(0, (64, 64)))
    assert "rms_norm.backward" in str(step.jaxpr) and "(x, epsilon)" in str(step.jaxpr)
    assert "None, None" not in str(step.jaxpr)
    compiled = step.lower().compile().as_text()
    names = re.findall(r"%([a-z_]+)\S* = .* custom-call\(", compiled)
    assert names == ["rms_norm_forward", "rms_norm_backward"]


def test_a_serialized_program_runs_in_a_new_process(tmp_path):
    def step(x):
        return jax.grad(lambda x: (jaxnorm.layer_norm(x) ** 3).sum())(x)

    x = normal(0, (64, 64))
    compiled = jax.jit(step).lower(x).compile()
    assert compiled.as_text().count('custom_call_target="jaxnorm_') == 2
    saved = serialize_executable.serialize(compiled), x, np.asarray(compiled(x))
    (tmp_path / "program").write_bytes(pickle.dumps(saved))
    code = f"""
        import pathlib, pickle, sys, jax
        from jax.experimental.serialize_executable import deserialize_and_load
        from jaxnorm import load_kernels
        program, x, expected = pickle.loads(pathlib.Path({str(tmp_path)!r}, "program").read_bytes())
        load_kernels(program[0])
        print((deserialize_and_load(*program)(x) == expected).all(), "numba" in sys.modules)
    """
    assert run_python(code) == "True False\n"


def test_a_serialized_program_whose_kernels_are_not_at_hand(monkeypatch, tmp_path):
    compiled = jax.jit(jaxnorm.layer_norm).lower(normal(0, (64, 64))).compile()
    program = serialize_executable.serialize(compiled)
    with pytest.raises(TypeError, match="Pass the first of the three"):
        loading.load_kernels(program)
    monkeypatch.setattr(cache, "_registered", set())
    monkeypatch.setenv("JAXNORM_CACHE_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="Set JAXNORM_CACHE_DIR"):
        loading.load_kernels(program[0])
    monkeypatch.setattr(cache, "_toolchain", lambda: "0" * 16)
    with pytest.raises(RuntimeError, match="built for another processor"):
        loading.load_kernels(program[0])


@pytest.mark.parametrize("processor", ["this one", "AVX2"])
def test_random_shapes_stay_in_bounds(processor):
    """An access out of bounds would kill the process. The second run takes the other loads."""
    if processor == "AVX2" and not cache.machine.has("avx512bw"):
        pytest.skip("the first run took them")
    code = f"""
        from jaxnorm._backends.numba import machine
        if {processor == "AVX2"}:
            triple = machine.processor()[0]
            machine.processor = lambda: (triple, "haswell", "")
        from tests.helpers import fuzzing
        print(fuzzing.run(range(25)))
    """
    assert int(run_python(code, JAXNORM_CHECK_BOUNDS="1")) >= 20
