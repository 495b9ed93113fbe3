"""Folding the batch norms of an NNX model."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.dtypes import promote
from jaxnorm._layers import geometries
from jaxnorm._layers.settings import BatchSettings, Limits
from jaxnorm._nnx import base, batch, convert
from jaxnorm._tools import trees
from jaxnorm._tools.fold.planner import VARIABLES, Planner, method_name, with_zeros
from jaxnorm._tools.fold.shift import MISFIT, add_shift, require_evaluation
from jaxnorm._tools.trees import Leaf, Path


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
    promotes_to: np.dtype
    set_view = nnx.BatchNorm.set_view

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
        renorm_limits: Limits | None = None,
    ) -> jax.Array:
        with base.error_context(self):
            settings = BatchSettings.of(self)
            # `nnx.update` adds the variables of an unfolded checkpoint, and leaves the shift alone.
            if trees.is_abstract(self.shift.get_value()) or hasattr(self, "mean"):
                raise checks.InputError(MISFIT)
            require_evaluation(settings, use_running_average)
            shape = checks.array("x", x).shape
            shift = base.unflatten(self.shift[...], geometries.batch(shape, settings.axis), shape)
            return add_shift(settings, x, shift, residual, self.promotes_to)


class _Marker(batch.BatchNorm):
    """A batch norm that hands its calls to the planner."""

    planner: Planner
    path: Path

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
        renorm_limits: Limits | None = None,
    ) -> jax.Array:
        settings = BatchSettings.of(self)
        if self.promote_dtype is not dtypes.promote_dtype:
            self.planner.skip(self.path, "it has a promote_dtype of its own")
        if not self.planner.accepts(self.path, settings, use_running_average, mask):
            return super().__call__(
                x,
                use_running_average,
                mask=mask,
                residual=residual,
                update_stats=update_stats,
                renorm_limits=renorm_limits,
            )
        with base.error_context(self):
            x, values = base.read(self, checks.array("x", x), *VARIABLES)
            promotes_to = promote(*values.values())
            return self.planner.mark(self.path, settings, x, residual, values, promotes_to)


def _flat(model: object) -> dict[Path, nnx.Variable]:
    return dict(nnx.to_flat_state(nnx.state(model, graph=True)))


def _is_plain(layer: nnx.Module) -> bool:
    """Whether it is a BatchNorm, or a subclass that adds no method for folding to lose."""
    added = [kind for kind in type(layer).__mro__ if kind not in batch.BatchNorm.__mro__]
    names = {name for kind in added for name in vars(kind) if not name.startswith("_pytree__")}
    own = {name for name in names if name == "__call__" or not name.startswith("__")}
    return isinstance(layer, nnx.BatchNorm) and own <= {"_abc_impl"}


def fold[Model](
    model: Model,
    /,
    *args: object,
    method: str | Callable[..., object] = "__call__",
    **kwargs: object,
) -> Model:
    """`jaxnorm.fold` for NNX: a copy of the model, with a `FoldedBatchNorm` for each folded norm.

    The pairs are found by tracing `model(*args, **kwargs)`, or the given method. Call
    `model.eval()` first. The model may be abstract, and is not changed.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
        >>> model.eval()
        >>> type(fold(model, jnp.ones((1, 6, 6, 3))).layers[1]).__name__
        'FoldedBatchNorm'
    """
    with checks.error_context("fold"):
        marked, result = convert.copy(model), convert.copy(model)
        name = method_name(model, method)
    planner = Planner()
    for path, layer in convert.modules(marked).items():
        if _is_plain(layer) and (isinstance(layer, batch.BatchNorm) or convert.make_ours(layer)):
            convert.change_class(layer, _Marker, planner=planner, path=path)
        elif isinstance(layer, nnx.BatchNorm):
            planner.skip(path, f"its class, {type(layer).__name__}, adds to BatchNorm")
    graph, variables = nnx.graphdef(marked, graph=True), _flat(marked)

    def run(leaves: Mapping[Path, Leaf]) -> tuple[object, dict[Path, Leaf]]:
        state = nnx.from_flat_state(trees.with_arrays(variables, leaves))
        traced = nnx.merge(graph, state, copy=True)
        # The arguments may hold state too, such as an `Rngs`, into which no tracer must leak.
        positional, keywords = nnx.clone(with_zeros((args, kwargs)), graph=True)
        y = getattr(traced, name)(*positional, **keywords)
        return y, trees.arrays_in(_flat(traced))

    # A shared variable may also belong to a layer that this call does not reach.
    shared = {path for paths in nnx.find_duplicates(model) for path in paths}
    parameters = {path for path, value in variables.items() if isinstance(value, nnx.Param)}
    changed, folded = planner.fold(
        run, trees.arrays_in(variables), parameters - shared, dict.fromkeys(VARIABLES, ())
    )
    nnx.update(result, nnx.from_flat_state(trees.with_arrays(_flat(result), changed)))
    layers = convert.modules(result)
    for path, (shift, promotes_to) in folded.items():
        layer = layers[path]
        convert.make_ours(layer)
        for variable in vars(layer).keys() & {*VARIABLES, "count"}:
            delattr(layer, variable)
        convert.change_class(
            layer, FoldedBatchNorm, shift=nnx.Param(shift), promotes_to=promotes_to
        )
    return result
