"""Both passes as Mosaic GPU kernels. Only `call` and what it imports need Pallas."""

from jaxnorm._backends.mosaic.support import run, unsupported_reason

__all__ = ["run", "unsupported_reason"]
