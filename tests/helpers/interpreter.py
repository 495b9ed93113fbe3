"""Runs the Mosaic kernels on a CPU, in JAX's interpreter, with races and bounds checked."""

import concurrent.futures
import contextlib
import functools
import io
import threading

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._dispatch import choice

_kernel = plgpu.kernel
_one_at_a_time = threading.Lock()  # The interpreter has one simulated memory for the process.
_CHECKS = plgpu.InterpretGPUParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    uninitialized_memory="nan",
    inline_mgpu="ignore",  # A barrier among a block's threads, which the interpreter runs as one.
)


def kernel(body, *, out_type, **options):
    """`plgpu.kernel`, behind a callback: the interpreter has effects, and a pass has none."""
    interpreted = jax.jit(_kernel(body, out_type=out_type, interpret=_CHECKS, **options))

    def run(compiled, *operands):
        # Under debug_nans it is for the caller to find a NaN, as it would be on a GPU.
        with (
            _one_at_a_time,
            jax.debug_nans(False),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            results = jax.device_get(compiled(*jax.device_get(operands)))
        # Before JAX 0.12, a race is only printed.
        assert "RACE DETECTED" not in printed.getvalue(), printed.getvalue()
        return results

    def call(*operands):
        spare = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[-1], ()), jax.P())
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=spare) for x in operands]
        # A new thread is outside the caller's trace and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            compiled = pool.submit(lambda: interpreted.lower(*types).compile()).result()
        return jax.pure_callback(functools.partial(run, compiled), out_type, *operands)

    return call


def install(monkeypatch):
    monkeypatch.setattr(choice, "MOSAIC_PLATFORM", "cpu")
    monkeypatch.setattr(plgpu, "kernel", kernel)
