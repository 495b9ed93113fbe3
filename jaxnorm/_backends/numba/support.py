"""What the kernels can serve, and where they are the faster choice."""

import os
import threading
import warnings

import jax

from jaxnorm._backends.numba import call
from jaxnorm._backends.numba.loading import KernelError
from jaxnorm._maths.problem import Arrays, Pass

_SMALL = 512
"""Up to this many elements XLA is as fast as a kernel, and nothing has to be loaded."""

_DTYPES = {"float32", "bfloat16", "float16", "float64", "bool"}

_warned = threading.Event()


def obstacle(request: Pass, arrays: Arrays) -> str | None:
    """Why this pass gets no kernel. If nothing stands in the way, the kernel is now loaded."""
    named = request.problem.implementation is not None
    if os.name != "posix":
        return "the kernels need Linux or macOS"
    dtypes = [array.dtype for array in jax.tree.leaves(arrays)]
    dtypes += [] if request.problem.output_dtype is None else [request.problem.output_dtype]
    if others := sorted({dtype.name for dtype in dtypes} - _DTYPES):
        return f"there is no kernel for {others[0]}"
    if not named and arrays.x.size <= _SMALL:
        return "x is small, and XLA fuses it with its neighbours"
    try:
        if call.prepare(request, arrays) is None:
            return "reduced and kept axes alternate too often for a kernel"
    except KernelError as error:
        if not named:
            _warn_once(error)
        return f"the kernel could not be loaded ({error})"
    return None


def _warn_once(error: KernelError) -> None:
    if _warned.is_set():
        return
    _warned.set()
    warnings.warn(
        f"jaxnorm could not load a CPU kernel ({error}), and uses the slower XLA implementation. "
        "To try again, remove the cause and restart Python. To use XLA without this warning, pass "
        "implementation='xla'.",
        stacklevel=1,
    )
