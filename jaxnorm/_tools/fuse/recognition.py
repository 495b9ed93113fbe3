"""Finds the norms in a graph: the nodes whose value is xhat * scale + bias."""

import dataclasses
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from jaxnorm._common.checks import Shape
from jaxnorm._common.graph import REARRANGEMENTS, Graph, Node
from jaxnorm._functions import chain
from jaxnorm._tools.fuse import layouts, polynomials
from jaxnorm._tools.fuse.layouts import Inexpressible, Layout, Run
from jaxnorm._tools.fuse.polynomials import Atom, Mean, Polynomial, Root, X
from jaxnorm._tools.fuse.values import Values, summed_axes

_SUMS = ("dot_general", "reduce_sum")
_SMALL_SHARE = 16
"""Parameters may grow to this part of x. Larger ones cost more in a kernel than they save."""


class Form(NamedTuple):
    """A value as xhat * scale + bias."""

    root: Root
    shape: Shape
    """The value's, split so that each axis is either reduced or kept, as for groups."""
    runs: Layout
    """For each of those axes, where it lies in x."""
    reduced: tuple[int, ...]
    scale: Polynomial
    bias: Polynomial
    mask: Atom | None

    @property
    def parameters(self) -> set[Atom]:
        return polynomials.atoms(self.scale) | polynomials.atoms(self.bias)

    @property
    def features(self) -> set[int]:
        """The axes along which the parameters vary."""
        runs = (layouts.per_axis(atom.layout, self.shape) for atom in self.parameters)
        return {axis for own in runs for axis, run in enumerate(own) if run.stride}


class Statistic(NamedTuple):
    """A value as a multiple of a norm's mean or variance."""

    field: str
    factor: Fraction
    layout: Layout


@dataclasses.dataclass
class Found:
    x: Node
    y: Node
    form: Form
    statistics: dict[Node, Statistic]


def find(graph: Graph) -> tuple[list[Found], dict[Node, str]]:
    """The norms, and for each other root that looks like a norm's, why it is none."""
    found, tried, explained = [], set(), set()
    reasons = {node: _default_reason(node) for node in graph.nodes if _looks_like_a_root(node)}
    for node in graph.nodes:
        if node.primitive not in _SUMS or not _is_readable(node):
            continue
        if node.primitive == "dot_general" and summed_axes(node) is None:
            continue
        for x in _candidates(node.operands[0]):
            if node in explained or x in tried:
                continue
            tried.add(x)
            known = Values(x).known
            for y, form in _norms(x, known):
                # The second pass of a norm takes the mean square of x - mean, which is no new norm.
                explained |= _ancestors(y, known) | {y}
                found.append(Found(x, y, form, dict(_statistics(form.root, known))))
            for root in reasons.keys() & {user for each in known for user in each.users}:
                reasons[root] = (
                    "it is a standard deviation, but what it divides is not x less the same mean"
                    if root in known
                    else "what is under the root is not a variance or mean square plus epsilon"
                )
    return found, {node: reason for node, reason in reasons.items() if node not in explained}


def _is_readable(node: Node) -> bool:
    """Whether it has a known size, and is no part of a derivative that was taken already."""
    return _has_known_size(node) and not _is_differentiated(node)


def _has_known_size(node: Node) -> bool:
    shapes = (getattr(each.aval, "shape", ()) for each in (node, *node.operands))
    return all(isinstance(size, int) and size > 0 for shape in shapes for size in shape)


def _is_differentiated(node: Node) -> bool:
    return node.step is not None and "jvp(" in str(node.step.scope)


def _looks_like_a_root(node: Node) -> bool:
    if chain.constant_exponent(node) not in (0.5, -0.5) or node.operands[0].number is not None:
        return False
    return node.primitive == "rsqrt" or node.operands[0].primitive in ("add", "div", "select_n")


def _default_reason(root: Node) -> str:
    if _is_differentiated(root):
        return "it is differentiated already"
    if not _has_known_size(root):
        return "its shape is empty or symbolic"
    return "it is no statistic of a real x. Given ones, such as running averages, are left to XLA"


def _candidates(node: Node) -> Iterator[Node]:
    """The arrays that a sum of this node may be a statistic of, nearest first."""
    while node.is_real and _has_known_size(node):
        arrays = [operand for operand in node.operands if operand.number is None]
        is_view = node.primitive in ("copy", "pvary", "reshape", "squeeze") or node.widens
        # These are read from their source, which the rest of the norm may use in another shape.
        if not is_view:
            yield node
        if node.primitive == "select_n":
            arrays = arrays[1:]
        elif node.primitive == "mul":
            # A square's operands come from one array, and a mask is no candidate.
            arrays = [max(arrays, key=lambda array: array.source.is_real, default=node)]
        elif not (is_view or node.primitive in ("abs", "convert_element_type", "div", "transpose")):
            arrays = arrays if chain.constant_exponent(node) == 2 else []
        if len(arrays) != 1 or arrays[0] is node or arrays[0].aval.size != node.aval.size:
            return
        node = arrays[0]


def _ancestors(node: Node, known: dict[Node, Polynomial]) -> set[Node]:
    """Those between x, which comes first in `known`, and the node."""
    first, found, waiting = next(iter(known)).index, set(), [node]
    while waiting:
        for operand in waiting.pop().operands:
            if operand.index > first and operand not in found:
                found.add(operand)
                # A stack of statistics has no polynomial of its own.
                if operand in known or (operand.aval.ndim and _is_stacked(operand)):
                    waiting.append(operand)
    return found


def _is_stacked(node: Node) -> bool:
    while node.primitive in ("div", "psum", "psum_invariant"):
        node = node.operands[0]
    return node.primitive == "stack"


def _norms(x: Node, known: dict[Node, Polynomial]) -> Iterator[tuple[Node, Form]]:
    """Each norm of x, with as much of the scaling and shifting after it as a kernel can take."""
    forms = {}
    for node, value in known.items():
        try:
            if node.aval.size == x.aval.size:
                forms[node] = _form(node, value)
        except Inexpressible:
            continue
    for start in forms:
        if forms.keys().isdisjoint(start.operands):
            y = end = start
            while end.uses == 1 and (user := next(iter(end.users), None)) in forms:
                if not _stays_small(forms[end], forms[user]):
                    break
                end = user
                y = y if _is_wider(end, y) else end
            yield y, forms[y]


def _is_wider(end: Node, y: Node) -> bool:
    """Whether it is a mere cast of y to more bytes, which a kernel would gain nothing from."""
    return (
        end.primitive == "convert_element_type" and end.aval.dtype.itemsize > y.aval.dtype.itemsize
    )


def _stays_small(before: Form, after: Form) -> bool:
    def extent(form: Form) -> int:
        return math.prod(form.shape[axis] for axis in form.features)

    size = math.prod(after.shape)
    if extent(after) <= max(extent(before), size // _SMALL_SHARE):
        return True
    is_one_statistic = math.prod(after.shape[axis] for axis in after.reduced) == size
    return extent(before) == 1 and (extent(after) < size or is_one_statistic)


def _form(node: Node, value: Polynomial) -> Form:
    found = polynomials.atoms(value)
    roots = [atom for atom in found if isinstance(atom.symbol, Root)]
    data = [atom for atom in found if atom.symbol == X]
    if len(roots) != 1 or len(data) != 1:
        raise Inexpressible
    (root, root_layout), (_, x_layout) = roots[0], data[0]
    assert isinstance(root, Root)
    centered = polynomials.single(data[0])
    if root.centered:
        mean = polynomials.single(Atom(Mean(root.members, 1), root_layout))
        centered = polynomials.add(centered, polynomials.times(mean, -1))
    xhat = polynomials.multiply(centered, polynomials.single(roots[0], -1))

    leading = {(data[0], 1), (roots[0], -1)}
    scale = {monomial - leading: c for monomial, c in value.items() if leading <= monomial}
    bias = polynomials.add(value, polynomials.times(polynomials.multiply(xhat, scale), -1))
    parameters = polynomials.atoms(scale) | polynomials.atoms(bias)
    # `where(mask, y, 0)` is no product: it is 0 even where y is not finite.
    if not all(isinstance(atom.symbol, Node) and atom.symbol.is_real for atom in parameters):
        raise Inexpressible

    mask = root.members.mask
    if not scale or (mask and x_layout != layouts.identity(node.aval.size)):
        raise Inexpressible
    used = [x_layout, root_layout, *(atom.layout for atom in (*parameters, mask) if atom)]
    shape = layouts.refine(node.aval.shape, used)
    runs, root_runs = (layouts.per_axis(layout, shape) for layout in (x_layout, root_layout))
    reduced = tuple(axis for axis, run in enumerate(runs) if run != root_runs[axis])
    # Each element has to be divided by the very statistic that it is a member of.
    if (
        layouts.covered(runs) != layouts.identity(node.aval.size)
        or any(root_runs[axis] != Run(shape[axis], 0) for axis in reduced)
        or layouts.covered(runs[axis] for axis in reduced) != root.members.runs
    ):
        raise Inexpressible
    return Form(root, shape, runs, reduced, scale, bias, mask)


def _statistics(root: Root, known: dict[Node, Polynomial]) -> Iterator[tuple[Node, Statistic]]:
    """The nodes that our moments can stand for. Rearrangements of them run as they are written."""
    for node, value in known.items():
        found = polynomials.atoms(value := polynomials.without_roots(value))
        if not found or node.primitive in REARRANGEMENTS or node.primitive == "abs":
            continue
        layout = found.pop().layout
        moments = {"var": polynomials.second_moment(root.members, root.centered, layout)}
        if root.centered:
            moments["mean"] = polynomials.single(Atom(Mean(root.members, 1), layout))
        for field, moment in moments.items():
            factor = value.get(next(iter(moment)))
            if factor and value == polynomials.times(moment, factor):
                yield node, Statistic(field, factor, layout)
