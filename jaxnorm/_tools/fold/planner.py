"""Folding every batch norm of a model that can be, whatever holds its variables."""

import inspect
import logging
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._functions.batch import batch_norm_inference
from jaxnorm._functions.fold import fold_batch_norm
from jaxnorm._layers import batch
from jaxnorm._layers import norm as common
from jaxnorm._tools import trees
from jaxnorm._tools.fold.rescaling import Graph, Obstacle, Rescaling, Value, absorb
from jaxnorm._tools.trees import Leaves, Path

VARIABLES = ("mean", "var", "scale", "bias")
_logger = logging.getLogger("jaxnorm")


def add_shift(layer: Any, x: Any, shift: Any, residual: Any, floor: Any) -> jax.Array:
    """What is left of a folded norm. `floor` is the dtype that its variables promoted x to."""
    x = checks.array("x", x)
    return batch_norm_inference(
        x,
        np.zeros(shift.shape, np.float32),
        np.ones(shift.shape, np.float32),
        bias=shift,
        feature_axes=layer.axis,
        epsilon=0.0,
        residual=residual,
        activation=layer.activation,
        dtype=common.output_dtype(layer, x, residual, floor),
        # Plain operations, so that XLA drops the constants and fuses the rest into its neighbours.
        implementation="autodiff",
    )


def require_evaluation(layer: Any, asked: bool | None) -> None:
    if not uses_running(layer, asked):
        raise InputError(
            "this batch norm was folded into the kernel before it, and cannot use the batch's "
            "statistics. Run it with use_running_average=True, and train the unfolded model."
        )


def uses_running(layer: Any, asked: bool | None) -> bool | None:
    return layer.frozen or (layer.use_running_average if asked is None else asked)


def method_name(model: Any, method: Any) -> str:
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    if not callable(inspect.getattr_static(model, name, None)):
        raise InputError(
            f"method must be a method of {type(model).__name__} or its name, but is {method!r}."
        )
    return name


class Call(NamedTuple):
    """One call of a norm on its running statistics."""

    path: Path
    shape: Shape
    features: tuple[int, ...]
    names: tuple[str, ...]
    settings: dict[str, Any]
    floor: np.dtype | None


class Folded(NamedTuple):
    shift: jax.Array
    floor: np.dtype | None


class Survey:
    """Marks the batch norms in one trace of a model, then folds those that the trace allows."""

    def __init__(self) -> None:
        self._calls: dict[str, Call] = {}
        self._left: dict[Path, str] = {}

    def accepts(self, path: Path, layer: Any, asked: bool | None, mask: Any) -> bool:
        if not (layer.track_running_stats and uses_running(layer, asked)):
            self.leave(path, "it uses the batch's statistics")
        elif mask is not None:
            self.leave(path, "it is called with a mask")
        elif isinstance(layer.epsilon, jax.core.Tracer):
            self.leave(path, "its epsilon is computed")
        return path not in self._left

    def leave(self, path: Path, reason: str) -> None:
        self._left.setdefault(path, reason)

    def mark(
        self, path: Path, layer: Any, x: Any, residual: Any, arrays: dict[str, Any], floor: Any
    ) -> jax.Array:
        """Stands in for a norm, with a named `jit` that takes x and the variables that it sees."""
        x = checks.array("x", x)
        layout = batch.batch_geometry(layer, x.shape)
        settings = {"epsilon": layer.epsilon, "zero_centered_scale": layer.zero_centered_scale}

        def mark(x: jax.Array, *_: jax.Array) -> jax.Array:
            # JAX would forward x itself around the call.
            return jax.lax.optimization_barrier(x)

        mark.__name__ = name = f"jaxnorm.fold.{len(self._calls)}"
        self._calls[name] = Call(path, x.shape, layout.features, tuple(arrays), settings, floor)
        shift = np.zeros(common.feature_shape(layout, x.shape), np.float32)
        return add_shift(layer, jax.jit(mark)(x, *arrays.values()), shift, residual, floor)

    def fold(
        self,
        run: Callable[[Leaves], tuple[Any, Leaves]],
        leaves: Leaves,
        parameters: Container[Path],
        collections: Mapping[str, Path],
    ) -> tuple[Leaves, dict[Path, Folded]]:
        """The parameters that change, and what is left of each folded norm.

        Args:
            run: From the model's arrays to its results, and the arrays that it leaves.
            leaves: The model's arrays.
            parameters: Those that may be rescaled.
            collections: For each of a norm's variables, what comes before the norm's path in its.
        """
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves.values()):
            raise InputError("fold: the model's variables are abstract. Load their values first.")
        graph = self._trace(run, leaves)
        paths = dict(zip(graph.inputs, leaves, strict=True))
        free = {value for value, path in paths.items() if path in parameters}
        changed: Leaves = {}
        folded = {}
        for call, (x, *variables) in self._sites(graph, paths, len(collections["mean"])):
            homes = {name: (*collections[name], *call.path, name) for name in call.names}
            try:
                if [*map(paths.get, variables)] != [*homes.values()] or x.aval.shape != call.shape:
                    raise Obstacle("it is mapped over an axis, or its variables are not its own")
                _check_variables(variables, call)
                found = absorb(x, Rescaling(_channels(call)), free)
                targets = {paths[value]: how for value, how in found.items()}
                arrays = {name: leaves[home] for name, home in homes.items()}
                factor, shift = _factor_and_shift(arrays, call.settings)
                rescaled = {at: _rescale(leaves[at], factor, how) for at, how in targets.items()}
            except Obstacle as obstacle:
                self.leave(call.path, str(obstacle))
            if call.path not in self._left:
                changed |= rescaled
                folded[call.path] = Folded(shift, call.floor)
        self._report(len(folded))
        return changed, folded

    def _sites(
        self, graph: Graph, paths: dict[Value, Path], depth: int
    ) -> Iterator[tuple[Call, tuple[Value, ...]]]:
        """Each call that the graph shows, with its operands: x, then the mean and the others."""
        for name, call in self._calls.items():
            # A scan hoists the constant part of a call out of its loop, under the same name.
            sites = [site for site in graph.marked[name] if len(site) == 1 + len(call.names)]
            if not sites:
                self.leave(call.path, "it is inside control flow, or a custom derivative rule")
            for index, site in enumerate(sites):
                # `linen.jit` traces one of several equal modules, so only its mean names another.
                repeated = index > 0 and site[1] in paths
                yield call._replace(path=paths[site[1]][depth:-1]) if repeated else call, site

    def _trace(self, run: Callable[[Leaves], tuple[Any, Leaves]], leaves: Leaves) -> Graph:
        paths: list[Path | None] = []

        def flat(*arrays: Any) -> list[Any]:
            results, after = run(dict(zip(leaves, arrays, strict=True)))
            pairs = [(None, result) for result in jax.tree.leaves(results)] + [*after.items()]
            traced = [pair for pair in pairs if isinstance(pair[1], jax.core.Tracer)]
            paths.extend(path for path, _ in traced)
            return [array for _, array in traced]

        with jax.disable_jit(False):
            graph = Graph(jax.make_jaxpr(flat)(*leaves.values()), self._calls)
        inputs: dict[Any, Value] = dict(zip(leaves, graph.inputs, strict=True))
        for path, output in zip(paths, graph.outputs, strict=True):
            # An array that stays where it was has not been used.
            output.uses += inputs.get(path) is not output
        return graph

    def _report(self, count: int) -> None:
        lines = [f"{trees.name(path)}: {why}" for path, why in self._left.items()]
        for line in lines:
            _logger.info("fold left %s", line)
        if count == 0:
            found = "; ".join(lines[:3]) or "the call reaches no plain BatchNorm"
            warnings.warn(
                f"fold: nothing was folded ({found}). It takes a BatchNorm in evaluation mode, "
                "straight after a convolution or dense layer.",
                stacklevel=4,
            )


def _check_variables(variables: list[Value], call: Call) -> None:
    if any(variable.uses > 1 for variable in variables):
        raise Obstacle("it is called twice, or its variables are also used elsewhere")
    if not all(jnp.issubdtype(variable.aval.dtype, jnp.floating) for variable in variables):
        raise Obstacle("its variables are not real")
    shapes = {variable.aval.shape for variable in variables}
    if len(shapes) > 1 or variables[0].aval.size != _channels(call).size:
        raise Obstacle(f"its variables do not fit x of shape {call.shape}")


def _channels(call: Call) -> np.ndarray:
    shape = [size if axis in call.features else 1 for axis, size in enumerate(call.shape)]
    return np.arange(np.prod(shape)).reshape(shape)


def _factor_and_shift(arrays: dict[str, Any], settings: dict[str, Any]) -> Any:
    """The factors in a flat array that any device can index, and the shift in the mean's shape."""
    mean = jnp.asarray(arrays["mean"])
    ones = jnp.ones_like(mean, promote(*arrays.values(), jnp.float32))
    axes = tuple(range(mean.ndim))
    factor, shift = fold_batch_norm(ones, **arrays, **settings, feature_axes=axes)
    if jax.typeof(factor).sharding.mesh.explicit_axes:
        placed: Any = jax.typeof(factor) if isinstance(factor, jax.core.Tracer) else factor
        factor = jax.sharding.reshard(factor, placed.sharding.update(spec=jax.P()))
    return factor.ravel(), shift


def _rescale(array: Any, factor: jax.Array, how: Rescaling) -> jax.Array:
    wide = promote(array, factor)
    result = jnp.asarray(array, wide) * factor[how.channels].astype(wide)
    if not isinstance(result, jax.core.Tracer) and not (abs(result) <= how.limit).all():
        raise Obstacle("the folded kernel would not be finite in the dtype that the layer uses")
    return result.astype(array.dtype)
