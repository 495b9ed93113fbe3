"""What the kernels can serve, and where they are the faster choice."""

import os

import jax

from jaxnorm._backends.numba import plan as plans
from jaxnorm._backends.numba.sizes import DTYPES
from jaxnorm._maths.problem import Arrays, Pass

_SMALL = 512
"""Up to this many elements XLA is as fast as a kernel, and nothing has to be loaded."""


def unsupported_reason(request: Pass, arrays: Arrays) -> str | None:
    """Why this pass gets no kernel, or `None` if it gets one. Nothing is compiled or loaded."""
    named = request.problem.implementation is not None
    if os.name != "posix":
        return "the kernels need Linux or macOS"
    dtypes = [array.dtype for array in jax.tree.leaves(arrays)]
    dtypes += [] if request.problem.output_dtype is None else [request.problem.output_dtype]
    if others := sorted({dtype.name for dtype in dtypes} - DTYPES.keys()):
        return f"there is no kernel for {others[0]}"
    if not named and arrays.x.size <= _SMALL:
        return "x is small, and XLA fuses it with its neighbours"
    takes_sums = (
        not request.problem.fixed if request.direction == "forward" else arrays.dy is not None
    )
    if not named and not takes_sums:
        return "the pass takes no sum, and XLA fuses it with its neighbours"
    if plans.make(request, arrays) is None:
        return "reduced and kept axes alternate too often for a kernel"
    return None
