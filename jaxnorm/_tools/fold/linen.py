"""Folding the batch norms of a linen model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
from flax import core, traverse_util

from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._layers import norm as common
from jaxnorm._layers.batch import batch_geometry
from jaxnorm._linen import base, batch
from jaxnorm._linen import intercept as interception
from jaxnorm._tools import trees
from jaxnorm._tools.fold import planner as folding

Model = TypeVar("Model", bound=nn.Module)

_SIGNATURE = inspect.signature(batch.BatchNorm.__call__)
_COLLECTIONS = {"mean": "batch_stats", "var": "batch_stats", "scale": "params", "bias": "params"}


def _is_norm(context: Any) -> bool:
    return context.method_name == "__call__" and isinstance(context.module, nn.BatchNorm)


def _read(context: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The layer and its arguments, if the call is to a plain BatchNorm, Flax's or ours."""
    layer = context.module
    if not _is_norm(context):
        return None, {}
    if type(layer).__call__ is not batch.BatchNorm.__call__:
        layer = interception.as_ours(layer)
    if layer is None:
        return None, {}
    return layer, _SIGNATURE.bind(layer, *args, **kwargs).arguments


def _marker(survey: folding.Survey) -> Callable[..., Any]:
    def mark(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, given = _read(context, args, kwargs)
        if layer is None and _is_norm(context):
            survey.leave(context.module.path, "it has a __call__ of its own")
        if layer is None or not survey.accepts(
            layer.path, layer, given.get("use_running_average"), given.get("mask")
        ):
            return proceed(*args, **kwargs)
        used = {"mean": True, "var": True, "scale": layer.use_scale, "bias": layer.use_bias}
        arrays = {
            name: nn.unbox(layer.get_variable(collection, name))
            for name, collection in _COLLECTIONS.items()
            if used[name]
        }
        if any(array is None for array in arrays.values()):
            survey.leave(layer.path, "it is folded already, or its variables are missing")
            return proceed(*args, **kwargs)
        parameters = [arrays[name] for name in ("scale", "bias") if used[name]]
        floor = promote(*parameters) if parameters else None
        with base.error_context(layer):
            return survey.mark(layer.path, layer, given["x"], given.get("residual"), arrays, floor)

    return mark


@dataclasses.dataclass(frozen=True)
class _Shifter:
    """Makes each folded norm add its shift. Equal ones share JAX's cached traces."""

    root: trees.Path
    floors: tuple[tuple[trees.Path, Any], ...]

    def __call__(self, proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, given = _read(context, args, kwargs)
        floors = {(*self.root, *path): floor for path, floor in self.floors}
        if layer is not None and layer.path in floors:
            body = functools.partial(_shift, given=given, floor=floors[layer.path])
            interception.redirect(context, body, layer)
        return proceed(*args, **kwargs)


def _shift(layer: Any, *_: Any, given: dict[str, Any], floor: Any, **__: Any) -> jax.Array:
    with base.error_context(layer):
        if not (layer.is_initializing() or layer.has_variable("params", "shift")):
            raise checks.InputError(
                "this layer was folded, and has no `shift` among these variables. Apply the folded "
                "module to the variables that fold returned with it."
            )
        folding.require_evaluation(layer, given.get("use_running_average"))
        shape = checks.array("x", given["x"]).shape
        features = common.feature_shape(batch_geometry(layer, shape), shape)
        shift = layer.param("shift", nn.zeros, features, promote(floor, "float32"))
        return folding.add_shift(layer, given["x"], shift, given.get("residual"), floor)


@functools.cache
def _folded_class(kind: type, method: str, floors: Any) -> type:
    """The traced method serves a parent module, and `apply` serves `method=Model.function`."""

    def shifting(name: str) -> Callable[..., Any]:
        @nn.nowrap
        def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            with interception.intercepting(_Shifter(() if name == "apply" else self.path, floors)):
                return getattr(kind, name)(self, *args, **kwargs)

        return run

    methods = {name: shifting(name) for name in (method, "apply")}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def fold(
    module: Model,
    variables: Mapping[str, Any],
    /,
    *args: Any,
    method: str | Callable[..., Any] = "__call__",
    **kwargs: Any,
) -> tuple[Model, Any]:
    """Folds each batch norm that it safely can into the convolution or dense kernel before it.

    The pairs are found by tracing `module.apply(variables, *args, method=method, **kwargs)`, which
    should evaluate. A folded norm keeps one parameter, `shift`, and its activation and residual.
    The "jaxnorm" logger says at level INFO why any other was left; if all were, a warning does.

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
        method = folding.method_name(module, method)
    boxed = traverse_util.flatten_dict(core.unfreeze(variables))  # type: ignore[arg-type]
    survey = folding.Survey()

    def run(leaves: trees.Leaves) -> tuple[Any, trees.Leaves]:
        # What the model sows is a result too.
        options: Any = kwargs | {"mutable": kwargs.get("mutable") or "intermediates"}
        with interception.intercepting(_marker(survey)):
            y, after = module.apply(_nest(boxed, leaves), *args, method=method, **options)
        return y, trees.arrays_in(traverse_util.flatten_dict(core.unfreeze(after)))

    leaves = trees.arrays_in(boxed)
    parameters = {path for path in leaves if path[0] == "params"}
    collections = {name: (collection,) for name, collection in _COLLECTIONS.items()}
    changed, folded = survey.fold(run, leaves, parameters, collections)
    for path, (shift, _) in folded.items():
        for name, collection in (*_COLLECTIONS.items(), ("count", "batch_stats")):
            boxed.pop((collection, *path, name), None)
        boxed["params", *path, "shift"] = shift
    floors = tuple((path, floor) for path, (_, floor) in folded.items())
    fields = {f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.init}
    kind: type = type(module)
    result = _nest(boxed, changed)
    return (
        _folded_class(kind, method, floors)(**fields | {"parent": None}),
        core.freeze(result) if isinstance(variables, core.FrozenDict) else result,
    )


def _nest(boxed: trees.Leaves, leaves: trees.Leaves) -> Any:
    return traverse_util.unflatten_dict(trees.with_arrays(boxed, leaves))
