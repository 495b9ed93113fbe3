"""Compiles one variant into an object file that needs nothing but the C library."""

import functools
from collections.abc import Callable

import llvmlite.binding as llvm
import numba

from jaxnorm._backends.numba import machine
from jaxnorm._backends.numba.kernels import columns, ffi, long_rows, rows, threads
from jaxnorm._backends.numba.kernels.staging import OPTIONS, staged
from jaxnorm._backends.numba.sizes import Columns, Rows, Variant

_C_LIBRARY = {"malloc", "free", "sched_yield", "memset", "memcpy"}


def _compile(function: Callable[..., int], arity: int) -> tuple[str, str]:
    """The LLVM IR of a function of integers, and its name there."""
    compiled = numba.cfunc(numba.int64(*[numba.int64] * arity), **OPTIONS)(function)
    return compiled.inspect_llvm(), compiled.native_name


_compile_once = functools.cache(_compile)


def _task(variant: Variant) -> Callable[..., int]:
    task = long_rows.task if variant.splits_rows else rows.task
    record: type[Rows] | type[Columns] = Rows
    if variant.layout == "columns":
        task, record = columns.task, Columns
    unpack = staged(lambda frame: ffi.unpack(frame, variant))
    read_sizes = staged(lambda frame: ffi.sizes(frame, record))

    # Without a fence, non-temporal stores may land after the atomic that reports the task done.
    fence = staged(lambda frame: frame.builder.fence("seq_cst") and None)

    def run(frame: int, stage: int, first: int, last: int) -> int:
        args, size = unpack(frame), read_sizes(frame)
        retry = False
        for index in range(first, last):
            retry |= task(args, size, stage, index)
        fence(frame)
        return retry

    return run


def _module(compiled: tuple[str, str], name: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(compiled[0])
    module.get_function(compiled[1]).name = name
    return module


def build(variant: Variant, name: str) -> bytes:
    """An object file that exports the variant's FFI handler under `name`."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set, so Numba compiles nothing. Unset it")
    module = _module(_compile_once(threads.handle, 1), name)
    module.link_in(_module(_compile_once(threads.work, 1), threads.WORK_SYMBOL))
    module.link_in(_module(_compile(_task(variant), 4), threads.TASK_SYMBOL))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    target = machine.target()
    builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    needed = {function.name for function in module.functions if function.is_declaration}
    if foreign := {name for name in needed - _C_LIBRARY if not name.startswith("llvm.")}:
        raise RuntimeError(f"the compiled kernel depends on {sorted(foreign)}")
    return target.emit_object(module)
