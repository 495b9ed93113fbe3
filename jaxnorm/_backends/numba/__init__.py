"""Both passes as multi-threaded CPU kernels, compiled by Numba and called through XLA's FFI."""

from jaxnorm._backends.numba.call import run
from jaxnorm._backends.numba.loading import load_kernels
from jaxnorm._backends.numba.support import obstacle

__all__ = ["load_kernels", "obstacle", "run"]
