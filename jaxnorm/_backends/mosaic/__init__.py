"""Both passes as Mosaic GPU kernels. Only `call` and what it imports need Pallas."""

from jaxnorm._backends.mosaic.support import OLDEST_JAX, run, unsupported_reason

__all__ = ["OLDEST_JAX", "run", "unsupported_reason"]
