"""Both passes as multi-threaded CPU kernels, compiled by Numba and called through XLA's FFI."""

from jaxnorm._backends.numba.call import run
from jaxnorm._backends.numba.support import drawback, load, obstacle

__all__ = ["drawback", "load", "obstacle", "run"]
