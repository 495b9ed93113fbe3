"""Reads a jaxpr into a graph of nodes, each of which knows its operands and its uses."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

REARRANGEMENTS = frozenset({"broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "transpose"})
"""The primitives that move or repeat elements, and change none."""

_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*REARRANGEMENTS, "convert_element_type"), lambda value: value),
    "add": np.add,
    "div": lambda left, right: left / right if right else np.nan,
    "gt": np.greater,
    "max": np.maximum,
    "mul": np.multiply,
    "neg": np.negative,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "sqrt": np.sqrt,
    "sub": np.subtract,
}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One array: the result of a primitive, or with no `primitive`, an input or a constant."""

    aval: Any
    """Its shape and dtype. JAX types this as a base class that has neither."""
    index: int
    """Its place in the graph, which is after those of its operands."""
    primitive: str | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    operands: tuple["Node", ...] = ()
    step: "Step | None" = None
    number: float | None = None
    """The value of all its elements, where that is one real number and known."""
    users: list["Node"] = dataclasses.field(default_factory=list)
    """The results that it is an operand of."""
    uses: int = 0
    """How many times it is an operand."""

    @property
    def is_real(self) -> bool:
        """Whether it is floating, in 16 bits or more. A cast to fewer is quantization."""
        dtype = getattr(self.aval, "dtype", None)
        return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2

    @property
    def source(self) -> "Node":
        """The array that it is a cast or a rearrangement of, or else itself."""
        node = self
        while node.primitive in REARRANGEMENTS or node.primitive == "convert_element_type":
            node = node.operands[0]
        return node

    @property
    def widens(self) -> bool:
        """Whether it is a cast that keeps every digit of a real operand, to float32 at most."""
        if self.primitive != "convert_element_type" or not self.operands[0].is_real:
            return False
        before, after = self.operands[0].aval.dtype, self.aval.dtype
        return before == after or (before.itemsize == 2 and after == np.float32)


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One equation, with the nodes that it reads and writes."""

    equation: JaxprEqn
    operands: tuple[Node, ...]
    scope: source_info_util.NameStack
    """The equation's named scopes, after those of the calls that it was inlined from."""
    index: int
    results: tuple[Node, ...] = ()

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Gives what is traced inside the equation's source line, names, mesh and metadata."""
        names = source_info_util.current_name_stack() + self.scope
        line = self.equation.source_info.traceback
        with source_info_util.user_context(line, name_stack=names), self.equation.ctx.manager:
            yield

    def bind(self, operands: Sequence[Any], **changes: object) -> Sequence[jax.Array]:
        """Runs the equation on these values, with any changes to its parameters."""
        primitive = self.equation.primitive
        params = primitive.get_bind_params({**self.equation.params, **changes})
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]


class Graph:
    """A jaxpr in which the equations that are `transparent` do not show.

    Such a `jit` or `checkpoint` is inlined, and any other such equation is taken for the identity.
    """

    def __init__(self, jaxpr: Jaxpr, transparent: Callable[[JaxprEqn], bool]) -> None:
        self._transparent = transparent
        self.nodes: list[Node] = []
        self.steps: list[Step] = []
        self.constants: dict[Node, Any] = {}
        self._distinct: dict[object, Node] = {}
        self.inputs = [self._add(aval) for aval in jaxpr.in_avals]
        self.outputs = self._inline(jaxpr, self.inputs, source_info_util.NameStack())

    def _add(self, aval: object, *fields: Any) -> Node:
        self.nodes.append(Node(aval, len(self.nodes), *fields))
        return self.nodes[-1]

    def _constant(self, atom: Var | Literal, value: object) -> Node:
        self.constants[node := self._add(atom.aval)] = value
        if not isinstance(value, jax.Array) and getattr(value, "dtype", None) == np.bool_:
            # Each use of a NumPy mask shows as a constant of its own.
            node = self._distinct.setdefault((node.aval, np.asarray(value).tobytes()), node)
        is_scalar = isinstance(atom, Literal) and getattr(atom.aval, "shape", None) == ()
        if is_scalar and _holds_numbers(node):
            node.number = float(np.asarray(value, node.aval.dtype))
        return node

    def _inline(
        self, jaxpr: Jaxpr, inputs: Iterable[Node], scope: source_info_util.NameStack
    ) -> list[Node]:
        constants = zip(jaxpr.constvars, jaxpr.consts, strict=True)
        nodes = {variable: self._constant(variable, value) for variable, value in constants}
        nodes.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Var | Literal]) -> list[Node]:
            return [self._constant(a, a.val) if isinstance(a, Literal) else nodes[a] for a in atoms]

        for equation in jaxpr.eqns:
            names = scope + equation.source_info.name_stack
            results = self._results(equation, tuple(read(equation.invars)), names)
            nodes.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _results(
        self, equation: JaxprEqn, operands: tuple[Node, ...], scope: source_info_util.NameStack
    ) -> Iterable[Node]:
        primitive, params = equation.primitive, equation.params
        if self._transparent(equation):
            if primitive is primitives.jit_p:
                scope = scope.extend(f"jit({params['name']})")
            elif primitive is not primitives.remat_p:
                return operands
            return self._inline(params["jaxpr"], operands, scope)
        # `x - x.mean()` casts an integer x twice, and both casts have to show as one array.
        is_cast = primitive is primitives.convert_element_type_p
        cast = (
            (*operands, equation.outvars[0].aval) if is_cast and not operands[0].is_real else None
        )
        if cast in self._distinct:
            return [self._distinct[cast]]
        self.steps.append(step := Step(equation, operands, scope, len(self.steps)))
        step.results = tuple(
            self._add(out.aval, primitive.name, params, operands, step) for out in equation.outvars
        )
        if cast:
            self._distinct[cast] = step.results[0]
        for operand in operands:
            operand.uses += 1
            operand.users += step.results
        if primitive.name in _FOLDED and all(operand.number is not None for operand in operands):
            _fold(step.results[0], _FOLDED[primitive.name])
        return step.results


def _holds_numbers(node: Node) -> bool:
    dtype = node.aval.dtype
    return node.is_real or jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_


def _fold(node: Node, function: Callable[..., Any]) -> None:
    """Sets the node's number, rounded as the program rounds it."""
    with np.errstate(all="ignore"):
        number = float(function(*(operand.number for operand in node.operands)))
        if node.is_real or node.aval.dtype == np.bool_:
            node.number = float(np.asarray(number).astype(node.aval.dtype))
        elif _holds_numbers(node) and float(np.asarray(number).astype(node.aval.dtype)) == number:
            node.number = number
