"""Checks of normalization layers that fixed steps and fixed tolerances get wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm.testing import assert_gradients, check_gradients, jacobian_error
from tests.checker.gradient_corpus import GROUP_NORMS, Case, keep, with_gradient, with_tangent


def uniform(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.uniform(size=shape), dtype) for shape in shapes]


def near_a_pole():
    values = 0.12736036, 0.69158065, 9.69635032e-4, 0.5221543, 0.5
    arrays = uniform(*[(5, 5, 5)] * 5)
    return [array.at[1, 2, 3].set(value) for array, value in zip(arrays, values, strict=True)]


def test_normalize_passes_with_a_small_std():
    assert_gradients(jaxnorm.normalize, near_a_pole())


def test_reference_is_accurate_at_a_small_std():
    def wrong(x, mean, std, scale, bias):
        return jaxnorm.normalize(x, mean, with_tangent(keep, lambda t: t / 2)(std), scale, bias)

    worst = check_gradients(wrong, near_a_pole(), modes=("rev",)).worst
    assert worst.argument == "std"
    assert (worst.index, round(worst.numeric)) == ((1, 2, 3), 313_351)


@pytest.mark.parametrize("dtype", GROUP_NORMS)
def test_group_norm_passes_on_every_seed(dtype):
    case = GROUP_NORMS[dtype]
    for seed in [*range(10), 54, 88, 106]:  # On the last three, cancellation makes a staircase.
        assert_gradients(case.f, case.arguments(dtype, seed), seed=seed)


_INFERENCE = functools.partial(jaxnorm.batch_norm_inference, epsilon=1e-3)
_JACOBIANS = {
    **{
        f"inference {name}": (_INFERENCE, [(3, 5, 4, 5), *[(5,)] * 4], argnum)
        for argnum, name in enumerate(["x", "mean", "var", "scale", "bias"])
    },
    "moments": (lambda x: jaxnorm.moments(x, (0, 1, 2))[:2], [(3, 5, 4, 2)], 0),
    **{
        f"l2 axis {axis}": (functools.partial(jaxnorm.l2_normalize, axis=axis), [(20, 7, 3)], 0)
        for axis in range(3)
    },
}


@pytest.mark.parametrize(("f", "shapes", "argnum"), _JACOBIANS.values(), ids=_JACOBIANS)
def test_float64_jacobian(f, shapes, argnum, float64):
    assert jacobian_error(f, uniform(*shapes, dtype="float64"), argnum) < 1e-11


@pytest.mark.parametrize(
    ("dtype", "mean", "order"), [("float16", 0, 1), ("bfloat16", 0, 2), ("float32", 10, 1)]
)
def test_layer_norm_passes(dtype, mean, order):
    case = Case(jax.jit(jaxnorm.layer_norm), ((4, 16),), lambda samples: samples + mean)
    for seed in range(20):
        assert_gradients(case.f, case.arguments(dtype, seed), order=order, seed=seed)


def test_zero_rule_fails_on_tiny_outputs():
    f = with_gradient(lambda x: 1e-5 * jaxnorm.layer_norm(x), jnp.zeros_like)
    case = Case(jax.jit(f))
    for seed in range(20):
        report = check_gradients(case.f, case.arguments("float32", seed), modes=("rev",), seed=seed)
        assert report.verdict == "fail"
        assert "gives zero" in report.worst.cause


def test_sum_of_batch_norm_shows_nothing():
    def total(x, bias):
        return jaxnorm.batch_norm(x, bias=bias)[0].sum()

    report = check_gradients(total, uniform((8, 3), (3,)), order=1, modes=("rev",))
    assert {c.argument: c.verdict for c in report.checks} == {"x": "inconclusive", "bias": "pass"}
    assert "is zero" in report.worst.cause
