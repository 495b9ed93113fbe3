"""Running one function both as the user would and, when `wide`, in float64 on the CPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxnorm.testing._layout import coarsest
from jaxnorm.testing._precision import dtypes_on_path, precision_of
from jaxnorm.testing._widen import widen

# The reference is run a few dozen times at most, so compiling it costs more than running it.
_QUICK = {"xla_backend_optimization_level": 0}


class NoFloat64Error(Exception):
    """The function cannot serve as its own float64 reference."""


class Program(NamedTuple):
    run: Callable
    precision: np.dtype  # The coarsest dtype on the way from the inputs to the outputs.


class Runtime:
    """Compiles a function and its derivatives or, if it is not traceable, runs them op by op."""

    def __init__(self, traceable: bool, widens: bool) -> None:
        """`widens` is whether a wide run takes casts to float32 as casts to float64."""
        self._traceable, self._widens = traceable, widens
        self._clears_caches = False

    @contextlib.contextmanager
    def settings(self, wide: bool) -> Iterator[None]:
        # Large steps leave the domain on purpose, so NaN is no error. An accelerator's default
        # matmul precision is below float32's, and would fail a float32 check.
        with (
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.default_matmul_precision("highest"),
            _float64_on_cpu() if wide else contextlib.nullcontext(),
        ):
            yield

    def compile(
        self, call: Callable, arrays: Sequence[jax.typing.ArrayLike], wide: bool
    ) -> Program:
        """Call this within `settings`."""
        if not self._traceable:
            run = jax.disable_jit()(call)
            return Program(run, coarsest(map(jnp.result_type, [*arrays, *run(*arrays)])))
        if not wide:
            return _compile(jax.jit(call).trace(*arrays))
        if not self._clears_caches:
            try:
                return self._compile_wide(call, arrays)
            except Exception:
                self._clears_caches = True
        # JAX converts a closed-over 64-bit NumPy array once, under the x64 setting of the time, and
        # reuses that copy while any cached trace holds it. A trace under the other setting then
        # fails. So clear the caches before this trace, and again before the user's next.
        jax.clear_caches()
        try:
            return self._compile_wide(call, arrays)
        finally:
            jax.clear_caches()

    def _compile_wide(self, call: Callable, arrays: Sequence[jax.typing.ArrayLike]) -> Program:
        traced = jax.jit(call).trace(*arrays)
        if self._widens and np.dtype("float32") in dtypes_on_path(traced.jaxpr.jaxpr):
            # An operation may refuse float64 with any exception. The casts then have to stay.
            with contextlib.suppress(Exception):
                widened = jax.jit(jaxpr_as_fun(widen(traced.jaxpr)))
                return _compile(widened.trace(*arrays), _QUICK)
        return _compile(traced, _QUICK)


def _compile(traced: jax.stages.Traced, options: dict[str, Any] | None = None) -> Program:
    return Program(traced.lower().compile(options), precision_of(traced.jaxpr.jaxpr))


@contextlib.contextmanager
def _float64_on_cpu() -> Iterator[None]:
    # Standard promotion lets float64 inputs meet the narrower arrays that a function closes over.
    with (
        jax.enable_x64(True),
        jax.default_device(jax.devices("cpu")[0]),
        jax.numpy_dtype_promotion("standard"),
    ):
        try:
            yield
        except Exception as error:
            # A kernel may refuse float64 with any exception. An error that has nothing to do
            # with the dtype comes up again when the caller retries in the user's own.
            raise NoFloat64Error(str(error)) from error
