"""Running our code in the place of a linen module's `__call__`."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Unpack

import flax.linen as nn
import jax
from flax.linen import normalization
from flax.linen.module import Interceptor, InterceptorContext

from jaxnorm._common import checks
from jaxnorm._layers import overrides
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

_BATCH_CALLS = {
    inspect.unwrap(ours.__call__)
    for ours in (batch.BatchNorm, batch.ConditionalBatchNorm, batch.ConvBatchNorm)
}

_implementation = jax.make_user_context(None)
_options = jax.make_user_context(())
"""The overrides for batch norms, as sorted pairs of a name and a value."""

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
    """A module, with some attributes added or overridden."""

    def __init__(self, module: nn.Module, attributes: Mapping[str, object]) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


@functools.cache
def _view_class(name: str) -> type:
    """Errors give the name of a module's class."""
    return type(name, (_View,), {})


@functools.cache
def _added_attributes(ours: type) -> dict[str, object]:
    theirs = {field.name for field in dataclasses.fields(getattr(normalization, ours.__name__))}
    return {f.name: f.default for f in dataclasses.fields(ours) if f.name not in theirs}


def _overrides() -> dict[str, object]:
    options = dict(_options.value)
    # The model's own request for the running statistics is what this option overrides.
    untracked = not options.get("track_running_stats", True)
    return options | {"use_running_average": None} if untracked else options


def as_ours(module: nn.Module) -> Any:
    """A view of a norm that our code can run, with the options of the enclosing `intercept`.

    It is None for a subclass of Flax's that has its own `__call__`.
    """
    if isinstance(module, batch.BatchExtras):
        return _view_class(type(module).__name__)(module, _overrides())
    if (ours := _OURS.get(type(module).__call__)) is None:
        return None
    attributes = _added_attributes(ours) | {"implementation": _implementation.value}
    if ours is batch.BatchNorm:
        attributes |= _overrides()
    return _view_class(ours.__name__)(module, attributes)


def _ignoring_mode(body: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        given = inspect.signature(body).bind(*args, **kwargs)
        given.arguments.pop("use_running_average", None)
        return body(*given.args, **given.kwargs)

    return call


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
        body = inspect.unwrap(_OURS[call].__call__)
    elif _options.value and original.func in _BATCH_CALLS and original.args[0] is context.module:
        body = original.func
    else:
        return proceed(*args, **kwargs)
    if body in _BATCH_CALLS and "use_running_average" in _overrides():
        body = _ignoring_mode(body)
    redirect(context, body, as_ours(context.module))
    return proceed(*args, **kwargs)


@contextlib.contextmanager
def replacing(implementation: Implementation | None = None, **options: object) -> Iterator[None]:
    """`intercept`, with no check and no warning."""
    merged = tuple(sorted((dict(_options.value) | options).items()))
    with _implementation(implementation), _options(merged), intercepting(_run_ours):
        yield


_served: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes of the top-level modules of every block that has reached a norm."""


class _Observer:
    """An interceptor that notes what one block reaches, in order to warn at its end."""

    def __init__(self, has_options: bool) -> None:
        self.has_options = has_options
        self.models: set[type] = set()
        self.reached: set[tuple[str, ...]] = set()
        self.batch_norms: set[tuple[str, ...]] = set()

    def __call__(
        self,
        proceed: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: InterceptorContext,
    ) -> object:
        if (module := context.module).scope is not None:
            kind = _OURS.get(type(module).__call__, type(module))
            if not module.path:
                self.models.add(type(module))
            if isinstance(module, nn.BatchNorm):
                self.batch_norms.add(module.path)
            if issubclass(kind, (batch.BatchExtras, *(() if self.has_options else _OURS.values()))):
                self.reached.add(module.path)
        return proceed(*args, **kwargs)

    def warn(self) -> None:
        if self.reached:
            _served.update(self.models)
        if self.has_options and (missed := self.batch_norms - self.reached):
            names = ["/".join(path) or "the model" for path in missed]
            overrides.warn_of_missed("intercept", names, stacklevel=4)
        # A jitted function that an earlier block traced runs no interceptor. So reaching nothing is
        # a mistake only if there was no such block, or if this one ran a model that is new.
        elif not self.reached and (not _served or any(kind not in _served for kind in self.models)):
            advice = "NNX, use jaxnorm.nnx.convert"
            overrides.warn_of_nothing("intercept", self.has_options, advice, stacklevel=4)


@contextlib.contextmanager
def intercept(
    *, implementation: Implementation | None = None, **options: Unpack[overrides.Overrides]
) -> Iterator[None]:
    """Makes Flax's seven linen norms run jaxnorm's code, on the same variables.

    It holds for whatever this thread calls inside the block, through any transformation. A jitted
    function compiles once inside and once outside. A subclass with a `__call__` of its own is left
    alone. `@intercept()` decorates a function. If there was nothing to replace, it warns.

    Args:
        implementation: As in `batch_norm`, for every intercepted layer.
        **options: For every batch norm, Flax's or ours, in the place of its own: `frozen`,
            `fixed_parameters`, `track_running_stats`, `axis_name`, `axis_index_groups`, `momentum`,
            `debias`, `unbiased_variance`, `virtual_batch_size`, `renorm_limits`, `sow_moments`,
            `epsilon` and `dtype`. `track_running_stats=False` uses the batch in any mode. An inner
            block adds its options to those of an outer one.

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
        static = overrides.checked(options)
    observer = _Observer(bool(static))
    with replacing(implementation, **static), nn.intercept_methods(observer):
        yield
    observer.warn()
