"""This machine's processor, and loading object code onto it. It needs llvmlite, but not Numba."""

import functools

import llvmlite.binding as llvm

_engines: list[llvm.ExecutionEngine] = []
"""Keeps loaded code alive: XLA may call it until the process ends."""


@functools.cache
def processor() -> tuple[str, str, str]:
    """The target triple, the model and its features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )


def has(feature: str) -> bool:
    return f"+{feature}" in processor()[2].split(",")


def converts_float16() -> bool:
    """Whether it has float16 instructions. If not, LLVM calls a library that may be missing."""
    return has("f16c") or processor()[0].startswith(("aarch64", "arm64"))


def target() -> llvm.TargetMachine:
    triple, model, features = processor()
    return llvm.Target.from_triple(triple).create_target_machine(model, features, opt=3, jit=True)


def load(code: bytes, name: str) -> int:
    """Loads an object file, and returns the address of a function in it."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    if not address:
        raise RuntimeError(f"the object file has no function {name}")
    _engines.append(engine)
    return address
