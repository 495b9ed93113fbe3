"""Tells whether a function can be traced on the side, without running it.

A Flax module, or a function that reaches one, may create a variable or draw a random key when it is
called, and has to be called exactly once, under the caller's own trace.
"""

import builtins
import dis
import functools
import inspect
import numbers
import types
from collections.abc import Collection, Iterator

import jax
import numpy as np

_LIBRARIES = ("jax", "math", "numpy")
_DATA = (numbers.Number, str, types.NoneType, np.generic, np.ndarray, np.dtype, jax.Array)
_BUILTINS = (abs, float, int, len, max, min, pow, range, sum)
_JITTED = type(jax.jit(abs))


def belongs_to_jax(function: object) -> bool:
    """Whether it is one of JAX's public functions, rather than its wrapper of a user's."""
    name = getattr(function, "__name__", "")
    return any(vars(module).get(name) is function for module in (jax.nn, jax.numpy, jax.lax))


def is_pure(value: object, names: Collection[str] = (), seen: tuple[int, ...] = ()) -> bool:
    """Whether all that it can reach is numbers, arrays, JAX, NumPy and other such functions.

    `names` are the attributes that the code around it mentions.
    """
    if isinstance(value, _DATA) or id(value) in (*seen, *map(id, _BUILTINS)):
        return True
    if belongs_to_jax(value) or isinstance(value, np.ufunc | type(jax.numpy.float32)):
        return True
    parts: list[object]
    match value:
        case types.ModuleType() if value.__name__.partition(".")[0] in _LIBRARIES:
            return True
        case types.BuiltinFunctionType():
            return value.__module__ == "math"
        case types.ModuleType():
            parts = [vars(value)[name] for name in names if name in vars(value)]
        case tuple():
            parts = [*value]
        case functools.partial():
            parts = [value.func, *value.args, *value.keywords.values()]
        case jax.custom_jvp() | jax.custom_vjp():
            parts = [value.fun]
        case types.FunctionType() if not _stores_outside(value.__code__):
            names = {name for code in _codes(value.__code__) for name in code.co_names}
            visible = vars(builtins) | value.__globals__
            parts = [visible[name] for name in names if name in visible]
            parts += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            parts += inspect.getclosurevars(value).nonlocals.values()
        case _ if type(value) is _JITTED:
            parts = [vars(value).get("__wrapped__", object)]
        case _:
            return False
    return all(is_pure(part, names, (*seen, id(value))) for part in parts)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code of a function, and of those that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _stores_outside(code: types.CodeType) -> bool:
    """Whether it imports, or assigns to a global, an attribute or an enclosing function's name."""
    return any(
        step.opname in ("IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL")
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for each in _codes(code)
        for step in dis.get_instructions(each)
    )
