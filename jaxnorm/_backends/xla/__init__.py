"""Both passes in plain `jax.numpy`, for every platform."""

from jaxnorm._backends.xla.compilation import Compilation
from jaxnorm._backends.xla.passes import reduce_phase, reference, result_types, run, sum_to

__all__ = ["Compilation", "reduce_phase", "reference", "result_types", "run", "sum_to"]
