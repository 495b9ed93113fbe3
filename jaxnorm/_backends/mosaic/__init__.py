"""Both passes as Mosaic GPU kernels. Only `call` and what it imports need Pallas."""

from jaxnorm._backends.mosaic.support import obstacle, run

__all__ = ["obstacle", "run"]
