"""Reads XLA's call frame, and calls back into XLA. Addresses are 64-bit integers."""

import ctypes
from typing import Any

import jax
from llvmlite import ir

from jaxnorm._backends.numba import abi
from jaxnorm._backends.numba.kernels.arguments import KernelArgs
from jaxnorm._backends.numba.kernels.memory import Buffer
from jaxnorm._backends.numba.kernels.staging import (
    INT64,
    POINTER,
    IRValue,
    fori_loop,
    on_stack,
    staged,
)
from jaxnorm._backends.numba.sizes import Columns, Rows, Schedule, Variant
from jaxnorm._maths.problem import Origin


def field(address: IRValue, struct: Any, *path: str) -> tuple[IRValue, ir.Type]:
    """A pointer to a field of the struct at `address`, and the field's type."""
    for name in path:
        address, struct = address + getattr(struct, name).offset, dict(struct._fields_)[name]
    return address.emit("inttoptr", address, POINTER), ir.IntType(8 * ctypes.sizeof(struct))


def read(address: IRValue, struct: type, *path: str) -> IRValue:
    pointer, kind = field(address, struct, *path)
    return address.emit("load", pointer, typ=kind)


def write(address: IRValue, struct: type, **values: IRValue | int) -> None:
    for name, value in values.items():
        pointer, kind = field(address, struct, name)
        address.emit("store", value if isinstance(value, IRValue) else kind(value), pointer)


def _item(array: IRValue, index: IRValue | int) -> IRValue:
    return read(array + 8 * index, ctypes.c_int64)


def sizes[Sizes: Schedule | Rows | Columns](frame: IRValue, record: type[Sizes]) -> Sizes:
    """One of the two records of integers in the call's only attribute."""
    attribute = _item(read(frame, abi.CallFrame, "attrs", "attrs"), 0)
    data = read(attribute, abi.Array, "data")
    first = 0 if record is Schedule else len(Schedule._fields)
    return record(*(_item(data, first + index) for index in range(len(record._fields))))


def unpack(frame: IRValue, variant: Variant) -> KernelArgs:
    def buffers(side: str, dtypes: object) -> Any:
        names, tree = jax.tree.flatten(dtypes)
        table = read(frame, abi.CallFrame, side, side)
        return jax.tree.unflatten(
            tree, [buffer(_item(table, i), name) for i, name in enumerate(names)]
        )

    def buffer(address: IRValue, dtype: str) -> Buffer:
        data = address.emit("inttoptr", read(address, abi.Buffer, "data"), POINTER)
        rank, dims = (read(address, abi.Buffer, name) for name in ("rank", "dims"))
        length = fori_loop(rank, lambda axis, size: size * _item(dims, axis), rank.constant(1))
        return Buffer(data, length, dtype, variant.checks_bounds)

    # The scratch memory follows the results, as further results that the caller drops.
    extra = ("float64", variant.origin_dtypes) if variant.has_scratch else (None, Origin())
    results, (scratch, origins) = buffers("rets", (variant.result_dtypes, extra))
    nontemporal = sizes(frame, Schedule).nontemporal > 0
    inputs = buffers("args", variant.input_dtypes)
    return KernelArgs(inputs, results, scratch, origins, nontemporal, variant)


@staged
def answer_handshake(frame: IRValue) -> IRValue:
    """Whether this call is XLA's query for the handler's metadata. If so, it is answered."""
    builder, extension = frame.builder, read(frame, abi.CallFrame, "extension_start")
    asked = on_stack(frame, 8)
    builder.store(INT64(0), field(asked, ctypes.c_int64)[0].value)
    with builder.if_then((extension > 0).value):
        is_metadata = read(extension, abi.Extension, "type") == abi.EXTENSION_METADATA
        with builder.if_then(is_metadata.value):
            metadata = read(extension, abi.MetadataExtension, "metadata")
            major, minor = abi.VERSION
            version = metadata + abi.Metadata.api_version.offset
            write(version, abi.Version, major_version=major, minor_version=minor)
            write(metadata, abi.Metadata, traits=0)
            builder.store(INT64(1), field(asked, ctypes.c_int64)[0].value)
    return read(asked, ctypes.c_int64) > 0


def call_api(frame: IRValue, name: str, struct: type, **values: IRValue | int) -> IRValue:
    """Calls a function of XLA's, and tells whether it succeeded."""

    def invoke(name: str, struct: type, **values: IRValue | int) -> IRValue:
        arguments = on_stack(frame, ctypes.sizeof(struct))
        write(arguments, struct, struct_size=ctypes.sizeof(struct), extension_start=0, **values)
        address = read(read(frame, abi.CallFrame, "api"), abi.Api, f"XLA_FFI_{name}")
        function = frame.emit("inttoptr", address, ir.FunctionType(INT64, [INT64]).as_pointer())
        return frame.emit("call", function, [arguments.value])

    error = invoke(name, struct, ctx=read(frame, abi.CallFrame, "ctx"), **values)
    with frame.builder.if_then((error > 0).value, likely=False):
        invoke("Error_Destroy", abi.DestroyError, error=error)
    return error == 0
