"""A norm in a graph as a call of ours, whether it was recognized or was ours already."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxnorm._common.checks import Shape
from jaxnorm._common.dtypes import promote
from jaxnorm._common.graph import Node, Step
from jaxnorm._functions import call
from jaxnorm._functions.call import Arguments, Geometry, Options, Results
from jaxnorm._functions.marks import Level, Mark
from jaxnorm._maths.problem import Devices
from jaxnorm._tools.fuse import layouts, views
from jaxnorm._tools.fuse.polynomials import Atom, Polynomial
from jaxnorm._tools.fuse.recognition import Form, Found, Statistic

type Arrays = Mapping[Node, jax.Array]


@dataclasses.dataclass
class Norm:
    geometry: Geometry
    options: Options
    x: Node
    y: Node
    shape: Shape
    """In which the call returns y, and if the norm was recognized, takes x."""
    runs: layouts.Layout | None
    """Where each axis of that shape lies in x, if x has to be transposed."""
    operands: dict[str, tuple[Node, ...]]
    """The nodes that each argument but x is made of."""
    arguments: Callable[[Arrays], Arguments]
    """Makes those arguments."""
    others: dict[Node, Callable[[Results], jax.Array]]
    """The nodes besides y that the call's results give, such as statistics."""
    is_ours: bool
    mask: Callable[[Arrays], jax.Array] | None = None
    """Makes the mask alone, if the norm was recognized."""
    levels: tuple[tuple[Level, Arguments, Results], ...] = ()
    """Each `vmap` around a call of ours, with the mapped axes of its arguments and results."""

    @property
    def rank(self) -> int:
        """Of x, as the call sees it."""
        return len(self.shape) - sum(results.y is not None for *_, results in self.levels)

    def view_x(self, x: jax.Array) -> jax.Array:
        if self.is_ours:
            return x
        return views.view(x, self.runs) if self.runs else views.reshape(jnp.asarray(x), self.shape)


def from_mark(step: Step, mark: Mark) -> Norm | None:
    """One of our own calls, unless it only measures."""
    geometry, options = mark.static
    if "y" not in geometry.outputs:
        return None
    nodes, _ = jax.tree.unflatten(mark.tree, (*step.operands, *step.results))
    arrays, epsilon, correction = nodes
    x, (y, *others) = arrays.pop("x"), step.results

    def result(position: int, results: Results) -> jax.Array:
        if "pre_residual" not in arrays:
            results = results._replace(x_plus_residual=None)
        return jax.tree.leaves(results)[position]

    return Norm(
        geometry,
        options,
        x,
        y,
        y.aval.shape,
        None,
        {name: (node,) for name, node in arrays.items()}
        | {"epsilon": (epsilon,), "correction": tuple(jax.tree.leaves(correction))},
        lambda values: jax.tree.map(values.__getitem__, nodes),
        {node: functools.partial(result, position) for position, node in enumerate(others, 1)},
        is_ours=True,
        levels=tuple(_with_trees(level, mark) for level in mark.levels),
    )


def _with_trees(level: Level, mark: Mark) -> tuple[Level, Arguments, Results]:
    arguments, results = jax.tree.unflatten(mark.tree, level.axes)
    return level, arguments, results


def from_found(found: Found) -> Norm:
    form, root = found.form, found.form.root
    geometry = Geometry(
        _name(found), "variance" if root.centered else "mean_square", form.reduced, ()
    )
    constant, traced = float(root.epsilon), root.traced_epsilon
    options = Options(
        devices=Devices(root.members.devices, None) if root.members.devices else None,
        activation=None,
        unfused=False,
        full_range=traced is not None or call.needs_full_range(geometry, constant),
        zero_centered_scale=False,
        dtype=found.y.aval.dtype,
        implementation=None,
    )
    parameters = {"bias": form.bias} if form.bias else {}
    if form.scale != {frozenset(): 1}:
        parameters["scale"] = form.scale
    operands = {name: _nodes(value) for name, value in parameters.items()}
    operands["epsilon"] = () if traced is None else (traced,)
    if form.mask:
        operands["mask"] = (_node(form.mask),)

    def view(atom: Atom, values: Arrays) -> jax.Array:
        return views.view(values[_node(atom)], layouts.per_axis(atom.layout, form.shape))

    def arguments(values: Arrays) -> Arguments:
        dtype = promote(jnp.float32, found.x.aval.dtype, found.y.aval.dtype)
        arrays = {
            name: _evaluate(value, lambda atom: view(atom, values), dtype)
            for name, value in parameters.items()
        }
        if form.mask:
            arrays["mask"] = view(form.mask, values)
        if traced is None:
            return Arguments(arrays, constant)
        return Arguments(arrays, jnp.reshape(values[traced], ()).astype(dtype) + constant)

    is_in_order = layouts.merge(form.runs) == layouts.identity(found.x.aval.size)
    return Norm(
        geometry,
        options,
        found.x,
        found.y,
        form.shape,
        None if is_in_order else form.runs,
        operands,
        arguments,
        {node: functools.partial(_statistic, form, s) for node, s in found.statistics.items()},
        is_ours=False,
        mask=functools.partial(view, form.mask) if form.mask else None,
    )


def _name(found: Found) -> str:
    """What the field calls a norm over these axes. It only labels the call."""
    form = found.form
    kept = [axis for axis, size in enumerate(form.shape) if size > 1 and axis not in form.reduced]
    if not form.root.centered:
        return "rms_norm"
    if kept and (not form.reduced or (form.reduced[0] < kept[0] == kept[-1] and 0 in form.reduced)):
        return "batch_norm"
    if len(form.shape) > found.y.aval.ndim:
        return "group_norm"
    is_last = not kept or not form.reduced or kept[-1] < form.reduced[0]
    if is_last and (not form.features or form.features & {*form.reduced}):
        return "layer_norm"
    return "group_norm" if form.features & {*form.reduced} else "instance_norm"


def _node(atom: Atom) -> Node:
    assert isinstance(atom.symbol, Node)
    return atom.symbol


def _nodes(value: Polynomial) -> tuple[Node, ...]:
    return tuple(_node(atom) for monomial in value for atom, _ in monomial)


def _evaluate(value: Polynomial, view: Callable[[Atom], jax.Array], dtype: jnp.dtype) -> jax.Array:
    terms = []
    for monomial, coefficient in value.items():
        # Sorted, so that every process traces the same program.
        ordered = sorted(monomial, key=lambda factor: (_node(factor[0]).index, factor[0].layout))
        if len(value) == 1 and coefficient == 1 and [exponent for _, exponent in ordered] == [1]:
            return view(ordered[0][0])
        factors = [view(atom).astype(dtype) ** exponent for atom, exponent in ordered]
        terms.append(
            functools.reduce(operator.mul, factors, jnp.asarray(float(coefficient), dtype))
        )
    return functools.reduce(operator.add, terms)


def _statistic(form: Form, statistic: Statistic, results: Results) -> jax.Array:
    kept = [run for axis, run in enumerate(form.runs) if axis not in form.reduced]
    in_order_of_x = sorted(range(len(kept)), key=lambda axis: -kept[axis].stride)
    moment = getattr(results.moments, statistic.field).transpose(in_order_of_x)
    if statistic.factor != 1:
        moment = moment * float(statistic.factor)
    sizes = [run.size for run in statistic.layout]
    return jnp.broadcast_to(views.view(moment, statistic.layout), sizes)
