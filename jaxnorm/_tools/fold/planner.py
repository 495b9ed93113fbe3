"""Decides which batch norms of a model can be folded, and computes the new parameters.

The model is traced once, with each norm replaced by a marker that shows in the jaxpr. From each
marker, `rescaling` walks back to the parameters that can take over the norm's factor.
"""

import collections
import inspect
import logging
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, primitives
from jax.typing import ArrayLike

from jaxnorm._common import checks
from jaxnorm._common.checks import InputError, Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._common.graph import Graph, Node
from jaxnorm._functions.fold import fold_batch_norm
from jaxnorm._layers import geometries, modes
from jaxnorm._layers.settings import BatchSettings
from jaxnorm._tools import trees
from jaxnorm._tools.fold.rescaling import NotFoldable, Rescaling, find_rescalings
from jaxnorm._tools.fold.shift import add_shift
from jaxnorm._tools.trees import Leaf, Path

VARIABLES = ("mean", "var", "scale", "bias")
_IDENTITIES = ("sharding_constraint", "reshard", "copy", "name")
_logger = logging.getLogger("jaxnorm")

type Run = Callable[[Mapping[Path, Leaf]], tuple[object, Mapping[Path, Leaf]]]
"""Calls the model with these arrays, and returns its results and its arrays afterwards."""


def method_name(model: object, method: str | Callable[..., object]) -> str:
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    if not callable(inspect.getattr_static(model, name, None)):
        raise InputError(
            f"method must be a method of {type(model).__name__} or its name, but is {method!r}."
        )
    return name


def with_zeros(arguments: Any) -> Any:
    """A call's arguments with zeros for their abstract arrays. In a trace, these take no memory."""
    if not any(map(trees.is_abstract, jax.tree.leaves(arguments))):
        return arguments
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf) if trees.is_abstract(leaf) else leaf, arguments
    )


class _NormCall(NamedTuple):
    """One call of a norm on its running statistics."""

    path: Path
    settings: BatchSettings
    x_shape: Shape
    feature_axes: tuple[int, ...]
    variable_names: tuple[str, ...]
    promotes_to: np.dtype | None


class Folded(NamedTuple):
    """The arguments of `add_shift` that replace a norm's variables."""

    shift: Leaf
    promotes_to: np.dtype | None


class Planner:
    """Serves one `fold`. While the model is traced, its norms call `accepts`, `mark` and `skip`."""

    def __init__(self) -> None:
        self._calls: dict[str, _NormCall] = {}
        self._skipped: dict[Path, str] = {}

    def accepts(
        self,
        path: Path,
        settings: BatchSettings,
        use_running_average: bool | None,
        mask: ArrayLike | None,
    ) -> bool:
        """Whether this call may be marked. If not, the norm is skipped."""
        if not modes.resolve(settings, use_running_average).uses_running_statistics:
            self.skip(path, "it uses the batch's statistics")
        elif mask is not None:
            self.skip(path, "it is called with a mask")
        elif isinstance(settings.epsilon, jax.core.Tracer):
            self.skip(path, "its epsilon is computed")
        return path not in self._skipped

    def skip(self, path: Path, reason: str) -> None:
        self._skipped.setdefault(path, reason)

    def mark(
        self,
        path: Path,
        settings: BatchSettings,
        x: ArrayLike,
        residual: ArrayLike | None,
        variables: Mapping[str, jax.Array],
        promotes_to: np.dtype | None,
    ) -> jax.Array:
        """Replaces a norm in the trace by a uniquely named `jit` of x and the norm's variables."""
        x = checks.array("x", x)
        layout = geometries.batch(x.shape, settings.axis)

        def marker(x: jax.Array, *_: jax.Array) -> jax.Array:
            # If this returned x itself, JAX would forward x past the call.
            return jax.lax.optimization_barrier(x)

        marker.__name__ = name = f"jaxnorm.fold.{len(self._calls)}"
        self._calls[name] = _NormCall(
            path, settings, x.shape, layout.features, tuple(variables), promotes_to
        )
        marked = jax.jit(marker)(x, *variables.values())
        shift = np.zeros(geometries.feature_shape(layout, x.shape), np.float32)
        return add_shift(settings, marked, shift, residual, promotes_to)

    def fold(
        self,
        run: Run,
        arrays: Mapping[Path, Leaf],
        parameters: Container[Path],
        prefixes: Mapping[str, Path],
    ) -> tuple[dict[Path, Leaf], dict[Path, Folded]]:
        """The parameters that change, and what is left of each folded norm.

        Args:
            run: Calls the model.
            arrays: The model's arrays. If they are abstract, no kernel is taken to overflow.
            parameters: The paths of those that may be rescaled.
            prefixes: A norm's variable has the path `(*prefixes[name], *norm_path, name)`.
        """
        abstract = [path for path, leaf in arrays.items() if trees.is_abstract(leaf)]
        if 0 < len(abstract) < len(arrays):
            raise InputError(
                f"fold: some of the model's variables are abstract, such as "
                f"{trees.name(abstract[0])}, and others are not. Load all their values first."
            )
        graph = self._trace(run, arrays)
        paths = dict(zip(graph.inputs, arrays, strict=True))
        free = {node for node, path in paths.items() if path in parameters}
        changed: dict[Path, Leaf] = {}
        folded = {}
        for call, (x, *variables) in self._marked_calls(graph, paths, len(prefixes["mean"])):
            own = {name: (*prefixes[name], *call.path, name) for name in call.variable_names}
            try:
                if [*map(paths.get, variables)] != [*own.values()] or x.aval.shape != call.x_shape:
                    raise NotFoldable("it is mapped over an axis, or its variables are not its own")
                _check_variables(variables, call)
                rescalings = find_rescalings(x, Rescaling(_channels(call)), free)
                values = {name: arrays[path] for name, path in own.items()}
                shift: Leaf
                if abstract:
                    shift, rescaled = _abstract_shift(values), {}
                else:
                    factor, shift = _factor_and_shift(values, call.settings)
                    rescaled = {
                        paths[node]: _rescale(arrays[paths[node]], factor, rescaling)
                        for node, rescaling in rescalings.items()
                    }
            except NotFoldable as reason:
                self.skip(call.path, str(reason))
            if call.path not in self._skipped:
                changed |= rescaled
                folded[call.path] = Folded(shift, call.promotes_to)
        self._report(len(folded))
        return changed, folded

    def _marked_calls(
        self, graph: Graph, paths: dict[Node, Path], prefix_length: int
    ) -> Iterator[tuple[_NormCall, tuple[Node, ...]]]:
        """Each call that shows in the graph, with its operands: x, the mean, other variables."""
        marked = collections.defaultdict(list)
        for step in graph.steps:
            if step.equation.primitive is primitives.jit_p:
                marked[step.equation.params["name"]].append(step.operands)
        for name, call in self._calls.items():
            # `scan` hoists the loop-invariant part of a call into a shorter one of the same name.
            sites = [site for site in marked[name] if len(site) == 1 + len(call.variable_names)]
            if not sites:
                self.skip(call.path, "it is inside control flow, or a custom derivative rule")
            for index, site in enumerate(sites):
                # `linen.jit` reuses one trace, and so one marker, for several equal modules. The
                # path of the mean then tells which module this is.
                mean = site[1]
                if index > 0 and mean in paths:
                    yield call._replace(path=paths[mean][prefix_length:-1]), site
                else:
                    yield call, site

    def _trace(self, run: Run, arrays: Mapping[Path, Leaf]) -> Graph:
        output_paths: list[Path | None] = []

        def flat(*tracers: jax.Array) -> list[jax.core.Tracer]:
            results, after = run(dict(zip(arrays, tracers, strict=True)))
            pairs = [(None, result) for result in jax.tree.leaves(results)] + [*after.items()]
            traced = [(path, leaf) for path, leaf in pairs if isinstance(leaf, jax.core.Tracer)]
            output_paths.extend(path for path, _ in traced)
            return [leaf for _, leaf in traced]

        with jax.disable_jit(False):
            graph = Graph(jax.make_jaxpr(flat)(*arrays.values()), self._is_transparent)
        inputs: dict[Path | None, Node] = dict(zip(arrays, graph.inputs, strict=True))
        for path, output in zip(output_paths, graph.outputs, strict=True):
            # Being returned is a use, except for a variable that comes back unchanged.
            output.uses += inputs.get(path) is not output
        return graph

    def _is_transparent(self, equation: JaxprEqn) -> bool:
        if equation.primitive is primitives.jit_p:
            return equation.params["name"] not in self._calls
        return equation.primitive is primitives.remat_p or equation.primitive.name in _IDENTITIES

    def _report(self, count: int) -> None:
        lines = [f"{trees.name(path)}: {why}" for path, why in self._skipped.items()]
        for line in lines:
            _logger.info("fold left %s", line)
        if count == 0:
            found = "; ".join(lines[:3]) or "the call reaches no plain BatchNorm"
            warnings.warn(
                f"fold: nothing was folded ({found}). It takes a BatchNorm in evaluation mode, "
                "straight after a convolution or dense layer.",
                stacklevel=4,
            )


def _check_variables(variables: list[Node], call: _NormCall) -> None:
    if any(variable.uses > 1 for variable in variables):
        raise NotFoldable("it is called twice, or its variables are also used elsewhere")
    if not all(jnp.issubdtype(variable.aval.dtype, jnp.floating) for variable in variables):
        raise NotFoldable("its variables are not real")
    shapes = {variable.aval.shape for variable in variables}
    if len(shapes) > 1 or variables[0].aval.size != _channels(call).size:
        raise NotFoldable(f"its variables do not fit x of shape {call.x_shape}")


def _channels(call: _NormCall) -> np.ndarray:
    """The index of each element's channel, in an array that broadcasts to x."""
    shape = [size if axis in call.feature_axes else 1 for axis, size in enumerate(call.x_shape)]
    return np.arange(np.prod(shape)).reshape(shape)


def _abstract_shift(values: Mapping[str, Leaf]) -> jax.ShapeDtypeStruct:
    mean, dtype = values["mean"], promote(*(value.dtype for value in values.values()), jnp.float32)
    return jax.ShapeDtypeStruct(mean.shape, dtype, sharding=getattr(mean, "sharding", None))


def _factor_and_shift(
    values: Mapping[str, Any], settings: BatchSettings
) -> tuple[jax.Array, jax.Array]:
    """The norm as `x * factor + shift`. The factor is flat and replicated, to be indexed."""
    mean = jnp.asarray(values["mean"])
    factor, shift = fold_batch_norm(
        jnp.ones_like(mean, promote(*values.values(), jnp.float32)),
        mean,
        values["var"],
        values.get("scale"),
        values.get("bias"),
        feature_axes=tuple(range(mean.ndim)),
        epsilon=settings.epsilon,
        zero_centered_scale=settings.zero_centered_scale,
    )
    if jax.typeof(factor).sharding.mesh.explicit_axes:
        sharding = (jax.typeof(factor) if isinstance(factor, jax.core.Tracer) else factor).sharding
        assert isinstance(sharding, jax.sharding.NamedSharding)
        factor = jax.sharding.reshard(factor, sharding.update(spec=jax.P()))
    return factor.ravel(), shift


def _rescale(array: Any, factor: jax.Array, rescaling: Rescaling) -> jax.Array:
    wide = promote(array, factor)
    result = jnp.asarray(array, wide) * factor[rescaling.channels].astype(wide)
    if not isinstance(result, jax.core.Tracer) and not (abs(result) <= rescaling.limit).all():
        raise NotFoldable("the folded kernel would not be finite in the dtype that the layer uses")
    return result.astype(array.dtype)
