"""Functions whose derivatives are known to be right, and functions with a planted fault."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import linear_call

import jaxnorm

DTYPES = ("float64", "float32", "float16", "bfloat16")
LABELS = np.array([2, 0, 5, 2], np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, the shapes of its arguments, and a map from normal samples to its domain."""

    f: Callable
    shapes: tuple[tuple[int, ...], ...] = ((4, 6),)
    domain: Callable = lambda samples: samples
    modes: tuple[str, ...] = ("fwd", "rev")

    def arguments(self, dtype, seed=0):
        random = np.random.default_rng(seed)
        return tuple(jnp.asarray(self.domain(random.normal(size=s)), dtype) for s in self.shapes)


def keep(x):
    return x


# Each takes a `hook` on one of its terms, where a stop_gradient drops that term of the derivative.
def layer_norm(x, hook=keep):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(hook(jnp.mean(centred**2, -1, keepdims=True)) + 1e-5)


def batch_norm(x, hook=keep):
    return (x - hook(x.mean(0, keepdims=True))) * lax.rsqrt(x.var(0, keepdims=True) + 1e-5)


def rms_norm(x, hook=keep):
    return x * lax.rsqrt(hook(jnp.mean(x**2, -1, keepdims=True)) + 1e-5)


def softmax(x, hook=keep):
    return jnp.exp(x) / hook(jnp.exp(x).sum(-1, keepdims=True))


def silu(x, hook=keep):
    return x * hook(jax.nn.sigmoid(x))


def attention(x, hook=keep):
    return jax.nn.softmax(x @ hook(x).T / 4) @ x


def entropy(x, hook=keep):
    return -jnp.sum(hook(jax.nn.softmax(x)) * jax.nn.log_softmax(x))


def with_tangent(f, change):
    """f with a forward rule whose tangent first goes through `change`. JAX transposes it."""
    wrapped = jax.custom_jvp(lambda x: f(x))
    wrapped.defjvp(lambda x, tangent: jax.jvp(f, x, (change(*tangent),)))
    return wrapped


def with_gradient(f, change):
    """f with only a reverse rule, whose result goes through `change`."""
    wrapped = jax.custom_vjp(lambda x: f(x))
    wrapped.defvjp(lambda x: (f(x), x), lambda x, g: (change(*jax.vjp(f, x)[1](g)),))
    return wrapped


def with_curvature(f, factor):
    """f with the right first derivative, and `factor` times the right second one."""
    wrapped = jax.custom_jvp(lambda x: f(x))
    skew = with_tangent(keep, lambda tangent: factor * tangent)
    wrapped.defjvp(lambda x, tangent: (f(*x), jax.jvp(f, (skew(*x),), tangent)[1]))
    return wrapped


def with_modes(f, forward, reverse):
    """f with each mode scaled by its own factor."""
    return with_tangent(
        f,
        lambda tangent: linear_call(
            lambda _, t: forward * t, lambda _, t: reverse * t, (), tangent
        ),
    )


def one_entry(gradient):
    return gradient.at[1, 3].set(gradient[1, 4])


def pool(x, initial, operation):
    return lax.reduce_window(x, initial, operation, (2, 2), (2, 2), "VALID")


def without_ties(samples):
    """Max pooling has a kink at a tie, and rounding random numbers to half precision makes some."""
    return samples.argsort(axis=None).reshape(samples.shape) / 8 - 1.3


def positive(samples):
    return np.exp(2 * samples) / 10


def recurrent(weights, x):
    return lax.scan(lambda state, row: (jnp.tanh(state @ weights / 3 + row), None), x[0], x)[0]


_IMAGE_AND_KERNEL = ((1, 5, 5, 2), (3, 3, 2, 3))
_FORMAT = ("NHWC", "HWIO", "NHWC")

ORDINARY = {
    "convolution": Case(
        lambda x, k: lax.conv_general_dilated(x, k, (1, 1), "SAME", dimension_numbers=_FORMAT),
        _IMAGE_AND_KERNEL,
    ),
    "transposed convolution": Case(
        lambda x, kernel: lax.conv_transpose(x, kernel, (2, 2), "SAME"), _IMAGE_AND_KERNEL
    ),
    "max pooling": Case(lambda x: pool(x, -np.inf, lax.max), domain=without_ties),
    "average pooling": Case(lambda x: pool(x, 0.0, lax.add) / 4),
    "matmul": Case(jnp.matmul, ((4, 6), (6, 3))),
    "bias add": Case(lambda x, bias: x + bias[None], ((4, 6), (6,))),
    "embedding lookup": Case(lambda table: table[LABELS], ((6, 4),)),
    "softmax": Case(jax.nn.softmax),
    "softmax cross-entropy": Case(lambda x: -jax.nn.log_softmax(x)[np.arange(4), LABELS]),
    "sigmoid cross-entropy": Case(
        lambda x, target: -target * jax.nn.log_sigmoid(x) - (1 - target) * jax.nn.log_sigmoid(-x),
        ((4, 6), (4, 6)),
    ),
    "relu": Case(jax.nn.relu),
    "softplus": Case(jax.nn.softplus),
    "tile": Case(lambda x: jnp.tile(x, (2, 3))),
    "stack": Case(lambda x, y: jnp.stack([x, y]), ((4, 6), (4, 6))),
    "reshape": Case(lambda x: x.reshape(3, 8)),
    "cast": Case(lambda x: x.astype(jnp.float16)),
    "nearest-neighbour resize": Case(lambda x: jax.image.resize(x, (8, 9), "nearest")),
}

BASES = (layer_norm, batch_norm, rms_norm, softmax, silu, attention, entropy)

RIGHT = ORDINARY | {
    **{f"plain {base.__name__}": Case(base) for base in BASES},
    "layer norm at mean 10": Case(layer_norm, domain=lambda samples: samples + 10),
    "layer norm in float32 inside": Case(lambda x: layer_norm(x.astype("float32")).astype(x.dtype)),
    "one-pass variance": Case(lambda x: jnp.mean(x**2, -1) - x.mean(-1) ** 2),
    "mean and variance": Case(lambda x: (x.mean(0), x.var(0))),
    "outputs near 1e-3": Case(lambda x: 1e-3 * jnp.sin(x)),
    "logarithm near its pole": Case(jnp.log, domain=positive),
    "fast oscillation": Case(lambda x: jnp.sin(16 * x)),
    "saturated tanh": Case(jnp.tanh, domain=lambda samples: 4 * samples),
    "gelu": Case(jax.nn.gelu),
    "sort": Case(jnp.sort, domain=without_ties),
    "relu network": Case(lambda x, a, b: jax.nn.relu(x @ a) @ b, ((4, 6), (6, 16), (16, 2))),
    "recurrent scan": Case(recurrent, ((6, 6), (4, 6))),
    "custom forward rule": Case(with_tangent(rms_norm, keep)),
    "custom reverse rule": Case(with_gradient(layer_norm, keep), modes=("rev",)),
    "custom second order": Case(with_curvature(silu, 1.0)),
}

_FAULTS = {
    "dropped term": lambda f: Case(functools.partial(f, hook=lax.stop_gradient)),
    "1% error": lambda f: Case(with_tangent(f, lambda tangent: 1.01 * tangent)),
    "one wrong entry": lambda f: Case(with_gradient(f, one_entry), modes=("rev",)),
    "wrong second order": lambda f: Case(with_curvature(f, 1.1)),
    "wrong forward mode": lambda f: Case(with_modes(f, forward=0.9, reverse=1.0)),
    "wrong reverse mode": lambda f: Case(with_modes(f, forward=1.0, reverse=0.9)),
}

FAULTY = {
    **{f"{kind} in {f.__name__}": plant(f) for kind, plant in _FAULTS.items() for f in BASES},
    "zero rule with outputs near 1e-5": Case(
        with_gradient(lambda x: 1e-5 * jnp.sin(x), jnp.zeros_like), modes=("rev",)
    ),
    "NaN from a hidden branch": Case(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)),
}


# Right, and hard to check: with two values a group the output is nearly a sign function, and its
# derivative is the small difference of large terms. Jitted, so that seeds share the compilation.
_group_norm = jax.jit(functools.partial(jaxnorm.group_norm, num_groups=4, feature_axis=1))
GROUP_NORMS = {"float32": Case(_group_norm, ((3, 8),)), "float16": Case(_group_norm, ((5, 4, 7),))}
