"""Norms written in random ways are all found, and what only resembles one keeps its meaning.

For more seeds than the tests take: python -m tests.tools.test_fuse_spellings 1000
"""

import dataclasses
import math
import random
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxnorm
from jaxnorm._common.graph import Graph
from tests.helpers.support import assert_close, normal

SHAPE = (4, 3, 4, 6)
EPSILON = 0.01
# The view of x, the reduced axes of that view, and the shape of the parameters.
KINDS = {
    "batch": (SHAPE, (0, 1, 2), (6,)),
    "batch, channels first": (SHAPE, (0, 2, 3), (3, 1, 1)),
    "layer": (SHAPE, (3,), (6,)),
    "layer, flattened": ((12, 24), (1,), (4, 6)),
    "instance": (SHAPE, (1, 2), (6,)),
    "group": ((4, 12, 2, 3), (1, 3), (6,)),
    "group, channels first": ((4, 3, 24), (2,), (3, 1, 1)),
}
FAULTS = (
    "epsilon outside the root",
    "epsilon as a floor",
    "stopped mean",
    "stopped variance",
    "stopped mean in the variance",
    "mean over other axes",
    "variance over other axes",
    "variance of another array",
    "half the mean",
    "uncentred variance",
    "uncentred numerator",
    "absolute deviation",
    "wrong power",
    "statistics in the wrong order",
    "running average",
    "rule of its own",
    "clipped deviation",
    "clamp the wrong way",
)


@jax.custom_jvp
def _root_with_a_rule(value):
    return lax.rsqrt(value)


_root_with_a_rule.defjvp(lambda primals, tangents: (_root_with_a_rule(*primals), -tangents[0]))


@dataclasses.dataclass
class Writer:
    """Writes one norm, with one fault if asked to. The same seed gives the same spelling."""

    seed: int
    fault: str | None = None

    def pick(self, *ways):
        return self.random.choice(ways)()

    def mean(self, v, axes):
        count = math.prod(v.shape[axis] for axis in axes)
        return self.pick(
            lambda: v.mean(axes, keepdims=True),
            lambda: jnp.expand_dims(v.mean(axes), axes),
            lambda: v.sum(axes, keepdims=True) / count,
            lambda: v.sum(axes, keepdims=True) * (1 / count),
            lambda: (v / count).sum(axes, keepdims=True),
            lambda: v.mean(axes[0], keepdims=True).mean(axes[1:], keepdims=True),
        )

    def square(self, v):
        return self.pick(
            lambda: v * v, lambda: v**2, lambda: v**2.0, lambda: jnp.square(v), lambda: abs(v) ** 2
        )

    def dot(self, v, axes):
        """The mean square, from a product of v with itself."""
        every = [*range(v.ndim)]
        total = jnp.einsum(v, every, v, every, [axis for axis in every if axis not in axes])
        return jnp.expand_dims(total, axes) / (v.size // total.size)

    def variance(self, v, mean, axes):
        def one_pass():
            return self.mean(self.square(v), axes) - self.square(mean)

        return self.pick(
            one_pass,
            lambda: jnp.maximum(0.0, one_pass()),
            lambda: jax.nn.relu(one_pass()),
            lambda: jnp.where((raw := one_pass()) < 0, 0, raw),
            lambda: jnp.where((raw := one_pass()) > 0, raw, 0),
            lambda: self.dot(v - mean, axes),
            lambda: self.mean(self.square(v - mean), axes),
            lambda: self.mean(self.square(mean - v), axes),
            lambda: self.mean(v * (v - mean), axes),
            lambda: v.var(axes, keepdims=True),
            lambda: v.var(axes, keepdims=True, ddof=1),
            lambda: v.std(axes, keepdims=True) ** 2,
        )

    def inverse_root(self, variance):
        match self.fault:
            case "epsilon outside the root":
                return 1 / (jnp.sqrt(variance) + EPSILON)
            case "epsilon as a floor":
                return lax.rsqrt(jnp.maximum(variance, 0.9))
            case "wrong power":
                return (variance + EPSILON) ** self.random.choice([-1, -0.51, 0.5])
            case "rule of its own":
                return _root_with_a_rule(variance + EPSILON)
        total = self.pick(lambda: variance + EPSILON, lambda: jnp.float32(EPSILON) + variance)
        return self.pick(
            lambda: lax.rsqrt(total),
            lambda: 1 / jnp.sqrt(total),
            lambda: total**-0.5,
            lambda: jnp.reciprocal(total**0.5),
            lambda: jnp.sqrt(1 / total),
            lambda: jnp.sqrt(total) / total,
            lambda: jnp.exp(-0.5 * jnp.log(total)),
        )

    def statistics(self, v, axes):
        """The mean to subtract, if any, and the variance."""
        others, mean = (axes[1:] or (0,)), self.mean(v, axes)
        if self.fault is None and self.random.random() < 0.25:
            return 0.0, self.mean(self.square(v), axes)
        variance = self.variance(v, mean, axes)
        faults = {
            "stopped mean": lambda: (lax.stop_gradient(mean), variance),
            "stopped variance": lambda: (mean, lax.stop_gradient(variance)),
            "stopped mean in the variance": lambda: (
                mean,
                self.mean(self.square(v - lax.stop_gradient(mean)), axes),
            ),
            "mean over other axes": lambda: (self.mean(v, others), variance),
            "variance over other axes": lambda: (mean, v.var(others, keepdims=True)),
            "variance of another array": lambda: (mean, (v + jnp.sin(v)).var(axes, keepdims=True)),
            "half the mean": lambda: (mean / 2, variance),
            "uncentred variance": lambda: (mean, self.mean(self.square(v), axes)),
            "uncentred numerator": lambda: (0.0, variance),
            "absolute deviation": lambda: (mean, self.mean(abs(v - mean), axes)),
            "statistics in the wrong order": lambda: (
                mean,
                variance.reshape(3 if variance.size == 3 else 2, -1).T.reshape(variance.shape),
            ),
            "running average": lambda: (0.1 * mean + 0.2, 0.1 * variance + 0.9),
            "clamp the wrong way": lambda: (mean, jnp.where(variance > 0, 0, variance)),
            "clipped deviation": lambda: (mean, self.mean(jnp.minimum(v - mean, 1) ** 2, axes)),
        }
        return faults.get(self.fault, lambda: (mean, variance))()

    def __call__(self, x, weight, bias, residual):
        self.random = random.Random(self.seed)
        view, axes, features = KINDS[self.random.choice(sorted(KINDS))]
        weight, bias = (p[: math.prod(features)].reshape(features) for p in (weight, bias))
        scale = self.pick(lambda: weight, lambda: 1 + weight, lambda: jnp.exp(weight), lambda: 2.0)
        bias = self.pick(lambda: bias, lambda: 0.0)
        x = self.pick(lambda: x, lambda: x + residual)
        v = x.astype(jnp.promote_types(x.dtype, "float32")).reshape(view)
        order = self.pick(lambda: range(v.ndim), lambda: self.random.sample(range(v.ndim), v.ndim))
        order = [*order]
        v, axes = v.transpose(order), tuple(sorted(map(order.index, axes)))
        mean, variance = self.statistics(v, axes)
        factor = self.inverse_root(variance)

        def back(value):
            value = jnp.broadcast_to(value, v.shape)
            return value.transpose([*map(order.index, range(v.ndim))]).reshape(SHAPE)

        y = self.pick(
            lambda: back((v - mean) * factor) * scale + bias,
            lambda: bias + scale * back((v - mean) / (1 / factor)).astype(x.dtype),
            lambda: (x - back(mean)) * (back(factor) * scale) + bias,
            lambda: x * (gain := back(factor) * scale) + (bias - back(mean) * gain),
            lambda: back(v * factor - mean * factor) * scale + bias,
        )
        y = self.pick(lambda: y, lambda: y.astype(x.dtype), lambda: y + residual)
        y = self.pick(lambda: y, lambda: jax.nn.relu(y), lambda: y * jnp.tanh(y))
        return self.pick(lambda: (y,), lambda: (y, mean, variance))


def _arguments(dtype):
    shapes = SHAPE, (24,), (24,), SHAPE
    return [jnp.asarray(normal(seed, shape, dtype) + 0.5) for seed, shape in enumerate(shapes)]


def _fused(function):
    def quietly(*arguments):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fuse: no norm")
            return jaxnorm.fuse(function, implementation="autodiff")(*arguments)

    return quietly


def _roots(function, arguments):
    """How many calls of ours the function makes, and how many roots of its own it takes."""
    jaxpr = jax.make_jaxpr(function)(*arguments)
    steps = Graph(jaxpr, lambda e: e.primitive.name == "jit" and not _is_ours(e)).steps
    names = [step.equation.primitive.name for step in steps]
    return sum(_is_ours(step.equation) for step in steps), sum(map(names.count, ("rsqrt", "sqrt")))


def _is_ours(equation):
    return equation.params.get("name") == "_normalization"


def _agree(writer, second_order=True):
    """In float64, in values, gradients and perhaps a product with the Hessian."""

    def derivatives(function, *arguments):
        def loss(*arguments):
            results = function(*arguments)
            return sum(jnp.sin(result).sum() for result in results), results

        gradient = jax.grad(loss, range(4), has_aux=True)
        if not second_order:
            return gradient(*arguments)
        return jax.jvp(gradient, arguments, tuple(map(jnp.cos, arguments)))

    with jax.enable_x64():
        both = jax.jit(lambda *a: [derivatives(f, *a) for f in (_fused(writer), writer)])
        found, expected = both(*_arguments("float64"))
    # Adding 1 sets a floor for the gradients that are 0 in exact arithmetic.
    assert_close(*jax.tree.map(lambda array: jax.device_get(array) + 1, (found, expected)), 1e-11)


def _is_found(seed):
    writer, arguments = Writer(seed), _arguments(("float32", "bfloat16")[seed % 2])
    assert _roots(_fused(writer), arguments) == (1, 0), seed
    assert jax.eval_shape(_fused(writer), *arguments) == jax.eval_shape(writer, *arguments), seed


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_every_spelling_is_found(first, lenient):
    for seed in range(first, first + 20):
        _is_found(seed)


@pytest.mark.parametrize("seed", range(4))
def test_a_spelling_keeps_its_values_and_derivatives(seed, lenient, unoptimized, on_cpu):
    _agree(Writer(seed))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_near_miss_keeps_its_values_and_derivatives(fault, lenient, unoptimized, on_cpu):
    # That fault alone has a norm's gradient, and shows only in the second derivative.
    _agree(Writer(FAULTS.index(fault), fault), fault == "stopped mean in the variance")


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    for each in range(count := int(sys.argv[1])):
        _is_found(each)
        _agree(Writer(each))
        _agree(Writer(each, FAULTS[each % len(FAULTS)]))
    print(count, "spellings are found and agree, and so do as many near misses")
