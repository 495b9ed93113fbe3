"""Loads kernels on demand, and remembers those that could not be loaded."""

import threading
import warnings

from jaxnorm._backends.numba.sizes import Variant

_failures: dict[Variant, str] = {}
_warned = threading.Event()


class KernelError(RuntimeError):
    """A kernel could not be imported, compiled or loaded."""


def load(variant: Variant) -> str:
    """Registers the variant's kernel, and returns its name. One that fails is not tried again."""
    if variant in _failures:
        raise KernelError(_failures[variant])
    try:
        from jaxnorm._backends.numba import cache  # Imports LLVM, which small arrays never need.

        return cache.register(variant)
    except Exception as error:
        # Numba raises errors of many kinds, and of any kind after an interrupted import.
        lines = str(error).strip().splitlines()
        _failures[variant] = f"{type(error).__name__}: {' '.join(lines[:2]).rstrip('.')}"
        raise KernelError(_failures[variant]) from error


def warn_once(error: KernelError) -> None:
    """Tells the user, once per process, that XLA runs in place of a kernel that failed."""
    if _warned.is_set():
        return
    _warned.set()
    warnings.warn(
        f"jaxnorm could not load a CPU kernel ({error}), and uses the slower XLA implementation. "
        "To try again, remove the cause and restart Python. To use XLA without this warning, pass "
        "implementation='xla'.",
        stacklevel=1,
    )


def load_kernels(serialized: bytes) -> None:
    """Loads the CPU kernels that a program from `jax.experimental.serialize_executable` calls.

    In a new process, call this before `deserialize_and_load`. The kernels are read from the cache
    folder, where compiling the program left them. Nothing is compiled.

    Args:
        serialized: The bytes that `serialize` returns, as the first of its three results.

    Raises:
        FileNotFoundError: If a kernel is not in the cache folder.
        RuntimeError: If a kernel was built for another processor, or with other versions.
    """
    if not isinstance(serialized, bytes | bytearray | memoryview):
        raise TypeError(
            f"load_kernels: serialized must be bytes, but is {type(serialized).__name__}. Pass the "
            "first of the three results of serialize_executable.serialize."
        )
    from jaxnorm._backends.numba import cache

    cache.register_named_in(serialized)
