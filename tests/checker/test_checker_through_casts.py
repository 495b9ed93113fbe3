"""Rules that cast to float32 inside, as real kernels do, and functions that never repeat."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnorm
from jaxnorm.testing import check_gradients, jacobian_error
from tests.checker.gradient_corpus import with_gradient, with_tangent
from tests.helpers.support import normal

first_order = functools.partial(check_gradients, order=1, modes=("rev",))
LABELS = np.random.default_rng(0).integers(50, size=32, dtype="int32")
VALID = (np.arange(32) < 31).astype("float32")


@functools.cache
def cross_entropy(tokens_in_rule):
    @jax.custom_vjp
    def loss(logits):
        log_p = jax.nn.log_softmax(logits.astype("float32"))
        return -(log_p[np.arange(32), LABELS] * VALID).sum() / 31

    def backward(logits, cotangent):
        p = jax.nn.softmax(logits.astype("float32"))
        gradient = (p - jax.nn.one_hot(LABELS, 50, dtype="float32")) * VALID[:, None]
        return ((cotangent * gradient / tokens_in_rule).astype(logits.dtype),)

    loss.defvjp(lambda logits: (loss(logits), logits), backward)
    return jax.jit(loss)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_cross_entropy_passes(dtype):
    for seed in range(4):
        logits = normal(seed, (32, 50), dtype)
        report = check_gradients(cross_entropy(31), (logits,), modes=("rev",), seed=seed)
        assert (report.verdict, report.reference_dtype) == ("pass", "float64"), report


def test_a_cross_entropy_that_counts_a_padded_token_fails():
    for seed in range(4):
        report = first_order(cross_entropy(32), (normal(seed, (32, 50)),), seed=seed)
        assert report.verdict == "fail", report
        assert "0.96875 times the derivative" in report.worst.cause


def test_a_slightly_wrong_attention_fails_by_a_constant_factor():
    def plain(q, k, v):
        weights = jax.nn.softmax((q @ k.T).astype("float32") / 4)
        return weights.astype(v.dtype) @ v

    def backward(saved, cotangent):
        dq, dk, dv = jax.vjp(plain, *saved)[1](cotangent)
        return dq, 1.008 * dk, dv

    attention = jax.custom_vjp(plain)
    attention.defvjp(lambda *arrays: (plain(*arrays), arrays), backward)
    report = first_order(attention, [normal(seed, (24, 16)) for seed in range(3)])
    assert [check.verdict for check in report.checks] == ["pass", "fail", "pass"]
    assert "1.008 times the derivative throughout" in report.worst.cause


def _dropout(x):
    return jnp.sin(x) * jax.random.uniform(jax.random.key(0), x.shape, "float32")


INSIDE = {
    "scan": lambda x: lax.scan(lambda sum_, row: (jnp.sin(sum_ + row), None), x[0], x)[0],
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "checkpoint": jax.checkpoint(jnp.sin),
    "scatter": lambda x: jnp.zeros(3, "float32").at[np.int32([0, 2, 2, 1])].add(x[:, 0] ** 2),
    "fft": lambda x: abs(jnp.fft.fft(x)),
    "solve": lambda x: jnp.linalg.solve(x[:, :4] + 5 * jnp.eye(4, dtype="float32"), x[:, 4]),
    "random bits": _dropout,
    "our own layer": jaxnorm.layer_norm,
}


@pytest.mark.parametrize("name", INSIDE)
def test_the_reference_is_float64_inside(name):
    report = check_gradients(
        lambda x: INSIDE[name](x.astype("float32")), (normal(0, (4, 6)),), order=1
    )
    assert (report.verdict, report.reference_dtype) == ("pass", "float64"), report


def test_a_callback_keeps_its_float32():
    seen = set()  # The checker would catch an assertion that failed inside the callback.

    def on_host(x):
        seen.add(x.dtype.name)
        return np.sin(x)

    sine = jax.custom_jvp(lambda x: jax.pure_callback(on_host, jax.typeof(x), x))
    sine.defjvps(lambda tangent, _, x: jnp.cos(x) * tangent)
    report = first_order(lambda x: sine(x.astype("float32")), (normal(0, 4),))
    assert (report.verdict, report.reference_dtype) == ("pass", "float32"), report
    assert seen == {"float32"}


def test_a_cast_in_the_rule_of_a_float64_function_is_a_fault(float64):
    f = with_gradient(jnp.sin, lambda gradient: gradient.astype("float32").astype(gradient.dtype))
    report = first_order(f, (normal(0, 4, "float64"),))
    assert report.verdict == "fail"
    assert "rule rounds to float32" in report.worst.cause


def test_jacobian_error_sees_through_a_cast():
    twice = with_tangent(lambda x: 2 * x.astype("float32"), lambda tangent: tangent)
    assert jacobian_error(twice, (normal(0, 4),)) < 1e-11


@pytest.mark.parametrize("reduce", [jnp.sin, jnp.sum], ids=["elements", "sum"])
def test_a_function_that_draws_a_new_mask_is_not_deterministic(reduce):
    random = np.random.default_rng(0)

    def f(x):
        return reduce(x * (random.random(x.shape) < 0.9).astype("float32"))

    report = check_gradients(f, (normal(0, (4, 6)),))
    assert report.verdict == "inconclusive"
    assert "f is not deterministic" in str(report)
