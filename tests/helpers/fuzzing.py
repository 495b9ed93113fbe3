"""Random shapes and axes through the kernels, against XLA. For more seeds than the tests take:

JAXNORM_CHECK_BOUNDS=1 python -m tests.helpers.fuzzing 1000
"""

import functools
import sys

import jax
import numpy as np

import jaxnorm
from tests.helpers.support import error, normal, with_gradients

_SIZES = [1, 2, 3, 7, 15, 16, 17, 31, 33, 48, 64, 100, 129, 257, 1030, 4099, 40001]


def _draw(seed):
    random = np.random.default_rng(seed)
    while True:
        shape = tuple(random.choice(_SIZES, random.integers(1, 6)).tolist())
        axes = tuple(axis for axis in range(len(shape)) if random.integers(2))
        if np.prod(shape, dtype=float) <= 500_000 and np.prod([shape[axis] for axis in axes]) >= 15:
            break
    parameter = tuple(size if random.integers(2) else 1 for size in shape)
    x = normal(seed, shape) + np.float32(random.choice([0, 1e3]))
    arrays = {"x": x, "scale": normal(1, parameter), "bias": normal(2, parameter)}
    mask = random.random(shape) > 0.2 if seed % 2 else None
    return arrays, {"reduction_axes": axes, "feature_axes": range(len(shape)), "mask": mask}


def run(seeds):
    """Returns how many of the draws a kernel could serve."""
    served = 0
    for seed in seeds:
        arrays, options = _draw(seed)

        def step(implementation, arrays, dy, options=options):
            function = functools.partial(
                jaxnorm.layer_norm, implementation=implementation, **options
            )
            return with_gradients(function, arrays, dy)

        dy = normal(3, arrays["x"].shape) + 1
        try:
            found = jax.jit(step, static_argnums=0)("numba", arrays, dy)
        except ValueError as refusal:
            assert "alternate too often" in str(refusal)
            continue
        served += 1
        for name, expected in jax.jit(step, static_argnums=0)("xla", arrays, dy).items():
            size = max(np.abs(expected).max(), dy.size / expected.size)
            assert error(found[name], expected, size) < 2e-6, (seed, name, dy.shape, options)
    return served


if __name__ == "__main__":
    print(run(range(int(sys.argv[1]))), "shapes agree")
