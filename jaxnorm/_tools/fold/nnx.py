"""Folding the batch norms of an NNX model."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._layers import batch
from jaxnorm._nnx import base as _base
from jaxnorm._nnx import batch as _batch
from jaxnorm._nnx import convert as _convert
from jaxnorm._nnx.convert import Model
from jaxnorm._tools import trees
from jaxnorm._tools.fold import planner as folding


class FoldedBatchNorm(nnx.Module):
    """What `fold` leaves of a batch norm: `activation(x + shift + residual)`.

    It is called as the norm was, and raises in training mode.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
        >>> model.eval()
        >>> print(fold(model, jnp.ones((1, 3))).layers[1].shift[...])
        [0. 0.]
    """

    shift: nnx.Param
    promotes_to: Any
    set_view = nnx.BatchNorm.set_view

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
        renorm_limits: Any = None,
    ) -> jax.Array:
        with _base.error_context(self):
            folding.require_evaluation(self, use_running_average)
            shape = checks.array("x", x).shape
            shift = _base.unflatten(self.shift[...], batch.batch_geometry(self, shape), shape)
            return folding.add_shift(self, x, shift, residual, self.promotes_to)


class _Marker(_batch.BatchNorm):
    """A batch norm that reports its calls to a survey."""

    survey: folding.Survey
    path: trees.Path

    def __call__(
        self, x: ArrayLike, use_running_average: bool | None = None, **keywords: Any
    ) -> jax.Array:
        if self.promote_dtype is not dtypes.promote_dtype:
            self.survey.leave(self.path, "it has a promote_dtype of its own")
        if not self.survey.accepts(self.path, self, use_running_average, keywords.get("mask")):
            return super().__call__(x, use_running_average, **keywords)
        with _base.error_context(self):
            values = _base.read(self, x, *folding.VARIABLES)
            arrays = {name: values[name] for name in folding.VARIABLES if values[name] is not None}
            floor = promote(*arrays.values())
            return self.survey.mark(self.path, self, x, keywords.get("residual"), arrays, floor)


def _flat(model: Any) -> trees.Leaves:
    return dict(nnx.to_flat_state(nnx.state(model, graph=True)))


def _is_plain(layer: Any) -> bool:
    """Whether it is a BatchNorm, or a subclass that only constructs one and can lose its class."""
    added = [kind for kind in type(layer).__mro__ if kind not in _batch.BatchNorm.__mro__]
    names = {name for kind in added for name in vars(kind) if not name.startswith("_pytree__")}
    own = {name for name in names if name == "__call__" or not name.startswith("__")}
    return isinstance(layer, nnx.BatchNorm) and own <= {"_abc_impl"}


def fold(
    model: Model, /, *args: Any, method: str | Callable[..., Any] = "__call__", **kwargs: Any
) -> Model:
    """`jaxnorm.fold` for NNX: a copy of the model, with a `FoldedBatchNorm` for each folded norm.

    The pairs are found by tracing `model(*args, **kwargs)`, or the given method. Call
    `model.eval()` first. The model is not changed.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
        >>> model.eval()
        >>> type(fold(model, jnp.ones((1, 6, 6, 3))).layers[1]).__name__
        'FoldedBatchNorm'
    """
    with checks.error_context("fold"):
        marked, result = _convert.copy(model), _convert.copy(model)
        name = folding.method_name(model, method)
    survey = folding.Survey()
    for path, layer in _convert.modules(marked).items():
        if _is_plain(layer) and (isinstance(layer, _batch.BatchNorm) or _convert.make_ours(layer)):
            _convert.become(layer, _Marker, survey=survey, path=path)
        elif isinstance(layer, nnx.BatchNorm):
            survey.leave(path, f"its class, {type(layer).__name__}, adds to BatchNorm")
    graph, variables = nnx.graphdef(marked, graph=True), _flat(marked)

    def run(leaves: trees.Leaves) -> tuple[Any, trees.Leaves]:
        state = nnx.from_flat_state(trees.with_arrays(variables, leaves))
        traced = nnx.merge(graph, state, copy=True)
        # The arguments may hold state too, such as an `Rngs`, which must not see the trace.
        positional, keywords = nnx.clone((args, kwargs), graph=True)
        y = getattr(traced, name)(*positional, **keywords)
        return y, trees.arrays_in(_flat(traced))

    # A variable with two owners may serve a layer that this call does not reach.
    shared = {path for paths in nnx.find_duplicates(model) for path in paths}
    parameters = {path for path, value in variables.items() if isinstance(value, nnx.Param)}
    changed, folded = survey.fold(
        run, trees.arrays_in(variables), parameters - shared, dict.fromkeys(folding.VARIABLES, ())
    )
    nnx.update(result, nnx.from_flat_state(trees.with_arrays(_flat(result), changed)))
    layers = _convert.modules(result)
    for path, (shift, floor) in folded.items():
        layer = layers[path]
        _convert.make_ours(layer)
        for variable in vars(layer).keys() & {*folding.VARIABLES, "count"}:
            delattr(layer, variable)
        _convert.become(layer, FoldedBatchNorm, shift=nnx.Param(shift), promotes_to=floor)
    return result
