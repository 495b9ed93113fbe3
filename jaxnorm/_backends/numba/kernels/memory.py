"""Loads and stores of scalars and vectors, in any of the storage dtypes."""

import dataclasses
from typing import Final, Literal

import jax
from llvmlite import ir

from jaxnorm._backends.numba import machine
from jaxnorm._backends.numba.kernels import lanes
from jaxnorm._backends.numba.kernels.staging import (
    BYTE,
    DOUBLE,
    FLOAT,
    INT16,
    INT32,
    INT64,
    POINTER,
    IRValue,
    cond,
    element_type,
    on_stack,
)
from jaxnorm._backends.numba.sizes import DTYPES, LANES

_BY_NAME = {str(kind): kind for kind in (BYTE, INT16, ir.HalfType(), FLOAT, DOUBLE)}
STORAGE = {dtype: _BY_NAME[name] for dtype, name in DTYPES.items()}

SCALAR: Final = "scalar"
type Count = IRValue | Literal["scalar"] | None
"""How much an access covers: that many lanes of a vector, one `SCALAR`, or `None` for all lanes."""


def first_lanes(count: IRValue) -> IRValue:
    """A mask that is true in the first `count` lanes."""
    kind = ir.VectorType(INT32, LANES)
    return IRValue(count.builder, kind(list(range(LANES)))) < count.emit("trunc", count, INT32)


def _has_masks() -> bool:
    """With AVX-512 a masked access costs as much as a plain one. Elsewhere it is worth a branch."""
    return machine.has("avx512bw")


def _store_nontemporal(value: IRValue, pointer: IRValue, alignment: int) -> None:
    """A non-temporal store, which neither reads the cache line first nor keeps it afterwards."""
    builder = value.builder
    store = builder.store(value.value, pointer.value, align=alignment)
    store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
    # The empty asm stops LLVM from merging this with the other branch's store and losing the hint.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


class _BFloat16(ir.Type):
    """LLVM has this type, but llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


def _to_bfloat16(value: IRValue) -> IRValue:
    """Rounds to nearest, ties to even, and returns the bits."""
    if machine.has("avx512bf16"):
        value = value.emit("fptrunc", value, value.shaped(_BFloat16()))
        return value.emit("bitcast", value, value.shaped(INT16))
    # Working on the halves of each float takes half as many registers as working on the whole.
    halves = value.emit("bitcast", value, ir.VectorType(INT16, 2 * LANES))
    # Interleaving two registers is cheaper than keeping the order, which is restored at the end.
    order = [lane // 2 + lane % 2 * LANES // 2 for lane in range(LANES)]
    low, high = (lanes.take(halves, [2 * lane + half for lane in order]) for half in (0, 1))
    above_tie = lanes.intrinsic("usub.sat", low | high & 1, low.constant(0x8000))
    carry = lanes.intrinsic("umin", above_tie, low.constant(1))
    # A NaN's carry must neither reach the sign nor wrap around.
    rounded = lanes.intrinsic("umax", lanes.intrinsic("sadd.sat", high, carry), high)
    return lanes.take(rounded, [order.index(lane) for lane in range(LANES)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buffer:
    """A flat array. Half precision reads as float32."""

    data: IRValue
    length: IRValue
    dtype: str = dataclasses.field(metadata={"static": True})
    checks_bounds: bool = dataclasses.field(default=False, metadata={"static": True})

    def load(self, at: IRValue, count: Count) -> IRValue:
        """Lanes beyond `count` hold anything."""
        element = STORAGE[self.dtype]
        pointer, vector = self._locate(at, count), ir.VectorType(element, LANES)

        def whole() -> IRValue:
            return at.emit("load", pointer, typ=element if count is SCALAR else vector, align=1)

        def part(count: IRValue) -> IRValue:
            name = f"llvm.masked.load.{lanes.suffix(vector)}.p0"
            unaligned, zero = at.constant(1, INT32), at.constant(0, vector)
            return at.call(name, vector, pointer, unaligned, first_lanes(count), zero)

        if not isinstance(count, IRValue):
            value = whole()
        elif _has_masks():
            value = part(count)
        else:
            value = cond(at + LANES <= self.length, whole, lambda: part(count))
        if self.dtype == "bool":
            # Any byte but 0 is true. Pillow's is 255, which a signed comparison takes for -1.
            return value.emit("icmp_unsigned", "!=", value, value.constant(0))
        if self.dtype == "bfloat16":
            bits = value.emit("zext", value, value.shaped(INT32)) << 16
            return value.emit("bitcast", bits, value.shaped(FLOAT))
        return value.emit("fpext", value, value.shaped(FLOAT)) if self.dtype == "float16" else value

    def store(
        self, at: IRValue, count: Count, value: IRValue, nontemporal: IRValue | None = None
    ) -> None:
        value = lanes.convert(value, DOUBLE if self.dtype == "float64" else FLOAT)
        if count is not SCALAR:
            value = value.splat(at.constant(0, ir.VectorType(element_type(value.type), LANES)))
        if self.dtype == "bfloat16":
            value = _to_bfloat16(value)
        elif self.dtype == "float16":
            value = value.emit("fptrunc", value, value.shaped(STORAGE["float16"]))
        pointer = self._locate(at, count)

        def whole() -> None:
            at.emit("store", value, pointer, align=1)

        def part(count: IRValue) -> None:
            name = f"llvm.masked.store.{lanes.suffix(value.type)}.p0"
            at.call(name, ir.VoidType(), value, pointer, at.constant(1, INT32), first_lanes(count))

        if isinstance(count, IRValue):
            part(count) if _has_masks() else cond(count == LANES, whole, lambda: part(count))
        elif nontemporal is None or count is SCALAR:
            whole()
        else:
            size = LANES * jax.numpy.dtype(self.dtype).itemsize
            aligned = (at.emit("ptrtoint", pointer, INT64) & (size - 1)) == 0
            cond(nontemporal & aligned, lambda: _store_nontemporal(value, pointer, size), whole)

    def after(self, at: IRValue) -> "Buffer":
        """The rest of the array, from an index on."""
        return dataclasses.replace(self, data=self._locate(at, SCALAR), length=self.length - at)

    def prefetch(self, at: IRValue, write: bool = False) -> None:
        """A hint, which may point past the end."""
        pointer = at.emit("gep", self.data, [at.value], source_etype=STORAGE[self.dtype])
        options = (at.constant(number, INT32) for number in (write, 3, 1))
        at.call("llvm.prefetch.p0", ir.VoidType(), pointer, *options)

    def _locate(self, at: IRValue, count: Count) -> IRValue:
        if self.checks_bounds:
            end = at + (count if isinstance(count, IRValue) else 1 if count is SCALAR else LANES)
            with at.builder.if_then(((at < 0) | (end > self.length)).value, likely=False):
                at.call("llvm.trap", ir.VoidType())
        return at.emit("gep", self.data, [at.value], source_etype=STORAGE[self.dtype])


def stack_buffer(anchor: IRValue, dtype: str) -> Buffer:
    data = anchor.emit("inttoptr", on_stack(anchor, 8 * LANES), POINTER)
    return Buffer(data, anchor.constant(LANES), dtype)
