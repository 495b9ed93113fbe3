"""What the kernels can serve."""

import jax

from jaxnorm._backends.mosaic import plan as plans
from jaxnorm._maths.problem import Arrays, Pass

DTYPES = frozenset({"bool", "bfloat16", "float16", "float32"})


def unsupported_reason(request: Pass, arrays: Arrays) -> str | None:
    """Why no kernel can serve this pass, or `None` if one can."""
    dtypes = {array.dtype.name for array in jax.tree.leaves(arrays)}
    dtypes.add(request.problem.compute_dtype.name)
    if request.problem.output_dtype is not None:
        dtypes.add(request.problem.output_dtype.name)
    if others := sorted(dtypes - DTYPES):
        return f"there is no kernel for {others[0]}"
    if plans.make(request, arrays) is None:
        return (
            f"there is no kernel for this layout. They serve rows of up to {plans.WIDEST} elements "
            "along the last axes, and statistics over a batch or an image"
        )
    return None


def run(request: Pass, arrays: Arrays) -> Arrays:
    """Computes the wanted arrays of a pass that has no `unsupported_reason`."""
    from jaxnorm._backends.mosaic import call

    return call.run(request, arrays)
