"""Folding the batch norms of a linen model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax import core, traverse_util
from flax.linen.module import Interceptor, InterceptorContext
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._layers import geometries
from jaxnorm._layers.settings import BatchSettings
from jaxnorm._linen import base, batch, intercept
from jaxnorm._tools import trees
from jaxnorm._tools.fold.planner import Planner, method_name, with_zeros
from jaxnorm._tools.fold.shift import MISFIT, add_shift, require_evaluation
from jaxnorm._tools.trees import Leaf, Path

type _FoldedNorms = tuple[tuple[Path, np.dtype | None], ...]
"""The path and the `promotes_to` of each, in a form that can be hashed."""

_SIGNATURE = inspect.signature(batch.BatchNorm.__call__)
_COLLECTIONS = {"mean": "batch_stats", "var": "batch_stats", "scale": "params", "bias": "params"}


class _Intercepted(NamedTuple):
    """A call of a plain BatchNorm, Flax's or ours."""

    layer: nn.Module
    x: ArrayLike
    use_running_average: bool | None
    mask: ArrayLike | None
    residual: ArrayLike | None


def _is_norm(context: InterceptorContext) -> bool:
    return context.method_name == "__call__" and isinstance(context.module, nn.BatchNorm)


def _read(
    context: InterceptorContext, args: tuple[object, ...], kwargs: dict[str, object]
) -> _Intercepted | None:
    layer = context.module
    if not _is_norm(context):
        return None
    if type(layer).__call__ not in (nn.BatchNorm.__call__, batch.BatchNorm.__call__):
        return None
    layer = intercept.as_ours(layer)
    given = _SIGNATURE.bind(layer, *args, **kwargs).arguments
    optional = map(given.get, ("use_running_average", "mask", "residual"))
    return _Intercepted(layer, given["x"], *optional)


def _marker(planner: Planner) -> Interceptor:
    """An interceptor that hands each batch norm's call to the planner."""

    def mark(
        proceed: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: InterceptorContext,
    ) -> object:
        if (call := _read(context, args, kwargs)) is None:
            if _is_norm(context):
                planner.skip(context.module.path, "it has a __call__ of its own")
            return proceed(*args, **kwargs)
        layer, settings = call.layer, BatchSettings.of(call.layer)
        if not planner.accepts(layer.path, settings, call.use_running_average, call.mask):
            return proceed(*args, **kwargs)
        used = {"mean": True, "var": True, "scale": layer.use_scale, "bias": layer.use_bias}
        arrays = {
            name: nn.unbox(layer.get_variable(collection, name))
            for name, collection in _COLLECTIONS.items()
            if used[name]
        }
        if any(array is None for array in arrays.values()):
            planner.skip(layer.path, "it is folded already, or its variables are missing")
            return proceed(*args, **kwargs)
        parameters = [arrays[name] for name in ("scale", "bias") if used[name]]
        promotes_to = promote(*parameters) if parameters else None
        with base.error_context(layer):
            return planner.mark(layer.path, settings, call.x, call.residual, arrays, promotes_to)

    return mark


@dataclasses.dataclass(frozen=True)
class _Shifter:
    """An interceptor that makes each folded norm add its shift.

    It is part of JAX's cache keys, so it compares by value, or every call would be traced anew.
    """

    root: Path
    norms: _FoldedNorms

    def __call__(
        self,
        proceed: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: InterceptorContext,
    ) -> object:
        call = _read(context, args, kwargs)
        dtypes = {(*self.root, *path): dtype for path, dtype in self.norms}
        if call is not None and call.layer.path in dtypes:
            intercept.redirect(
                context, lambda *_, **__: _shift(call, dtypes[call.layer.path]), call.layer
            )
        return proceed(*args, **kwargs)


def _shift(call: _Intercepted, promotes_to: np.dtype | None) -> jax.Array:
    layer, settings = call.layer, BatchSettings.of(call.layer)
    with base.error_context(layer):
        if not (layer.is_initializing() or layer.has_variable("params", "shift")):
            raise checks.InputError(MISFIT)
        require_evaluation(settings, call.use_running_average)
        shape = checks.array("x", call.x).shape
        features = geometries.feature_shape(geometries.batch(shape, settings.axis), shape)
        shift = layer.param("shift", nn.zeros, features, promote(promotes_to, "float32"))
        return add_shift(settings, call.x, shift, call.residual, promotes_to)


@functools.cache
def _folded_class(kind: type, method: str, norms: _FoldedNorms) -> type:
    """A subclass that runs under a `_Shifter`.

    It overrides the traced method, which a parent module calls, and `apply`, as
    `apply(method=Model.function)` would bypass the first override.
    """

    def shifting(name: str) -> Callable[..., object]:
        @nn.nowrap
        def run(self: nn.Module, *args: object, **kwargs: object) -> object:
            with intercept.intercepting(_Shifter(() if name == "apply" else self.path, norms)):
                return getattr(kind, name)(self, *args, **kwargs)

        return run

    @nn.nowrap
    def reduce(self: nn.Module) -> tuple[object, ...]:
        # Pickle cannot find this class by its name, so it stores how to make it again.
        return _folded, (_rebuilt(self, kind), method, norms)

    methods = {name: shifting(name) for name in (method, "apply")} | {"__reduce__": reduce}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def _rebuilt(module: nn.Module, kind: type) -> Any:
    """An unbound module of another class, with the same attributes."""
    fields = {f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.init}
    return kind(**fields | {"parent": None})


def _folded[Model: nn.Module](module: Model, method: str, norms: _FoldedNorms) -> Model:
    """The module with these norms folded. Pickles name this function."""
    kind: type = type(module)
    return _rebuilt(module, _folded_class(kind, method, norms))


def fold[Model: nn.Module](
    module: Model,
    variables: Mapping[str, object],
    /,
    *args: object,
    method: str | Callable[..., object] = "__call__",
    **kwargs: object,
) -> tuple[Model, Any]:
    """Folds each batch norm that it safely can into the convolution or dense kernel before it.

    The pairs are found by tracing `module.apply(variables, *args, method=method, **kwargs)`, which
    should evaluate. A folded norm keeps one parameter, `shift`, and its activation and residual.
    The "jaxnorm" logger says at level INFO why any other was left; if all were, a warning does.

    The variables and the inputs may be abstract, which gives the module and the shapes to restore a
    folded checkpoint into. That assumes that no folded kernel overflowed, and a checkpoint that
    does not fit raises. The folded module can be pickled if the original can.

    Returns:
        A module and its variables, for calls that take the same route through the model, with any
        batch size. The arguments are not changed.

    Example:
        >>> model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
        >>> x = jnp.ones((2, 3))
        >>> folded, variables = fold(model, model.init(jax.random.key(0), x), x)
        >>> list(variables), list(variables["params"]["layers_1"])
        (['params'], ['shift'])
        >>> folded.apply(variables, x).shape
        (2, 4)
    """
    with checks.error_context("fold"):
        if not isinstance(module, nn.Module) or not isinstance(variables, Mapping):
            raise checks.InputTypeError(
                f"it takes a linen module and its variables, but got a {type(module).__name__} and "
                f"a {type(variables).__name__}. For NNX, use jaxnorm.nnx.fold."
            )
        method = method_name(module, method)
    boxed = traverse_util.flatten_dict(core.unfreeze(variables))  # type: ignore[arg-type]
    planner = Planner()

    def run(leaves: Mapping[Path, Leaf]) -> tuple[object, dict[Path, Leaf]]:
        # A sown value counts as an output: folding must not change it either.
        mutable = kwargs.get("mutable") or "intermediates"
        inputs, options = with_zeros((args, kwargs | {"mutable": mutable}))
        with intercept.intercepting(_marker(planner)):
            y, after = module.apply(_nest(boxed, leaves), *inputs, method=method, **options)
        return y, trees.arrays_in(traverse_util.flatten_dict(core.unfreeze(after)))

    leaves = trees.arrays_in(boxed)
    parameters = {path for path in leaves if path[0] == "params"}
    prefixes = {name: (collection,) for name, collection in _COLLECTIONS.items()}
    changed, folded = planner.fold(run, leaves, parameters, prefixes)
    for path, (shift, _) in folded.items():
        for name, collection in (*_COLLECTIONS.items(), ("count", "batch_stats")):
            boxed.pop((collection, *path, name), None)
        boxed["params", *path, "shift"] = shift
    norms = tuple((path, norm.promotes_to) for path, norm in folded.items())
    result = _nest(boxed, changed)
    return (
        _folded(module, method, norms),
        core.freeze(result) if isinstance(variables, core.FrozenDict) else result,
    )


def _nest(boxed: dict[Path, object], leaves: Mapping[Path, Leaf]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(trees.with_arrays(boxed, leaves))
