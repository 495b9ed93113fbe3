"""From a function of pytrees to a Function of their floating-point leaves."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.testing._function import Function
from jaxnorm.testing._layout import Leaf, Vector, VectorLayout, join
from jaxnorm.testing._precision import precision_of
from jaxnorm.testing._runtime import Runtime


def flatten(f: Callable, args: Sequence[object]) -> tuple[Function, Vector, dict[int, range]]:
    """Return the Function, the point `args`, and the leaves of each argument that has any."""
    if not callable(f):
        raise TypeError(f"f must be callable, but it is of type {type(f).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple of f's positional arguments, but it is of type "
            f"{type(args).__name__}. For one argument, pass (x,)."
        )
    arrays: list[jax.Array] = []
    slots: list[object] = []
    arguments = {}
    for position, argument in enumerate(args):
        first = len(arrays)
        for path, value in jax.tree.leaves_with_path(argument):
            if not _is_floating(value):
                slots.append(value)
                continue
            if isinstance(value, jax.core.Tracer):
                raise TypeError("Gradients are checked on concrete values: call this outside jit.")
            array = _as_real(value)
            name = argument_name(f, position) + jax.tree_util.keystr(path)
            weak = array.weak_type and array.ndim == 0
            sharding = array.sharding if array.committed else None
            leaf = Leaf(name, array.shape, array.dtype, weak, sharding)
            slots.append(_Variable(leaf, jnp.iscomplexobj(value)))
            arrays.append(array)
        if len(arrays) > first:
            arguments[position] = range(first, len(arrays))
    if not arrays:
        raise ValueError("args holds no floating-point value, so there is nothing to check.")

    structure = jax.tree.structure(tuple(args))
    call = functools.partial(_named_outputs, f, structure, slots)
    outputs, traceable, widens = _describe_outputs(call, arrays)
    inputs = tuple(slot.leaf for slot in slots if type(slot) is _Variable)

    # Only a jitted f has promised to behave the same on every call. Any other is compiled afresh,
    # or a rule that was just edited in a notebook would get the verdict of its old self.
    reusable = isinstance(f, jax.stages.Wrapped) and len(arrays) == len(slots)
    build = _build if reusable else _build.__wrapped__
    function = build(f, structure, tuple(slots), inputs, outputs, traceable, widens)
    return function, join(arrays), arguments


def argument_name(f: Callable, position: int) -> str:
    try:
        parameter = [*inspect.signature(f).parameters.values()][position]
    except (ValueError, IndexError):  # A builtin has no signature, and *args has one name for all.
        return f"args[{position}]"
    return parameter.name if parameter.kind < parameter.VAR_POSITIONAL else f"args[{position}]"


@dataclasses.dataclass(frozen=True)
class _Variable:
    """Marks the place of a floating-point leaf among the leaves of the arguments."""

    leaf: Leaf
    is_complex: bool

    def restore(self, array: jax.Array) -> jax.Array:
        return jax.lax.complex(array[..., 0], array[..., 1]) if self.is_complex else array


@functools.lru_cache(maxsize=8)
def _build(
    f: Callable,
    structure: jax.tree_util.PyTreeDef,
    slots: tuple,
    inputs: tuple[Leaf, ...],
    outputs: tuple[Leaf, ...],
    traceable: bool,
    widens: bool,
) -> Function:
    def call(*arrays: jax.Array) -> list[jax.Array]:
        return [*_named_outputs(f, structure, slots, *arrays).values()]

    return Function(call, VectorLayout(inputs), VectorLayout(outputs), Runtime(traceable, widens))


def _named_outputs(
    f: Callable, structure: jax.tree_util.PyTreeDef, slots: Sequence, *arrays: jax.Array
) -> dict[str, jax.Array]:
    values = map(jnp.asarray, arrays)
    leaves = [slot.restore(next(values)) if type(slot) is _Variable else slot for slot in slots]
    # JAX would sort the keys of a plain dict.
    return collections.OrderedDict(
        ("output" + jax.tree_util.keystr(path), _as_real(value))
        for path, value in jax.tree.leaves_with_path(f(*jax.tree.unflatten(structure, leaves)))
        if _is_floating(value)
    )


def _describe_outputs(
    call: Callable, arrays: list[jax.Array]
) -> tuple[tuple[Leaf, ...], bool, bool]:
    """The floating-point outputs, and the two settings of the function's `Runtime`."""
    try:
        program, outputs = jax.make_jaxpr(call, return_shape=True)(*arrays)
        # If f computes in float64, a cast to float32 in its rule is a fault that widening hides.
        widens = precision_of(program.jaxpr) != np.float64
        traceable = not jax.config.jax_disable_jit
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        outputs, traceable, widens = call(*arrays), False, False
    if not outputs:
        raise ValueError("f returns no floating-point value, so there is nothing to check.")
    leaves = tuple(Leaf(name, out.shape, out.dtype) for name, out in outputs.items())
    return leaves, traceable, widens


def _is_floating(value: object) -> bool:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        return False
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact) and np.size(value) > 0


def _as_real(value: jax.typing.ArrayLike) -> jax.Array:
    """A complex array gains a last axis that holds its real and imaginary parts."""
    array = jnp.asarray(value)
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array
