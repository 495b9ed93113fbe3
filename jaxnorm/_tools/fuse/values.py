"""Works out, for one array x, what the nodes after it are in terms of x and its statistics."""

import contextlib
import functools
import heapq
import math
from fractions import Fraction

import jax
import numpy as np

from jaxnorm._common.checks import Shape
from jaxnorm._common.graph import REARRANGEMENTS, Node
from jaxnorm._functions import chain
from jaxnorm._tools.fuse import layouts, polynomials
from jaxnorm._tools.fuse.layouts import Inexpressible
from jaxnorm._tools.fuse.polynomials import Atom, Logarithm, Mean, Polynomial, Root, X

DEVICE_SUMS = ("psum", "psum_invariant")


class Values:
    """The polynomial of each node that has one. Any other node is an unknown array, and a symbol.

    Only primitives that JAX differentiates as their values demand are read: no `stop_gradient`, and
    no custom rule. So nodes with equal polynomials have equal derivatives too.
    """

    def __init__(self, x: Node) -> None:
        self.known = {x: polynomials.single(Atom(X, layouts.identity(x.aval.size)))}
        self._stacks: dict[Node, tuple[int, list[Polynomial]]] = {}
        waiting, seen = [(x.index, x)], {x}
        while waiting:
            _, node = heapq.heappop(waiting)
            if node is x or self._visit(node):
                for user in set(node.users) - seen:
                    seen.add(user)
                    heapq.heappush(waiting, (user.index, user))

    def _visit(self, node: Node) -> bool:
        if not node.is_real or not node.aval.size:
            return False
        try:
            if node.primitive == "stack" or node.operands[0] in self._stacks:
                self._visit_stack(node)
            else:
                self.known[node] = _snap(self._evaluate(node), node)
        except Inexpressible:
            return False
        return True

    def _visit_stack(self, node: Node) -> None:
        """Flax stacks its two means to send them across devices, and then slices them apart."""
        source, params = node.operands[0], node.params
        axis, parts = self._stacks.get(source, (0, []))
        before = [*source.aval.shape]
        match node.primitive:
            case "stack":
                self._stacks[node] = params["axis"], [*map(self._value, node.operands)]
            case "slice" if [*node.aval.shape] == [*before[:axis], 1, *before[axis + 1 :]]:
                self.known[node] = parts[params["start_indices"][axis]]
            case "transpose":
                order, before[axis] = params["permutation"], 1
                move = functools.partial(layouts.transpose, shape=before, order=order)
                parts = [polynomials.with_layouts(part, move) for part in parts]
                self._stacks[node] = order.index(axis), parts
            case "div" if divisor := node.operands[1].number:
                inverse = polynomials.power(polynomials.constant(divisor), -1)
                self._stacks[node] = axis, [polynomials.multiply(part, inverse) for part in parts]
            case name if name in DEVICE_SUMS and axis not in params["axes"]:
                # Each part is taken to have an axis of length 1 where they are stacked.
                before[axis] = 1
                axis -= sum(_is_position(each) and each < axis for each in params["axes"])
                self._stacks[node] = axis, [_sum(part, node, tuple(before)) for part in parts]
            case _:
                raise Inexpressible

    def _value(self, node: Node) -> Polynomial:
        return self.known[node] if node in self.known else _unknown(node)

    def _operand(self, node: Node, position: int) -> Polynomial:
        return _carry(self._value(node.operands[position]), node.operands[position], node)

    def _evaluate(self, node: Node) -> Polynomial:
        if (exponent := chain.constant_exponent(node)) is not None:
            return polynomials.power(self._operand(node, 0), exponent)
        match node.primitive:
            case name if name in REARRANGEMENTS or name == "convert_element_type":
                return self._operand(node, 0)
            # `jnp.repeat` may reshard a statistic. Where x moves is the user's choice, and stays.
            case "reshard" if all(a.symbol != X for a in polynomials.atoms(self._operand(node, 0))):
                return self._operand(node, 0)
            case "neg":
                return polynomials.times(self._operand(node, 0), -1)
            case "add" | "sub":
                return self._add(node)
            case "mul":
                return polynomials.multiply(self._operand(node, 0), self._operand(node, 1))
            case "div":
                inverse = polynomials.power(self._operand(node, 1), -1)
                return polynomials.multiply(self._operand(node, 0), inverse)
            case name if name == "reduce_sum" or (name in DEVICE_SUMS and len(node.operands) == 1):
                return _sum(self._value(node.operands[0]), node, node.operands[0].aval.shape)
            case "dot_general" if (axes := summed_axes(node)) is not None:
                product = polynomials.multiply(*map(self._value, node.operands))
                return polynomials.total(product, node.operands[0].aval.shape, axes)
            case "max" | "abs" | "custom_jvp_call":
                return self._clamp(node)
            case "select_n" if len(node.operands) == 3:
                return self._select(node)
            case "log":
                factor, root, layout = polynomials.as_root(self._operand(node, 0))
                of_root = polynomials.times(polynomials.single(Atom(Logarithm(root), layout)), 2)
                return polynomials.add(of_root, polynomials.constant(math.log(factor)))
            case "exp":
                return _exponential(self._operand(node, 0))
        raise Inexpressible

    def _add(self, node: Node) -> Polynomial:
        left, right = self._operand(node, 0), self._operand(node, 1)
        symbols = {atom.symbol for atom in polynomials.atoms(left) | polynomials.atoms(right)}
        # No norm adds an array to x before it has a statistic. This would follow a residual stream
        # through the whole model.
        if len(symbols) > 1 and all(s == X or isinstance(s, Node) for s in symbols):
            raise Inexpressible
        return polynomials.add(left, polynomials.times(right, 1 if node.primitive == "add" else -1))

    def _clamp(self, node: Node) -> Polynomial:
        """A variance is not negative in exact arithmetic, so a clamp at 0 leaves it as it is."""
        positions = [i for i, operand in enumerate(node.operands) if operand.number != 0]
        if len(positions) != 1:
            raise Inexpressible
        value = self._operand(node, positions[0])
        is_only_squared = node.uses == 1 and [*map(chain.constant_exponent, node.users)] == [2]
        if node.primitive == "abs" and is_only_squared:
            return value  # Wrong in sign, which its one user squares away.
        if node.primitive == "custom_jvp_call":
            activation = chain.read(node.operands[0], node)
            if activation is None or activation.name != "relu":
                raise Inexpressible
        return _not_negative(value)

    def _select(self, node: Node) -> Polynomial:
        condition, other, _ = node.operands
        if condition.number is not None:
            return self._operand(node, 1 + int(condition.number))
        if (kept := _clamped_operand(node)) and node.operands[kept] in self.known:
            with contextlib.suppress(Inexpressible):
                return _not_negative(self._operand(node, kept))
        # `jnp.var` gives NaN where a mask leaves no member. There our contract applies instead.
        if other.number is not None and math.isnan(other.number) and _is_any_member(condition):
            return self._operand(node, 2)
        if other.number != 0 or condition.aval.dtype != np.bool_:
            raise Inexpressible
        return polynomials.multiply(self._operand(node, 0), self._operand(node, 2))


def summed_axes(product: Node) -> tuple[int, ...] | None:
    """Those of a `dot_general`, if it only multiplies element by element and sums."""
    (summed, other_summed), (kept, other_kept) = product.params["dimension_numbers"]
    left, right = (operand.aval.shape for operand in product.operands)
    rest = [axis for axis in range(len(left)) if axis not in summed]
    is_aligned = left == right and [*summed] == [*other_summed] and [*kept] == [*other_kept] == rest
    return tuple(summed) if is_aligned else None


def _clamped_operand(select: Node) -> int | None:
    """The position of v, if the node is `where(v > 0, v, 0)` in any of its orders."""
    condition, other, chosen = select.operands
    if condition.primitive not in ("ge", "gt", "le", "lt"):
        return None
    larger, smaller = condition.operands[:: 1 if condition.primitive in ("ge", "gt") else -1]
    if larger is chosen and smaller.number == other.number == 0:
        return 2
    return 1 if smaller is other and larger.number == chosen.number == 0 else None


def _is_any_member(condition: Node) -> bool:
    """Whether it tests that a mask's count is positive."""
    if condition.primitive != "gt" or condition.operands[1].number != 0:
        return False
    found = polynomials.atoms(_unknown(condition.operands[0]))
    return bool(found) and all(isinstance(atom.symbol, polynomials.Count) for atom in found)


def _not_negative(value: Polynomial) -> Polynomial:
    """The value, if it is a variance or a mean square, with any constant epsilon."""
    if polynomials.as_root(value)[1].traced_epsilon is not None:
        raise Inexpressible
    return value


def _unknown(node: Node) -> Polynomial:
    """A node that does not follow from x: a number, a view of some array, or a mask's count."""
    if node.number is not None:
        return polynomials.constant(node.number)
    try:
        subtracts_nothing = node.primitive == "sub" and node.operands[1].number == 0
        if node.primitive in REARRANGEMENTS or node.widens or subtracts_nothing:
            return _carry(_unknown(node.operands[0]), node.operands[0], node)
        if node.primitive in ("convert_element_type", "reduce_sum") and _counts_exactly(node):
            value = _unknown(node.operands[0])
            if all(
                a.is_mask or isinstance(a.symbol, polynomials.Count)
                for a in polynomials.atoms(value)
            ):
                shape = node.operands[0].aval.shape
                return _sum(value, node, shape) if node.primitive == "reduce_sum" else value
    except Inexpressible:
        pass
    return polynomials.single(Atom(node, layouts.identity(node.aval.size)))


def _counts_exactly(node: Node) -> bool:
    """Whether its dtype holds a mask's count, but for float32's rounding."""
    is_cast_of_mask = node.primitive != "reduce_sum" and node.operands[0].aval.dtype == np.bool_
    dtype = node.aval.dtype
    return (dtype.kind in "iuf" and dtype.itemsize >= 4) or (is_cast_of_mask and node.is_real)


def _carry(value: Polynomial, operand: Node, result: Node) -> Polynomial:
    if operand.aval.shape == result.aval.shape and result.primitive not in ("reshape", "transpose"):
        return value
    return polynomials.with_layouts(value, lambda layout: layouts.carry(layout, operand, result))


def _is_position(axis: object) -> bool:
    return isinstance(axis, int | np.integer)


def _sum(value: Polynomial, node: Node, shape: Shape) -> Polynomial:
    """A sum over axes of the array, over named axes, or both. `vmap` turns names into positions."""
    if node.params.get("axis_index_groups") is not None:
        raise Inexpressible
    axes = node.params["axes"]
    if positions := [axis for axis in axes if _is_position(axis)]:
        value = polynomials.total(value, shape, positions)
    if names := tuple(axis for axis in axes if not _is_position(axis)):
        count = math.prod(map(jax.lax.axis_size, names))
        value = polynomials.times(polynomials.mean_over_devices(value, names), count)
    return value


def _exponential(value: Polynomial) -> Polynomial:
    value = dict(value)
    offset = float(value.pop(frozenset(), 0))
    for atom in polynomials.atoms(value):
        exponent = value.get(frozenset({(atom, 1)}))
        if isinstance(atom.symbol, Logarithm) and len(value) == 1 and exponent in (-1, 1):
            root = polynomials.single(Atom(atom.symbol.root, atom.layout), int(exponent))
            return polynomials.times(root, math.exp(offset) if abs(offset) < 80 else math.nan)
    raise Inexpressible


def _snap(value: Polynomial, node: Node) -> Polynomial:
    """Takes n * (1 / n) for 1 in a mean, though the program holds 1 / n rounded."""
    symbols = [atom.symbol for atom in polynomials.atoms(value)]
    if node.primitive not in ("mul", "div", "reduce_sum") or any(
        isinstance(s, Root) for s in symbols
    ):
        return value
    if not any(isinstance(symbol, Mean) and symbol != X for symbol in symbols):
        return value
    rounding = 2.0 ** (-52 if node.aval.dtype.itemsize > 4 else -23)
    return {
        monomial: Fraction(round(c)) if math.isclose(abs(c), 1, rel_tol=0, abs_tol=rounding) else c
        for monomial, c in value.items()
    }
