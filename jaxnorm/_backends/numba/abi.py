"""The structs of XLA's FFI that the kernels touch, named as in `xla/ffi/api/c_api.h`."""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

VERSION = (0, 3)
"""The version of the API that these layouts were written for. Later ones keep them."""

EXTENSION_METADATA = 1
_HEADER = {"struct_size": c_size_t, "extension_start": c_void_p}


def _struct(name: str, **fields: type) -> Any:
    return type(f"XLA_FFI_{name}", (ctypes.Structure,), {"_fields_": list(fields.items())})


Extension = _struct("Extension_Base", struct_size=c_size_t, type=c_int, next=c_void_p)
MetadataExtension = _struct("Metadata_Extension", extension_base=Extension, metadata=c_void_p)
Version = _struct("Api_Version", **_HEADER, major_version=c_int, minor_version=c_int)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
Buffer = _struct("Buffer", **_HEADER, dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Array = _struct("Array", dtype=c_int, size=c_size_t, data=c_void_p)
Args = _struct("Args", **_HEADER, size=c_int64, types=c_void_p, args=c_void_p)
Rets = _struct("Rets", **_HEADER, size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _struct("Attrs", **_HEADER, size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _struct(
    "CallFrame",
    **_HEADER,
    api=c_void_p,
    ctx=c_void_p,
    stage=c_int,
    args=Args,
    rets=Rets,
    attrs=Attrs,
)
Schedule = _struct(
    "ThreadPool_Schedule_Args", **_HEADER, ctx=c_void_p, task=c_void_p, data=c_void_p
)
NumThreads = _struct("ThreadPool_NumThreads_Args", **_HEADER, ctx=c_void_p, num_threads=c_void_p)
DestroyError = _struct("Error_Destroy_Args", **_HEADER, error=c_void_p)

_FUNCTIONS = """
    Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register
    ExecutionContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free
    ThreadPool_Schedule ThreadPool_NumThreads
"""
Api = _struct(
    "Api",
    **_HEADER,
    api_version=Version,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS.split()},
)
