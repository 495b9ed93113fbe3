"""The FFI handler, which shares a kernel's tasks among the threads of XLA's own pool.

The calling thread takes tasks too, and waits only for tasks that have begun, so a busy pool cannot
deadlock it. A helper may start after the call has returned: it then finds no task left, and touches
nothing but the job, which the last of its owners frees.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir

from jaxnorm._backends.numba import abi
from jaxnorm._backends.numba.kernels import ffi
from jaxnorm._backends.numba.kernels.staging import (
    INT32,
    INT64,
    OPTIONS,
    IRValue,
    loop,
    on_stack,
    staged,
)
from jaxnorm._backends.numba.sizes import Schedule, Stage

TASK_SYMBOL, WORK_SYMBOL = "jaxnorm_task", "jaxnorm_work"
_GATHER, _SETTLE, _EMIT, _WHOLE, _FINISH = map(int, Stage)
_SPINS = 2000


class _Job(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("frame", "stage", "next", "end", "grain", "left", "owners")
    ]


_FRAME, _STAGE, _NEXT, _END, _GRAIN, _LEFT, _OWNERS = (
    getattr(_Job, name).offset for name, _ in _Job._fields_
)


def _routine(function: Callable[..., None]) -> Any:
    """Compiles a function of integers once. A `loop` is compiled again wherever it is called."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(
        function
    )


def _linked_later(anchor: IRValue, name: str, arity: int) -> ir.Function:
    """A placeholder that lets Numba finish. Linking the kernel replaces it."""
    module = anchor.builder.module
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(INT64, [INT64] * arity), name)
        function.linkage = "weak"
        ir.IRBuilder(function.append_basic_block()).ret(INT64(0))
    return module.globals[name]


@staged
def _task(frame: IRValue, stage: IRValue, first: IRValue, last: IRValue) -> IRValue:
    arguments = [argument.value for argument in (frame, stage, first, last)]
    return frame.emit("call", _linked_later(frame, TASK_SYMBOL, 4), arguments)


@staged
def _work(job: IRValue) -> IRValue:
    return job.emit("call", _linked_later(job, WORK_SYMBOL, 1), [job.value])


@staged
def _fetch_add(address: IRValue, amount: IRValue) -> IRValue:
    pointer = address.emit("inttoptr", address, INT64.as_pointer())
    return address.emit("atomic_rmw", "add", pointer, amount, "acq_rel")


@staged
def _fetch(address: IRValue) -> IRValue:
    pointer, kind = ffi.field(address, ctypes.c_int64)
    return address.emit("load_atomic", pointer, "acquire", 8, typ=kind)


@staged
def _allocate(anchor: IRValue) -> IRValue:
    return anchor.call("malloc", INT64, anchor.constant(ctypes.sizeof(_Job)))


@staged
def _free(job: IRValue) -> None:
    job.call("free", ir.VoidType(), job)


@staged
def _yield(anchor: IRValue) -> None:
    anchor.call("sched_yield", INT32)


@staged
def _describe(
    job: IRValue,
    frame: IRValue,
    stage: IRValue,
    first: IRValue,
    count: IRValue,
    grain: IRValue,
    owners: IRValue,
) -> None:
    ffi.write(
        job,
        _Job,
        frame=frame,
        stage=stage,
        next=first,
        end=first + count,
        grain=grain,
        left=count,
        owners=owners,
    )


@staged
def _schedule(frame: IRValue, job: IRValue) -> IRValue:
    task = frame.emit("ptrtoint", _linked_later(frame, WORK_SYMBOL, 1), INT64)
    return ffi.call_api(frame, "ThreadPool_Schedule", abi.Schedule, task=task, data=job)


@staged
def _pool_size(frame: IRValue) -> IRValue:
    count = on_stack(frame, 8)
    known = ffi.call_api(frame, "ThreadPool_NumThreads", abi.NumThreads, num_threads=count)
    return frame.emit("select", known, ffi.read(count, ctypes.c_int64), INT64(1))


@staged
def _read_schedule(frame: IRValue) -> Schedule:
    return ffi.sizes(frame, Schedule)


@loop
def _release(job: int) -> None:
    if _fetch_add(job + _OWNERS, -1) == 1:
        _free(job)


def _staged_units(run_chunks: Callable[[int, int, int, int, int], None]) -> Any:
    """The loop that takes units through their stages, given what runs one stage's chunks."""

    @loop
    def run_units(frame: int, threads: int, first: int, last: int, chunks: int) -> None:
        for unit in range(first, last):
            start = unit * chunks
            for attempt in range(2):
                run_chunks(frame, threads, _GATHER + attempt, start, chunks)
                if not _task(frame, _SETTLE + attempt, start, start + 1):
                    break
            run_chunks(frame, threads, _EMIT, start, chunks)

    return run_units


@loop
def _chunks_alone(frame: int, threads: int, stage: int, first: int, count: int) -> None:
    _task(frame, stage, first, first + count)


_units_alone = _staged_units(_chunks_alone)


@_routine
def _run(frame: int, stage: int, first: int, last: int) -> None:
    chunks = _read_schedule(frame).chunks
    if stage != _WHOLE or chunks == 0:
        _task(frame, stage, first, last)
    else:
        _units_alone(frame, 1, first, last, chunks)


def work(job: int) -> int:
    """Runs tasks until none is left, then lets go of the job."""
    end, grain = _fetch(job + _END), _fetch(job + _GRAIN)
    while True:
        first = _fetch_add(job + _NEXT, grain)
        if first >= end:
            break
        last, frame = min(first + grain, end), _fetch(job + _FRAME)
        _run(frame, _fetch(job + _STAGE), first, last)
        _fetch_add(job + _LEFT, first - last)
    _release(job)
    return 0


@_routine
def _share(frame: int, threads: int, stage: int, first: int, count: int, grain: int) -> None:
    helpers = min(threads, (count + grain - 1) // grain) - 1
    job = _allocate(frame) if helpers > 0 else 0
    if job == 0:
        _run(frame, stage, first, first + count)
        return
    # The caller owns the job twice: to work on it, and to wait for it.
    _describe(job, frame, stage, first, count, grain, helpers + 2)
    for _ in range(helpers):
        if not _schedule(frame, job):
            _release(job)
    _work(job)
    spins = 0
    while _fetch(job + _LEFT) > 0:
        spins += 1
        if spins > _SPINS:
            _yield(frame)
    _release(job)


@loop
def _chunks_shared(frame: int, threads: int, stage: int, first: int, count: int) -> None:
    _share(frame, threads, stage, first, count, 1)


_units_shared = _staged_units(_chunks_shared)


def handle(frame: int) -> int:
    """XLA's entry point. Returns a null error."""
    if ffi.answer_handshake(frame):
        return 0
    plan = _read_schedule(frame)
    units, chunks = plan.units, plan.chunks
    threads = min(_pool_size(frame), plan.most_threads) if plan.most_threads > 1 else 1
    if units >= min(chunks, 4 * threads) or threads == 1:
        # One thread takes a unit through all its stages, and finds it in its own cache.
        _share(frame, threads, _WHOLE, 0, units, plan.grain)
        if plan.finishing > 0:
            _share(frame, threads, _FINISH, 0, plan.finishing, 1)
    else:
        _units_shared(frame, threads, 0, units, chunks)
    return 0
