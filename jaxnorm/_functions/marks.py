"""Lets a reader of jaxprs see each of our calls as one equation, and make it again with changes.

A marked call is a `jit` whose last equation is a mark: a primitive with no results, that reads all
of the call's operands and results and holds its static arguments. `vmap` adds its axes to the mark.
A derivative drops it, and any other change to the `jit` leaves it unmatched.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

marking = jax.make_user_context(False)
"""Whether calls are marked. JAX's caches are keyed on it, so no unmarked trace is reused."""


@dataclasses.dataclass(frozen=True)
class Level:
    """One `vmap` around a call."""

    name: Hashable
    size: int
    spmd_name: Hashable
    axes: tuple[int | None, ...]
    """The mapped axis of each operand, and then of each result."""

    def map(
        self, function: Callable[[Any], Any], in_axes: object, out_axes: object
    ) -> Callable[[Any], Any]:
        axis: dict[str, Any] = {"axis_name": self.name, "spmd_axis_name": self.spmd_name}
        return jax.vmap(function, (in_axes,), out_axes, axis_size=self.size, **axis)


@dataclasses.dataclass(frozen=True)
class Mark:
    static: tuple[Any, ...]
    tree: PyTreeDef
    """Of the pair of the call's traced arguments and its results."""
    levels: tuple[Level, ...] = ()
    """The innermost comes first."""


def leave(static: tuple[Hashable, ...], arguments: object, results: object) -> None:
    """Marks the enclosing `jit`, whose operands are the leaves of `arguments`."""
    leaves, tree = jax.tree.flatten((arguments, results))
    _mark_p.bind(*leaves, mark=Mark(static, tree))


def find(equation: JaxprEqn) -> Mark | None:
    if equation.primitive is not primitives.jit_p:
        return None
    jaxpr = equation.params["jaxpr"]
    if not jaxpr.eqns or (last := jaxpr.eqns[-1]).primitive is not _mark_p:
        return None
    marked, actual = (
        [None if isinstance(atom, Literal) else atom for atom in atoms]
        for atoms in (last.invars, (*jaxpr.invars, *jaxpr.outvars))
    )
    is_intact = marked == actual and len(equation.outvars) == len(jaxpr.outvars)
    return last.params["mark"] if is_intact else None


def _batch(
    axis: Any, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, mark: Mark
) -> tuple[list[jax.Array], list[int]]:
    level = Level(axis.name, axis.size, axis.spmd_name, tuple(axes))
    return _mark_p.bind(*arrays, mark=dataclasses.replace(mark, levels=(*mark.levels, level))), []


def _nothing(*_: object, **__: object) -> list[Any]:
    return []


_mark_p = Primitive("jaxnorm_mark")
_mark_p.multiple_results = True
_mark_p.def_impl(_nothing)
_mark_p.def_abstract_eval(_nothing)
mlir.register_lowering(_mark_p, _nothing)
ad.primitive_jvps[_mark_p] = lambda *_, **__: ([], [])
batching.fancy_primitive_batchers[_mark_p] = _batch
