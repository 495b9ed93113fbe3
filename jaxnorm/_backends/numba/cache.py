"""Compiles each kernel once per machine, and registers it with XLA once per process.

Numba's own cache would not do: it misses changes to the functions that a kernel calls, has no
checksum, and needs Numba imported, which takes longer than all the rest.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import tempfile
import threading
from pathlib import Path

import jax
import platformdirs

from jaxnorm._backends.numba import machine
from jaxnorm._backends.numba.sizes import Variant

_lock = threading.Lock()
_registered: dict[Variant, str] = {}


def register(variant: Variant) -> str:
    """Makes the variant's handler known to XLA, and returns its target name."""
    with _lock:
        if variant not in _registered:
            if (
                "float16" in jax.tree.leaves((variant.inputs, variant.results))
                and not machine.converts_float16()
            ):
                raise RuntimeError("this processor has no instructions for float16")
            digest = hashlib.sha256(repr((variant, _toolchain())).encode()).hexdigest()[:24]
            name = f"jaxnorm_{variant.layout.replace(' ', '_')}_{variant.direction}_{digest}"
            address = machine.load(_object_code(variant, name), name)
            handler = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            _registered[variant] = name
        return _registered[variant]


@functools.cache
def _toolchain() -> tuple[object, ...]:
    """All that decides a variant's machine code."""
    package = Path(__file__).parents[2]
    sources = sorted([*package.glob("_maths/*.py"), *package.glob("_backends/numba/**/*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return digest, machine.processor(), *map(importlib.metadata.version, ("numba", "llvmlite"))


def _object_code(variant: Variant, name: str) -> bytes:
    folder = Path(os.environ.get("JAXNORM_CACHE_DIR") or platformdirs.user_cache_dir("jaxnorm"))
    with contextlib.suppress(OSError):
        stored = (folder / name).read_bytes()
        if stored[:32] == _checksum(name, stored[32:]):
            return stored[32:]

    from jaxnorm._backends.numba.kernels.build import build

    code = build(variant, name)
    # Without a writable folder, each process compiles for itself.
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            (Path(staging) / name).write_bytes(_checksum(name, code) + code)
            (Path(staging) / name).replace(folder / name)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
