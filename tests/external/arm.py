"""A few CPU kernels' values and gradients on Arm, against float64. `.ci/arm` runs this."""

import functools
import platform

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm

# One case for each kind of loop, with widths that end in a partial vector.
CASES = [
    ("layer_norm", (37, 77), -1, "float32", None, 1e4, 2e-6),
    ("batch_norm", (4100, 72), 0, "bfloat16", "silu", 30, 2**-7),
]


def reference(x, scale, bias, dy, axis, activation):
    """y and the three gradients, in NumPy."""
    rstd = (x.var(axis, keepdims=True) + 1e-5) ** -0.5
    xhat = (x - x.mean(axis, keepdims=True)) * rstd
    y, dz = xhat * scale + bias, dy
    if activation:
        gate = 1 / (1 + np.exp(-y))
        y, dz = y * gate, dy * gate * (1 + y * (1 - gate))
    g = dz * scale
    dx = rstd * (g - g.mean(axis, keepdims=True) - xhat * (g * xhat).mean(axis, keepdims=True))
    return y, dx, (dz * xhat).sum(0), dz.sum(0)


def with_gradients(layer, activation, x, scale, bias, dy):
    def forward(*operands):
        options = {"epsilon": 1e-5, "activation": activation, "implementation": "numba"}
        return jax.tree.leaves(getattr(jaxnorm, layer)(*operands, **options))[0]

    y, pull_back = jax.vjp(forward, x, scale, bias)
    return y, *pull_back(dy)


def main():
    assert platform.machine() in ("aarch64", "arm64"), platform.machine()
    normal = np.random.default_rng(0).standard_normal
    for layer, shape, axis, dtype, activation, mean, tolerance in CASES:
        drawn = normal(shape) + mean, normal(shape[1]), normal(shape[1]), normal(shape)
        arrays = [array.astype(jnp.dtype(dtype)) for array in drawn]
        found = jax.jit(functools.partial(with_gradients, layer, activation))(*arrays)
        expected = reference(*(array.astype(float) for array in arrays), axis, activation)
        errors = [
            abs(np.asarray(ours, float) - exact).max() / abs(exact).max()
            for ours, exact in zip(found, expected, strict=True)
        ]
        print(f"{layer} in {dtype} on {platform.machine()}: error {np.max(errors):.1e}", flush=True)
        assert np.max(errors) <= tolerance, errors


if __name__ == "__main__":
    main()
