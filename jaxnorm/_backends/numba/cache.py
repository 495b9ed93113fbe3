"""Compiles each kernel once per machine, and registers it with XLA once per process.

Numba's own cache would not do: it misses changes to the functions that a kernel calls, has no
checksum, and needs Numba imported, which takes longer than loading a kernel does.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import re
import tempfile
import threading
from pathlib import Path

import jax
import platformdirs

from jaxnorm._backends.numba import machine
from jaxnorm._backends.numba.sizes import Variant

_NAME = re.compile(rb"jaxnorm_[a-z_]+_(?:forward|backward)_[0-9a-f]{24}_[0-9a-f]{16}")
"""A kernel's name ends in the digests of its variant and of the toolchain."""

_SOURCE_FOLDERS = ("_maths", "_backends/numba")
"""Everything that the kernels import from this package. A test checks that."""

_lock = threading.Lock()
_registered: set[str] = set()


def register(variant: Variant) -> str:
    """Makes the variant's handler known to XLA, and returns its target name."""
    dtypes = jax.tree.leaves((variant.input_dtypes, variant.result_dtypes))
    if "float16" in dtypes and not machine.converts_float16():
        raise RuntimeError("this processor has no instructions for float16")
    layout, digest = variant.layout.replace(" ", "_"), _digest(variant)[:24]
    name = f"jaxnorm_{layout}_{variant.direction}_{digest}_{_toolchain()}"
    with _lock:
        if name not in _registered:
            _hand_to_xla(name, _read(name) or _build(variant, name))
    return name


def register_named_in(program: bytes) -> None:
    """Registers the cached kernels whose names appear in a serialized program."""
    with _lock:
        for name in sorted({found.decode() for found in _NAME.findall(program)} - _registered):
            if not name.endswith(_toolchain()):
                raise RuntimeError(
                    f"The program calls {name}, which was built for another processor, or with "
                    "another version of jaxnorm, Numba or llvmlite. Compile the program again "
                    "here, or use jax.export, whose programs need no kernels."
                )
            code = _read(name)
            if code is None:
                raise FileNotFoundError(
                    f"The program calls {name}, which is missing from {_folder()} or damaged. Set "
                    "JAXNORM_CACHE_DIR to a copy of the cache folder of the process that compiled "
                    "the program, or compile the program again here."
                )
            _hand_to_xla(name, code)


def _hand_to_xla(name: str, code: bytes) -> None:
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(machine.load(code, name))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform="cpu")
    _registered.add(name)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _sources() -> list[Path]:
    package = Path(__file__).parents[2]
    sources = []
    for folder in _SOURCE_FOLDERS:
        # Without this, edits to a folder that had moved would leave stale kernels in use.
        if not (found := sorted((package / folder).rglob("*.py"))):
            raise FileNotFoundError(f"the kernels' sources are missing from {package / folder}")
        sources += found
    return sources


@functools.cache
def _toolchain() -> str:
    """A digest of everything besides the variant that decides a kernel's machine code."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in _sources())).hexdigest()
    versions = map(importlib.metadata.version, ("numba", "llvmlite"))
    return _digest((digest, machine.processor(), *versions))[:16]


def _folder() -> Path:
    return Path(os.environ.get("JAXNORM_CACHE_DIR") or platformdirs.user_cache_dir("jaxnorm"))


def _read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (_folder() / name).read_bytes()
        if stored[:32] == _checksum(name, stored[32:]):
            return stored[32:]
    return None


def _build(variant: Variant, name: str) -> bytes:
    from jaxnorm._backends.numba.kernels.build import build

    code, folder = build(variant, name), _folder()
    # Without a writable folder, each process compiles for itself.
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Written aside and renamed, so that no other process reads half a file.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            (Path(staging) / name).write_bytes(_checksum(name, code) + code)
            (Path(staging) / name).replace(folder / name)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
