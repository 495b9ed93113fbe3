"""Lets Numba code call plain Python functions on SIMD vectors.

A `@staged` function runs while the kernel is compiled, much as a function runs under `jax.jit`: its
arguments are `IRValue`s, whose operators emit LLVM instructions. So the shared formulas run as they
are, `if array is None` costs nothing, and the order of every sum is the one that is written.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numba
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

BOOL, BYTE, INT16, INT32, INT64 = map(ir.IntType, (1, 8, 16, 32, 64))
FLOAT, DOUBLE, POINTER = ir.FloatType(), ir.DoubleType(), ir.PointerType()

OPTIONS = {"error_model": "numpy", "_nrt": False}
"""Kernels neither raise nor allocate, so they need nothing from Numba when they run."""

inlined = numba.njit(inline="always", **OPTIONS)
"""For ordinary Numba code: integer control flow around calls of `staged` functions."""


def element_type(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _binary(floating: str, integer: str, swapped: bool = False) -> Callable[..., "IRValue"]:
    def method(self: "IRValue", other: "IRValue | float") -> "IRValue":
        left, right = self.match(other)[:: -1 if swapped else 1]
        if isinstance(element_type(left.type), ir.IntType):
            return self.emit(integer, left, right)
        # Allow fused multiply-adds, but no reassociation: it would merge the pivot and the shift.
        return self.emit(floating, left, right, flags=("contract",))

    return method


def _comparison(symbol: str) -> Callable[..., "IRValue"]:
    def method(self: "IRValue", other: "IRValue | float") -> "IRValue":
        integer = isinstance(element_type(self.type), ir.IntType)
        return self.emit("icmp_signed" if integer else "fcmp_ordered", symbol, *self.match(other))

    return method


class IRValue:
    """A scalar or a vector in the function that is being compiled."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.type = builder, value, value.type

    def emit(self, instruction: str, *operands: object, **options: object) -> "IRValue":
        """Appends an instruction, named as the method of llvmlite's `IRBuilder`."""
        values = (item.value if isinstance(item, IRValue) else item for item in operands)
        return IRValue(self.builder, getattr(self.builder, instruction)(*values, **options))

    def call(self, name: str, result: ir.Type, *arguments: "IRValue") -> "IRValue":
        """Calls an LLVM intrinsic, or a function of the C library."""
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.emit("call", function, [argument.value for argument in arguments])

    def constant(self, number: float, kind: ir.Type | None = None) -> "IRValue":
        kind = kind or self.type
        number = int(number) if isinstance(element_type(kind), ir.IntType) else float(number)
        lanes = [number] * kind.count if isinstance(kind, ir.VectorType) else number
        return IRValue(self.builder, ir.Constant(kind, lanes))

    def shaped(self, element: ir.Type) -> ir.Type:
        """The type with as many lanes as this value, of another element."""
        is_vector = isinstance(self.type, ir.VectorType)
        return ir.VectorType(element, self.type.count) if is_vector else element

    def splat(self, other: "IRValue") -> "IRValue":
        """Repeats a scalar in as many lanes as `other` has."""
        kind = other.shaped(element_type(self.type))
        if isinstance(self.type, ir.VectorType) or kind == self.type:
            return self
        first = self.emit("insert_element", ir.Constant(kind, None), self, INT32(0))
        return self.emit("shuffle_vector", first, first, ir.Constant(other.shaped(INT32), None))

    def match(self, other: "IRValue | float") -> tuple["IRValue", "IRValue"]:
        """Both operands as `IRValue`s with the same number of lanes."""
        other = other if isinstance(other, IRValue) else self.constant(other)
        return self.splat(other), other.splat(self)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swapped=True)
    __and__, __or__ = _binary("", "and_"), _binary("", "or_")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")  # type: ignore[assignment]

    def __divmod__(self, other: "IRValue | float") -> tuple["IRValue", "IRValue"]:
        return self.emit("udiv", *self.match(other)), self.emit("urem", *self.match(other))

    def __neg__(self) -> "IRValue":
        return self.emit("fneg", self)

    def __bool__(self) -> bool:
        raise TypeError("An IRValue is not known until the kernel runs.")


def on_stack(anchor: IRValue, size: int) -> IRValue:
    """The address of `size` bytes of stack. `anchor` is any value of the function being built."""
    with anchor.builder.goto_entry_block():
        words = anchor.emit("alloca", ir.ArrayType(INT64, size // 8))
    return anchor.emit("ptrtoint", words, INT64)


def fori_loop[Tree](count: IRValue, body: Callable[[IRValue, Tree], Tree], state: Tree) -> Tree:
    """`for index in range(count): state = body(index, state)`, for a pytree of `IRValue`s.

    The loop is never unrolled: its trip count is often too small to repay that.
    """
    builder, before = count.builder, count.builder.block
    head, inside, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    initial, tree = jax.tree.flatten((count.constant(0), state))
    carried = [count.emit("phi", leaf.type) for leaf in initial]
    index, state = jax.tree.unflatten(tree, carried)
    builder.cbranch((index < count).value, inside, after)
    builder.position_at_end(inside)
    following = jax.tree.leaves((index + 1, body(index, state)))
    for phi, first, later in zip(carried, initial, following, strict=True):
        phi.value.add_incoming(first.value, before)
        phi.value.add_incoming(later.value, builder.block)
    module = builder.module
    hints = module.add_metadata([head.name + builder.function.name])
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    builder.branch(head).set_metadata("llvm.loop", hints)
    builder.position_at_end(after)
    return state


def cond[Tree](condition: IRValue, chosen: Callable[[], Tree], other: Callable[[], Tree]) -> Tree:
    """`chosen() if condition else other()`, where both give the same pytree of `IRValue`s."""
    builder, ends = condition.builder, []
    with builder.if_else(condition.value) as branches:
        for branch, function in zip(branches, (chosen, other), strict=True):
            with branch:
                ends.append((function(), builder.block))
    results, blocks = zip(*ends, strict=True)

    def merge(*values: IRValue) -> IRValue:
        merged = condition.emit("phi", values[0].type)
        for value, block in zip(values, blocks, strict=True):
            merged.value.add_incoming(value.value, block)
        return merged

    return jax.tree.map(merge, *results)


class _Bundle(types.Type):
    """A pytree of `IRValue`s, which Numba passes from one staged function to the next."""

    def __init__(self, tree: jax.tree_util.PyTreeDef, members: tuple[ir.Type, ...]) -> None:
        self.tree, self.members = tree, members
        super().__init__(f"Bundle{abs(hash((tree, members))):x}")

    @property
    def key(self) -> object:
        return self.tree, self.members


@register_model(_Bundle)
class _BundleModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: _Bundle) -> None:
        super().__init__(manager, kind, ir.LiteralStructType(kind.members))


_NATIVE = {INT64: types.int64, BOOL: types.boolean}


def _unpack(kind: types.Type, value: IRValue) -> object:
    if kind == types.none:
        return None
    if isinstance(kind, _Bundle):
        leaves = [value.emit("extract_value", value, i) for i in range(len(kind.members))]
        return jax.tree.unflatten(kind.tree, leaves)
    if isinstance(kind, types.NamedUniTuple):
        return kind.instance_class(
            *(value.emit("extract_value", value, i) for i in range(len(kind)))
        )
    return value


def _pack(builder: ir.IRBuilder, result: Any) -> tuple[types.Type, ir.Value | None]:
    """A result as a Numba value. Numba can read integers, flags and named tuples of integers.

    Anything else becomes a `_Bundle`, which it can only pass on.
    """
    if result is None:
        return types.none, None
    if isinstance(result, bool):
        return types.boolean, BOOL(result)
    if isinstance(result, IRValue) and result.type in _NATIVE:
        return _NATIVE[result.type], result.value
    leaves, tree = jax.tree.flatten(result)
    members = tuple(leaf.type for leaf in leaves)
    kind, packed = _Bundle(tree, members), ir.LiteralStructType(members)(ir.Undefined)
    if hasattr(result, "_fields") and members == (INT64,) * len(result):
        kind = types.NamedUniTuple(types.int64, len(result), type(result))
        packed = ir.ArrayType(INT64, len(result))(ir.Undefined)
    for index, leaf in enumerate(leaves):
        packed = builder.insert_value(packed, leaf.value, index)
    return kind, packed


def staged(function: Callable[..., object]) -> Callable[..., Any]:
    """Makes a Python function of `IRValue`s callable from Numba, inlined."""

    def expand(
        builder: ir.IRBuilder, kinds: Sequence[types.Type], values: Sequence[ir.Value]
    ) -> tuple[types.Type, ir.Value | None]:
        arguments = map(_unpack, kinds, (IRValue(builder, value) for value in values))
        return _pack(builder, function(*arguments))

    @functools.cache
    def signature(*kinds: types.Type) -> Signature:
        """Finds the result's type by a dry run into a module that is thrown away."""
        manager = numba.core.datamodel.default_manager
        inputs = [manager[kind].get_value_type() for kind in kinds]
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), inputs), "scratch")
        return expand(ir.IRBuilder(scratch.append_basic_block()), kinds, scratch.args)[0](*kinds)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, typed: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return expand(builder, typed.args, values)[1] or context.get_dummy_value()

    @functools.wraps(function)
    def define(_: object, *kinds: types.Type) -> object:
        return signature(*map(types.unliteral, kinds)), generate

    own = inspect.signature(function)
    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    define.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
    return intrinsic(define)
