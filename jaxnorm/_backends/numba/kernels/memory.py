"""Loads and stores of scalars and vectors, in any of the storage dtypes."""

import dataclasses
from typing import Any

import jax
from llvmlite import ir

from jaxnorm._backends.numba.kernels import lanes
from jaxnorm._backends.numba.kernels.staging import (
    BYTE,
    DOUBLE,
    FLOAT,
    INT16,
    INT32,
    Value,
    element_type,
)
from jaxnorm._backends.numba.plan import LANES

STORAGE = {
    "bool": BYTE,
    "bfloat16": INT16,
    "float16": ir.HalfType(),
    "float32": FLOAT,
    "float64": DOUBLE,
}

SCALAR = "scalar"
"""As a `count`: one element, not in a vector. `None` is a full vector, and a `Value` part of one."""


def first_lanes(count: Value) -> Value:
    kind = ir.VectorType(INT32, LANES)
    return Value(count.builder, kind(list(range(LANES)))) < count.emit("trunc", count, INT32)


def _to_bfloat16(value: Value) -> Value:
    """Rounds to nearest, ties to even."""
    bits = value.emit("bitcast", value, value.shaped(INT32))
    rounded = lanes.where(value == value, bits + ((bits >> 16) & 1) + 0x7FFF, 0x7FC00000)
    return value.emit("trunc", rounded >> 16, value.shaped(INT16))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buffer:
    """A flat array. Half precision reads as float32."""

    data: Value
    length: Value | None
    """Present in a kernel that checks its bounds."""
    dtype: str = dataclasses.field(metadata={"static": True})

    def load(self, at: Value, count: Any) -> Value:
        element = STORAGE[self.dtype]
        pointer, vector = self._locate(at, count), ir.VectorType(element, LANES)
        if isinstance(count, Value):
            name = f"llvm.masked.load.{lanes.suffix(vector)}.p0"
            aligned, zero = at.constant(1, INT32), at.constant(0, vector)
            value = at.call(name, vector, pointer, aligned, first_lanes(count), zero)
        else:
            value = at.emit("load", pointer, typ=element if count is SCALAR else vector, align=1)
        if self.dtype == "bool":
            return value > 0
        if self.dtype == "bfloat16":
            bits = value.emit("zext", value, value.shaped(INT32)) << 16
            return value.emit("bitcast", bits, value.shaped(FLOAT))
        return value.emit("fpext", value, value.shaped(FLOAT)) if self.dtype == "float16" else value

    def store(self, at: Value, count: Any, value: Value) -> None:
        value = lanes.convert(value, DOUBLE if self.dtype == "float64" else FLOAT)
        if self.dtype == "bfloat16":
            value = _to_bfloat16(value)
        elif self.dtype == "float16":
            value = value.emit("fptrunc", value, value.shaped(STORAGE["float16"]))
        if count is not SCALAR:
            value = value.spread(at.constant(0, ir.VectorType(element_type(value.type), LANES)))
        pointer = self._locate(at, count)
        if isinstance(count, Value):
            name = f"llvm.masked.store.{lanes.suffix(value.type)}.p0"
            at.call(name, ir.VoidType(), value, pointer, at.constant(1, INT32), first_lanes(count))
        else:
            at.emit("store", value, pointer, align=1)

    def prefetch(self, at: Value, write: bool = False) -> None:
        """A hint, which may point past the end."""
        pointer = at.emit("gep", self.data, [at.value], source_etype=STORAGE[self.dtype])
        options = (at.constant(number, INT32) for number in (write, 3, 1))
        at.call("llvm.prefetch.p0", ir.VoidType(), pointer, *options)

    def _locate(self, at: Value, count: Any) -> Value:
        if self.length is not None:
            end = at + (count if isinstance(count, Value) else 1 if count is SCALAR else LANES)
            with at.builder.if_then(((at < 0) | (end > self.length)).value, likely=False):
                at.call("llvm.trap", ir.VoidType())
        return at.emit("gep", self.data, [at.value], source_etype=STORAGE[self.dtype])
