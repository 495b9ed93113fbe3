"""Rewriting a traced program so that what it computes in float32, it computes in float64.

Kernels cast to float32 to gain precision over half-precision input. In the float64 reference the
same cast would lose precision, and leave the differences too coarse to judge a rule by. Casts to
narrower dtypes are meant to round, and stay.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Literal, Var, no_effects

_WIDER = {np.dtype("float32"): np.dtype("float64"), np.dtype("complex64"): np.dtype("complex128")}

# These depend on the bits of their operands, or run code that was written for one dtype.
_FIXED_DTYPES = {
    "bitcast_convert_type",
    "nextafter",
    "ffi_call",
    "pallas_call",
    "pure_callback",
    "io_callback",
    "jaxnorm_tangent",
}


def widen(program: ClosedJaxpr) -> ClosedJaxpr:
    """The program with float64 in place of float32, except where an operation needs its dtype."""
    constants = [
        value.astype(_WIDER[value.dtype]) if getattr(value, "dtype", None) in _WIDER else value
        for value in program.consts
    ]
    return ClosedJaxpr(_widen_jaxpr(program.jaxpr), constants)


def _widen_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    widened_vars: dict[Var, Var] = {}

    def widened(atom: Any) -> Any:
        dtype = getattr(atom.aval, "dtype", None)  # A token has none.
        if dtype not in _WIDER:
            return atom
        aval = atom.aval.update(dtype=_WIDER[dtype])
        if isinstance(atom, Literal):
            return Literal(np.asarray(atom.val, aval.dtype), aval)
        return (
            DropVar(aval) if isinstance(atom, DropVar) else widened_vars.setdefault(atom, Var(aval))
        )

    equations = []
    for equation in jaxpr.eqns:
        operands, results = [*map(widened, equation.invars)], [*map(widened, equation.outvars)]
        if equation.primitive.name in _FIXED_DTYPES:
            equations += _between_casts(equation, operands, results)
        else:
            params = {name: _widen_param(value) for name, value in equation.params.items()}
            equations.append(equation.replace(invars=operands, outvars=results, params=params))
    return jaxpr.replace(
        constvars=[*map(widened, jaxpr.constvars)],
        invars=[*map(widened, jaxpr.invars)],
        outvars=[*map(widened, jaxpr.outvars)],
        eqns=equations,
    )


def _widen_param(value: object) -> object:
    """Widens dtypes and inner programs, also within tuples and dataclasses."""
    if isinstance(value, np.dtype):
        return _WIDER.get(value, value)
    if isinstance(value, ClosedJaxpr):
        return widen(value)
    if isinstance(value, Jaxpr):
        return _widen_jaxpr(value)
    if isinstance(value, tuple):
        items = [*map(_widen_param, value)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", tuple)(items)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        changes = {key: new for key, old in fields.items() if (new := _widen_param(old)) is not old}
        if changes:
            return dataclasses.replace(value, **changes)
    return value


def _between_casts(
    equation: JaxprEqn, operands: list[Var | Literal], results: list[Var]
) -> list[JaxprEqn]:
    """The equation in its own dtypes, with casts from widened operands and to widened results."""

    def cast(source: Var | Literal, target: Var) -> JaxprEqn:
        aval: Any = target.aval
        params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
        return equation.replace(
            [source], [target], jax.lax.convert_element_type_p, params, no_effects
        )

    def narrow(wide: list[Any], original: list[Any]) -> list[Any]:
        return [
            old if new is old else Var(old.aval) for new, old in zip(wide, original, strict=True)
        ]

    inputs, outputs = narrow(operands, equation.invars), narrow(results, equation.outvars)
    return [
        *(cast(wide, own) for wide, own in zip(operands, inputs, strict=True) if wide is not own),
        equation.replace(invars=inputs, outvars=outputs),
        *(cast(own, wide) for wide, own in zip(results, outputs, strict=True) if wide is not own),
    ]
