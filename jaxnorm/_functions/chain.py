"""Reads a chain of element-wise primitives in a graph as an activation that the kernels can run."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from jaxnorm._common.graph import REARRANGEMENTS, Graph, Node, Step
from jaxnorm._maths.activations import DEFAULT_PARAMETERS, FORMULAS, Activation
from jaxnorm._maths.programs import OPERATIONS, Instruction, Program

ELEMENTWISE = frozenset(
    {
        *OPERATIONS,
        *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp"),
        *("convert_element_type", "copy", "cos", "cosh", "erf_inv", "exp2", "floor", "integer_pow"),
        *("is_finite", "logistic", "ne", "not", "pow", "rem", "round", "sign", "sin", "sinh"),
        *("square", "tan", "tanh"),
    }
)
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")

_FORMULA_OF = {"logistic": "sigmoid", "tanh": "tanh"}
_JAX_RULES = {"relu": "relu", "relu6": "relu6", "logaddexp": "softplus"}
"""JAX's own custom derivatives, and the function in `jax.nn` that each amounts to."""

_HIGHEST_POWER = 8
_LONGEST = 100
"""In nodes. A longer chain would be slow to compile into a kernel."""


class _Unreadable(Exception):
    """The chain holds something that the kernels cannot run."""


def read(z: Node, end: Node) -> Activation | None:
    """The function from z to `end`, by its name if it has a formula. None if it has no program."""
    program = _program(z, end)
    if program is None:
        return None
    numbers = [number for name, _, number in program if name == "constant"]
    for name in FORMULAS:
        for parameter in numbers if name in DEFAULT_PARAMETERS else (0.0,):
            if program == _spelling(name, parameter, end.aval.dtype):
                return Activation(name, parameter)
    return Activation("elementwise", program=program)


def is_elementwise(node: Node) -> bool:
    if node.step is None or len(node.step.results) != 1 or node.step.equation.effects:
        return False
    if node.primitive in CUSTOM_RULES:
        return _holds_only_elementwise(node.params["call_jaxpr"])
    return node.primitive in ELEMENTWISE


def _holds_only_elementwise(jaxpr: Jaxpr) -> bool:
    return all(
        all(map(_holds_only_elementwise, jaxprs_in_params(equation.params)))
        if equation.primitive.name in ("jit", *CUSTOM_RULES)
        else equation.primitive.name in ELEMENTWISE | REARRANGEMENTS
        for equation in jaxpr.eqns
    )


def trace(function: Callable[[jax.Array], object], z: object) -> Graph:
    """The graph of a function of one array, given the array or its type."""
    with jax.disable_jit(False):
        # A new function each time: JAX's cache would not notice a change to its globals.
        return Graph(jax.make_jaxpr(lambda z: function(z))(z), _is_jit)


def _is_jit(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.jit_p


@functools.lru_cache(256)
def _spelling(name: str, parameter: float, dtype: np.dtype) -> Program | None:
    """The program of a function in `jax.nn`, with its constants rounded to this dtype."""
    parameters = (parameter,) if name in DEFAULT_PARAMETERS else ()
    with jax.numpy_dtype_promotion("standard"):
        graph = trace(lambda z: getattr(jax.nn, name)(z, *parameters), np.zeros(2, dtype))
    return _program(*graph.inputs, *graph.outputs)


def _program(z: Node, end: Node) -> Program | None:
    if not z.is_real:
        return None
    reader = _Reader(z)
    try:
        last = reader.place(end)
    except _Unreadable:
        return None
    return tuple(reader.instructions)[: last + 1] if end.is_real and end.number is None else None


class _Reader:
    """Lists each distinct instruction once, in an order that depends only on the expression."""

    def __init__(self, z: Node) -> None:
        self.instructions = {Instruction("input"): 0}
        self._places, self._shape, self._visits = {z: 0}, z.aval.shape, 0
        self._widest = max(4, z.aval.dtype.itemsize)

    def place(self, node: Node) -> int:
        if node not in self._places:
            self._visits += 1
            self._places[node] = self._read(node)
        return self._places[node]

    def _emit(self, name: str, *operands: int, number: float = 0.0) -> int:
        instruction = Instruction(name, operands, number)
        return self.instructions.setdefault(instruction, len(self.instructions))

    def _read(self, node: Node) -> int:
        if node.is_real and node.number is not None:
            return self._emit("constant", number=node.number)
        # Constants that are not folded end here too, so every instruction depends on z.
        if node.step is None or all(operand.number is not None for operand in node.operands):
            raise _Unreadable
        if node.aval.shape != self._shape or self._visits > _LONGEST:
            raise _Unreadable
        if not (node.is_real or node.aval.dtype == np.bool_):
            raise _Unreadable
        name, first = node.step.equation.primitive.name, node.operands[0]
        match name:
            case "copy":
                return self.place(first)
            case "convert_element_type" if (
                node.is_real and node.aval.dtype.itemsize <= self._widest
            ):
                place = self.place(first)
                return place if first.is_real else self._emit("step", place, 0)
            case "square" | "integer_pow" | "pow":
                return self._power(self.place(first), constant_exponent(node))
            case "custom_jvp_call":
                return self._emit(_jax_rule(node.step), self.place(first))
            case "select_n" if node.is_real and len(node.operands) == 3:
                condition, other, chosen = map(self.place, node.operands)
                if None not in (node.operands[1].number, node.operands[2].number):
                    # A kernel's `where` takes its type from an operand that is an array.
                    chosen = self._emit("mul", self._emit("step", condition, 0), chosen)
                return self._emit(name, condition, other, chosen)
        takes_reals = name not in ("and", "or")
        if any(operand.is_real != takes_reals for operand in node.operands):
            raise _Unreadable
        if name not in OPERATIONS and name not in _FORMULA_OF:
            raise _Unreadable
        return self._emit(_FORMULA_OF.get(name, name), *map(self.place, node.operands))

    def _power(self, base: int, exponent: float | None) -> int:
        if not exponent or exponent % 1 or abs(exponent) > _HIGHEST_POWER:
            raise _Unreadable
        place = base
        for _ in range(int(abs(exponent)) - 1):
            place = self._emit("mul", place, base)
        return (
            place if exponent > 0 else self._emit("div", self._emit("constant", number=1.0), place)
        )


def constant_exponent(node: Node) -> float | None:
    """The power to which a node raises its first operand, if it does and that is a constant."""
    if node.primitive == "pow":
        return node.operands[1].number
    if node.primitive == "integer_pow":
        return node.params["y"]
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(node.primitive or "")


def _jax_rule(step: Step) -> str:
    """Which of JAX's custom derivatives it is. Another may share its name, so the rule decides."""
    name = _JAX_RULES.get(step.equation.params["call_jaxpr"].debug_info.func_name)
    z, *others = step.operands
    if name is None or [other.number for other in others] != ([0] if name == "softplus" else []):
        raise _Unreadable
    if not z.is_real or _rule(step) != _rule_of_jax(name):
        raise _Unreadable
    return name


def _rule(step: Step) -> object:
    """A custom derivative's value and tangent as expressions, which hold no shapes or dtypes."""

    def derivative(z: jax.Array) -> object:
        others = [jnp.zeros_like(z, shape=other.aval.shape) for other in step.operands[1:]]
        return jax.jvp(lambda z: step.bind((z, *others)), (z,), (z,))

    return _expressions(trace(derivative, step.operands[0].aval))


def _expressions(graph: Graph) -> list[object]:
    found: dict[Node, object] = {node: f"input {i}" for i, node in enumerate(graph.inputs)}
    for node in graph.nodes[len(found) :]:
        operands = [found[operand] for operand in node.operands]
        if node.number is not None or node.step is None:
            found[node] = node.number
        elif node.primitive in ("copy", "pvary"):
            found[node] = operands[0]
        elif node.primitive in CUSTOM_RULES:
            found[node] = _expressions(Graph(node.params["call_jaxpr"], _is_jit)), operands
        else:
            found[node] = node.primitive, operands
    return [found[output] for output in graph.outputs]


@functools.cache
def _rule_of_jax(name: str) -> object:
    return _rule(trace(getattr(jax.nn, name), np.zeros(2, np.float32)).steps[-1])
