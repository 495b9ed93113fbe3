"""Any element-wise function, as a list of instructions that runs on a back end's `xp`.

Its derivative is reverse mode over that list. At a kink each rule takes the derivative that JAX
takes, and so does JAX when it differentiates the rule's value for a higher order.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxnorm._maths.namespace import Namespace, Operand
from jaxnorm._maths.special import ERF_SLOPE


class Instruction(NamedTuple):
    """An operation, a formula of `activations`, the "input" or a "constant"."""

    name: str
    operands: tuple[int, ...] = ()
    """The places of earlier instructions."""
    number: float = 0.0


type Program = tuple[Instruction, ...]
"""The last instruction gives the result."""

type _PullBack = Callable[[Operand], Operand]
type _Rule = tuple[Operand, *tuple[_PullBack | None, ...]]
"""A value, and the pull-backs of those leading operands that have a derivative."""


def _extremum(xp: Namespace, a: Operand, b: Operand, a_wins: Operand, b_wins: Operand) -> _Rule:
    """A tie, or a NaN, counts half for each."""

    def share(wins: Operand, loses: Operand) -> _PullBack:
        return lambda d: xp.where(wins, d, xp.where(loses, 0.0, 0.5 * d))

    value = xp.where(a_wins, a, xp.where(b_wins, b, 0.5 * a + 0.5 * b))
    return value, share(a_wins, b_wins), share(b_wins, a_wins)


def _select(xp: Namespace, condition: Operand, other: Operand, chosen: Operand) -> _Rule:
    return (
        xp.where(condition, chosen, other),
        None,
        lambda d: xp.where(condition, 0.0, d),
        lambda d: xp.where(condition, d, 0.0),
    )


def _expm1(xp: Namespace, a: Operand) -> _Rule:
    grown = xp.unbounded_exp(a)
    # The kernels' expm1 is for small and negative values.
    return xp.where(a > 0.5, grown - 1, xp.expm1(xp.where(a > 0.5, 0.0, a))), lambda d: d * grown


def _softplus(xp: Namespace, a: Operand) -> _Rule:
    value = xp.where(a > 0, a, 0.0) + xp.log1p(xp.exp(xp.where(a > 0, -a, a)))
    return value, lambda d: d * xp.sigmoid_and_slope(a)[0]


OPERATIONS: dict[str, Callable[..., _Rule]] = {
    "add": lambda xp, a, b: (a + b, lambda d: d, lambda d: d),
    "sub": lambda xp, a, b: (a - b, lambda d: d, lambda d: -d),
    "mul": lambda xp, a, b: (a * b, lambda d: d * b, lambda d: d * a),
    "div": lambda xp, a, b: (ratio := a / b, lambda d: d / b, lambda d: -d * ratio / b),
    "neg": lambda xp, a: (-a, lambda d: -d),
    "abs": lambda xp, a: (xp.where(a >= 0, a, -a), lambda d: xp.where(a >= 0, d, -d)),
    "max": lambda xp, a, b: _extremum(xp, a, b, a > b, a < b),
    "min": lambda xp, a, b: _extremum(xp, a, b, a < b, a > b),
    "sqrt": lambda xp, a: (root := xp.sqrt(a), lambda d: d * (0.5 / root)),
    "rsqrt": lambda xp, a: (root := xp.rsqrt(a), lambda d: d * (-0.5 * root / a)),
    "exp": lambda xp, a: (grown := xp.unbounded_exp(a), lambda d: d * grown),
    "expm1": _expm1,
    "log": lambda xp, a: (xp.log(a), lambda d: d / a),
    "log1p": lambda xp, a: (xp.log1p(a), lambda d: d / (1 + a)),
    "softplus": _softplus,
    "erf": lambda xp, a: (xp.erf(a), lambda d: d * (ERF_SLOPE * xp.exp(-(a * a)))),
    "erfc": lambda xp, a: (xp.erfc(a), lambda d: d * (-ERF_SLOPE * xp.exp(-(a * a)))),
    "select_n": _select,
    "stop_gradient": lambda xp, a: (xp.stop_gradient(a),),
    "step": lambda xp, condition, like: (xp.step(condition, like),),
    "lt": lambda xp, a, b: (a < b,),
    "le": lambda xp, a, b: (a <= b,),
    "gt": lambda xp, a, b: (a > b,),
    "ge": lambda xp, a, b: (a >= b,),
    "eq": lambda xp, a, b: (a == b,),
    "and": lambda xp, a, b: (a & b,),
    "or": lambda xp, a, b: (a | b,),
}
"""Named as JAX's primitives are. A constant operand is a Python number."""


def run(
    xp: Namespace, program: Program, z: Operand, formulas: Mapping[str, Callable[..., _Rule]]
) -> tuple[Operand, _PullBack]:
    """The value at z, and the function from dy to dz."""
    rules: list[_Rule] = []
    for name, operands, number in program:
        values = [rules[place][0] for place in operands]
        if name in formulas:
            rules.append(formulas[name](xp, *values, number))
        elif operands:
            rules.append(OPERATIONS[name](xp, *values))
        else:
            rules.append((z if name == "input" else number,))

    def pull_back(dy: Operand) -> Operand:
        cotangents = {len(program) - 1: dy}
        for place in reversed(range(len(program))):
            for operand, rule in zip(program[place].operands, rules[place][1:], strict=False):
                if rule and place in cotangents and program[operand].name != "constant":
                    term = rule(cotangents[place])
                    cotangents[operand] = (
                        term + cotangents[operand] if operand in cotangents else term
                    )
        return cotangents.get(program.index(Instruction("input")), 0.0 * dy)

    return rules[-1][0], pull_back
