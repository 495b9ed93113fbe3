"""Finding where a function rounds internally.

A cast to a narrower dtype turns a function into a staircase. Small steps then agree on a slope of
exactly zero, which looks like convergence. So the casts are read from the jaxpr instead.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxnorm.testing._layout import coarsest

_BY_MANTISSA_BITS = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e5m2)))


def precision_of(jaxpr: Jaxpr) -> np.dtype:
    """The coarsest dtype through which the inputs pass on their way to the outputs."""
    return coarsest({*(jnp.result_type(var.aval) for var in jaxpr.invars), *dtypes_on_path(jaxpr)})


def dtypes_on_path(jaxpr: Jaxpr) -> set[np.dtype]:
    """The dtypes of all values that vary smoothly with the inputs; masks and constants do not."""
    dtypes: set[np.dtype] = set()
    _follow(jaxpr, [True] * len(jaxpr.invars), dtypes)
    return dtypes


def _follow(jaxpr: Jaxpr, inputs_vary: Sequence[bool], dtypes: set[np.dtype]) -> list[bool]:
    varying = {var for var, varies in zip(jaxpr.invars, inputs_vary, strict=True) if varies}

    def vary(atoms: Sequence) -> list[bool]:
        return [isinstance(atom, Var) and atom in varying for atom in atoms]

    for equation in jaxpr.eqns:
        operands_vary = vary(equation.invars)
        if not any(operands_vary):
            continue
        results_vary = _follow_equation(equation, operands_vary, dtypes)
        for var, varies in zip(equation.outvars, results_vary, strict=True):
            dtype = getattr(var.aval, "dtype", bool)  # A token has none.
            if varies and jnp.issubdtype(dtype, jnp.inexact):
                varying.add(var)
                dtypes.add(jnp.finfo(dtype).dtype)
    return vary(jaxpr.outvars)


def _follow_equation(
    equation: JaxprEqn, operands_vary: list[bool], dtypes: set[np.dtype]
) -> list[bool]:
    name = equation.primitive.name
    if name == "reduce_precision":
        bits = equation.params["mantissa_bits"]
        dtypes.update(
            [dtype for dtype in _BY_MANTISSA_BITS if jnp.finfo(dtype).nmant <= bits < 52][:1]
        )
    for inner in jaxprs_in_params(equation.params):
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            return _follow(inner, operands_vary, dtypes)
        # In a loop, whatever is carried may come to vary.
        _follow(inner, [True] * len(inner.invars), dtypes)
    return [True] * len(equation.outvars)
