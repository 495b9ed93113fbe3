"""What a process pays for its first forward and backward call, with and without cached kernels."""

import os
import subprocess
import sys
import tempfile

from benchmarks import timing

_PROGRAM = """
import sys, time, jax, jaxnorm
x, scale = jax.block_until_ready((jax.numpy.ones((2048, 256)), jax.numpy.ones(256)))
loss = lambda *args: jaxnorm.batch_norm(*args, implementation=sys.argv[1])[0].var()
start = time.perf_counter()
jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1, 2)))(x, scale, scale))
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    timing.header("First call", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        for label, name in [
            ("XLA", "xla"),
            ("Kernels, empty cache", "numba"),
            ("Kernels, second process", "numba"),
        ]:
            environment = os.environ | {"JAXNORM_CACHE_DIR": folder}
            printed = subprocess.check_output(
                [sys.executable, "-c", _PROGRAM, name], env=environment
            )
            timing.row([label, f"{float(printed):.2f}"])
