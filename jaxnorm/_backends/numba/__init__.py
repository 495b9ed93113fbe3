"""Both passes as multi-threaded CPU kernels, compiled by Numba and called through XLA's FFI."""

from jaxnorm._backends.numba.call import load, run
from jaxnorm._backends.numba.loading import KernelError, load_kernels, warn_once
from jaxnorm._backends.numba.support import unsupported_reason

__all__ = ["KernelError", "load", "load_kernels", "run", "unsupported_reason", "warn_once"]
