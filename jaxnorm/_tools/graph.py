"""Reads a jaxpr into a graph of nodes, each of which knows its operands and counts its uses."""

import collections
import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

_IDENTITIES = ("sharding_constraint", "reshard", "copy", "name")


@dataclasses.dataclass(eq=False)
class Node:
    """One array: the result of a primitive, or with no `primitive`, an input or a constant."""

    aval: Any
    """Its shape and dtype. JAX types this as a base class that has neither."""
    primitive: str | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    operands: tuple["Node", ...] = ()
    uses: int = 0
    """How many times it is an operand."""


class Graph:
    """A jaxpr with `jit` and `checkpoint` inlined. Any other nested jaxpr is one opaque primitive.

    A `jit` whose name is in `markers` is not inlined, and `marked` lists each call's operands.
    """

    def __init__(self, jaxpr: ClosedJaxpr, markers: Container[str]) -> None:
        self._markers = markers
        self.marked: dict[str, list[tuple[Node, ...]]] = collections.defaultdict(list)
        self.inputs = [Node(aval) for aval in jaxpr.in_avals]
        self.outputs = self._inline(jaxpr, self.inputs)

    def _inline(self, nested: ClosedJaxpr | Jaxpr, inputs: Iterable[Node]) -> list[Node]:
        jaxpr = getattr(nested, "jaxpr", nested)
        nodes = {constant: Node(constant.aval) for constant in jaxpr.constvars}
        nodes.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Var | Literal]) -> list[Node]:
            return [Node(atom.aval) if isinstance(atom, Literal) else nodes[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            results = self._results(equation, tuple(read(equation.invars)))
            nodes.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _results(self, equation: JaxprEqn, operands: tuple[Node, ...]) -> Iterable[Node]:
        primitive, params = equation.primitive, equation.params
        if primitive is primitives.jit_p and params["name"] in self._markers:
            self.marked[params["name"]].append(operands)
        elif primitive in (primitives.jit_p, primitives.remat_p):
            return self._inline(params["jaxpr"], operands)
        elif primitive.name in _IDENTITIES:
            return operands
        for operand in operands:
            operand.uses += 1
        return [Node(out.aval, primitive.name, params, operands) for out in equation.outvars]
