"""Running our code in the place of a linen module's `__call__`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from flax.linen import normalization
from flax.linen.module import Interceptor, InterceptorContext

from jaxnorm._common import checks
from jaxnorm._linen import batch, norms, weights
from jaxnorm._maths.problem import Implementation

_OURS: dict[object, type] = {
    getattr(normalization, ours.__name__).__call__: ours
    for ours in (
        batch.BatchNorm,
        norms.LayerNorm,
        norms.RMSNorm,
        norms.GroupNorm,
        norms.InstanceNorm,
        weights.WeightNorm,
        weights.SpectralNorm,
    )
}
"""Our class, by the `__call__` of the Flax class that it replaces."""

_active = jax.make_user_context(frozenset())
"""The active interceptors. As a user context they are part of JAX's cache keys."""


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """`nn.intercept_methods`, but a jitted function is traced anew inside it."""
    with _active(_active.value | {interceptor}), nn.intercept_methods(interceptor):
        yield


def redirect(context: InterceptorContext, body: Callable[..., object], module: object) -> None:
    """Makes an intercepted call end in `body(module, ...)`.

    Calling `body` directly would skip any inner interceptors. Their chain ends in `orig_method`,
    a `functools.partial` that Flax makes for this one call, so this rewrites that in place.
    """
    original: Any = context.orig_method
    original.__setstate__((body, (module,), {}, None))


class _View:
    """One of Flax's modules, with the defaults of the attributes that ours add."""

    def __init__(self, module: nn.Module, implementation: Implementation | None) -> None:
        self._module, self.implementation = module, implementation

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


@functools.cache
def _view_class(ours: type) -> type:
    theirs = {field.name for field in dataclasses.fields(getattr(normalization, ours.__name__))}
    added = [field for field in dataclasses.fields(ours) if field.name not in theirs]
    return type(ours.__name__, (_View,), {field.name: field.default for field in added})


def as_ours(module: nn.Module, implementation: Implementation | None = None) -> Any:
    """A view of one of Flax's norms that our code can run, or None if it has its own `__call__`."""
    ours = _OURS.get(type(module).__call__)
    return ours and _view_class(ours)(module, implementation)


_implementation = jax.make_user_context(None)


def _run_ours(
    proceed: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: InterceptorContext,
) -> object:
    call, original = type(context.module).__call__, context.orig_method
    assert isinstance(original, functools.partial)
    # Another interceptor may have redirected the call already.
    if call in _OURS and original.func is inspect.unwrap(call):
        view = as_ours(context.module, _implementation.value)
        redirect(context, inspect.unwrap(_OURS[call].__call__), view)
    return proceed(*args, **kwargs)


@contextlib.contextmanager
def intercept(*, implementation: Implementation | None = None) -> Iterator[None]:
    """Makes Flax's seven linen norms run jaxnorm's code, on the same variables.

    It holds for whatever this thread calls inside the block, through any transformation. A jitted
    function compiles once inside and once outside. A subclass with a `__call__` of its own is left
    alone. `@intercept()` decorates a function.

    Args:
        implementation: As in `batch_norm`, for every intercepted layer.

    Example:
        >>> x = jnp.array([40000.0, 40001.0, 40002.0, 40003.0])
        >>> with intercept():
        ...     y, variables = nn.LayerNorm().init_with_output(jax.random.key(0), x)
        >>> with jnp.printoptions(precision=3):
        ...     print(y)
        [-1.342 -0.447  0.447  1.342]
    """
    with checks.error_context("intercept"):
        checks.implementation(implementation)
    with _implementation(implementation), intercepting(_run_ours):
        yield
