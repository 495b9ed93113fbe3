"""The FFI handler, which shares a kernel's tasks among the threads of XLA's own pool.

The calling thread takes tasks too, and waits only for tasks that have begun, so a busy pool cannot
deadlock it. A worker may start after the call has returned. It then finds no task left, and touches
nothing but the `_Job`, which is reference-counted for that reason.
"""

import ctypes
from collections.abc import Callable

import numba
from llvmlite import ir

from jaxnorm._backends.numba import abi
from jaxnorm._backends.numba.kernels import ffi
from jaxnorm._backends.numba.kernels.staging import (
    INT32,
    INT64,
    OPTIONS,
    IRValue,
    inlined,
    on_stack,
    staged,
)
from jaxnorm._backends.numba.sizes import Schedule, Stage

TASK_SYMBOL, WORK_SYMBOL = "jaxnorm_task", "jaxnorm_work"
_REDUCE, _FINALIZE, _APPLY = int(Stage.REDUCE), int(Stage.FINALIZE), int(Stage.APPLY)
_WHOLE, _SUM_SLABS = int(Stage.WHOLE), int(Stage.SUM_SLABS)
_SPINS = 2000
"""How long the caller spin-waits before it starts to yield the processor."""


class _Job(ctypes.Structure):
    """One parallel loop. Threads claim `grain` tasks at a time, by an atomic add to `next`."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("frame", "stage", "next", "end", "grain", "unfinished", "references")
    ]


_FRAME, _STAGE, _NEXT, _END, _GRAIN, _UNFINISHED, _REFERENCES = (
    getattr(_Job, name).offset for name, _ in _Job._fields_
)


def _compiled_once(function: Callable[..., None]) -> Callable[..., None]:
    """Compiles a function of integers once, where `inlined` would compile it at every call."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(
        function
    )


def _linked_later(anchor: IRValue, name: str, arity: int) -> ir.Function:
    """A weak stub, so that Numba sees no undefined symbol. `build` links in the real function."""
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
def _initialize(
    job: IRValue,
    frame: IRValue,
    stage: IRValue,
    first: IRValue,
    count: IRValue,
    grain: IRValue,
    references: IRValue,
) -> None:
    ffi.write(
        job,
        _Job,
        frame=frame,
        stage=stage,
        next=first,
        end=first + count,
        grain=grain,
        unfinished=count,
        references=references,
    )


@staged
def _submit(frame: IRValue, job: IRValue) -> IRValue:
    task = frame.emit("ptrtoint", _linked_later(frame, WORK_SYMBOL, 1), INT64)
    return ffi.call_api(frame, "ThreadPool_Schedule", abi.Schedule, task=task, data=job)


@staged
def _pool_size(frame: IRValue) -> IRValue:
    count = on_stack(frame, 8)
    known = ffi.call_api(frame, "ThreadPool_NumThreads", abi.NumThreads, num_threads=count)
    return frame.emit("select", known, ffi.read(count, ctypes.c_int64), INT64(1))


@staged
def _read_schedule(frame: IRValue) -> Schedule[IRValue]:
    return ffi.sizes(frame, Schedule)


@inlined
def _release(job: int) -> None:
    if _fetch_add(job + _REFERENCES, -1) == 1:
        _free(job)


def _stage_loop(run_chunks: Callable[[int, int, int, int, int], None]) -> Callable[..., None]:
    """The loop that takes work items through their stages, given what runs one stage's chunks."""

    @inlined
    def run_items(frame: int, threads: int, first: int, last: int, chunks: int) -> None:
        for item in range(first, last):
            start = item * chunks
            for attempt in range(2):
                run_chunks(frame, threads, _REDUCE + attempt, start, chunks)
                if not _task(frame, _FINALIZE + attempt, start, start + 1):
                    break
            run_chunks(frame, threads, _APPLY, start, chunks)

    return run_items


@inlined
def _chunks_serially(frame: int, threads: int, stage: int, first: int, count: int) -> None:
    _task(frame, stage, first, first + count)


_items_serially = _stage_loop(_chunks_serially)


@_compiled_once
def _run(frame: int, stage: int, first: int, last: int) -> None:
    chunks = _read_schedule(frame).chunks
    if stage != _WHOLE or chunks == 0:
        _task(frame, stage, first, last)
    else:
        _items_serially(frame, 1, first, last, chunks)


def work(job: int) -> int:
    """Runs tasks until none is left, then releases its reference to the job."""
    end, grain = _fetch(job + _END), _fetch(job + _GRAIN)
    while True:
        first = _fetch_add(job + _NEXT, grain)
        if first >= end:
            break
        last, frame = min(first + grain, end), _fetch(job + _FRAME)
        _run(frame, _fetch(job + _STAGE), first, last)
        _fetch_add(job + _UNFINISHED, first - last)
    _release(job)
    return 0


@_compiled_once
def _parallel_for(frame: int, threads: int, stage: int, first: int, count: int, grain: int) -> None:
    workers = min(threads, (count + grain - 1) // grain) - 1
    job = _allocate(frame) if workers > 0 else 0
    if job == 0:
        _run(frame, stage, first, first + count)
        return
    # The caller holds two references: `work` releases one, and the other lasts through the wait.
    _initialize(job, frame, stage, first, count, grain, workers + 2)
    for _ in range(workers):
        if not _submit(frame, job):
            _release(job)
    _work(job)
    spins = 0
    while _fetch(job + _UNFINISHED) > 0:
        spins += 1
        if spins > _SPINS:
            _yield(frame)
    _release(job)


@inlined
def _chunks_in_parallel(frame: int, threads: int, stage: int, first: int, count: int) -> None:
    _parallel_for(frame, threads, stage, first, count, 1)


_items_by_chunks = _stage_loop(_chunks_in_parallel)


def handle(frame: int) -> int:
    """XLA's entry point. Returns a null error."""
    if ffi.answer_handshake(frame):
        return 0
    schedule = _read_schedule(frame)
    work_items, chunks = schedule.work_items, schedule.chunks
    threads = min(_pool_size(frame), schedule.most_threads) if schedule.most_threads > 1 else 1
    if work_items >= min(chunks, 4 * threads) or threads == 1:
        # One thread takes a work item through all its stages, so the data stays in its cache.
        _parallel_for(frame, threads, _WHOLE, 0, work_items, schedule.grain)
        if schedule.slab_sum_tasks > 0:
            _parallel_for(frame, threads, _SUM_SLABS, 0, schedule.slab_sum_tasks, 1)
    else:
        _items_by_chunks(frame, threads, 0, work_items, chunks)
    return 0
