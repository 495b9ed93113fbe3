"""What the checker can explain, and what it must not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_derivatives import SymbolicZero

from jaxnorm.testing import check_gradients
from tests.checker.gradient_corpus import keep, with_gradient, with_tangent

X = np.array([0.3, -1.2, 0.7, 2.1], np.float32)


def first_order(f, *args, mode="rev"):
    return check_gradients(f, args, order=1, modes=(mode,))


def scaled(factor):
    return with_tangent(jnp.sin, lambda tangent: factor * tangent)


def opaque_half_sine(x):
    def on_host(x):
        return np.sin(x.astype(np.float16)).astype(x.dtype)

    f = jax.custom_jvp(lambda x: jax.pure_callback(on_host, jax.typeof(x), x))
    f.defjvps(lambda tangent, _, x: jnp.cos(x) * tangent)
    return f(x)


@pytest.mark.parametrize(
    ("f", "x", "words"),
    [
        (jax.nn.relu, [1.0, 0.0], "kink"),
        (jnp.max, [2.0, 2.0], "kink"),
        (jnp.sqrt, [1.0, 0.0], "pole"),
        (jnp.cbrt, [1.0, 0.0], "pole"),
        (jnp.sign, [1.0, 0.0], "jump"),
        (jnp.reciprocal, [1.0, 1.0, 1e-13], "pole"),
        (jnp.tanh, [10.0], "saturates"),
        (lambda x: (x.astype("bfloat16") + 50).astype(x.dtype), [0.3], "as far as bfloat16"),
        (lambda x: jnp.sin(x.astype("bfloat16")) + 2, [0.3, 0.6], "rounds to bfloat16"),
        (opaque_half_sine, [0.3, 0.6], "round internally"),
    ],
)
def test_inconclusive_and_says_why(f, x, words):
    report = first_order(f, jnp.array(x))
    assert report.verdict == "inconclusive"
    assert words in report.worst.cause


@pytest.mark.parametrize(
    ("f", "x"),
    [
        pytest.param(jnp.abs, [1e-9, -1.0], id="near a kink"),
        pytest.param(lambda x: 1 / (x - 1), [1.0001, 3.0], id="near a pole"),
        pytest.param(lambda x: (x - 1) * jnp.exp(-1e6 * (x - 1) ** 2), [1.0], id="narrow bump"),
        pytest.param(lambda x: jnp.sin(x) + 1, [1e-20, 3e-20], id="tiny input"),
        pytest.param(jnp.log, [1e-20, 3e-20], id="tiny scale"),
        pytest.param(lambda x: jax.nn.log_softmax(x)[0], [12.0, 0.3], id="confident softmax"),
        pytest.param(lambda x: jax.lax.reduce_precision(x, 5, 10), X, id="reduced precision"),
        pytest.param(lambda x: jnp.where(jnp.isnan(x), 0, x), [1.0, np.nan], id="masked NaN"),
        pytest.param(lambda x: (jnp.sin(x), jnp.ones(2)), X, id="constant output"),
    ],
)
def test_passes(f, x):
    report = first_order(f, jnp.array(x))
    assert report.verdict == "pass", report


def test_kink_does_not_hide_a_fault_elsewhere():
    wrong = with_tangent(jax.nn.relu, lambda tangent: 2 * tangent)
    worst = first_order(wrong, jnp.array([0.0, 1.0])).worst
    assert (worst.verdict, worst.index) == ("fail", (1,))


def test_rule_is_held_to_its_dtype():
    assert first_order(scaled(1.0001), X).verdict == "fail"
    assert first_order(scaled(1.0001), X.astype(np.float16)).verdict == "pass"


def test_float64_rule_is_held_to_float64(float64):
    assert first_order(scaled(1 + 1e-8), X.astype(np.float64)).verdict == "fail"


@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_fault_only_in_the_users_dtype(mode):
    f = with_tangent(jnp.sin, lambda t: t if t.dtype == jnp.float64 else 1.001 * t)
    report = first_order(f, X, mode=mode)
    assert report.verdict == "fail"
    assert "right in float64" in report.worst.cause


def test_rule_that_rounds_more_than_its_function():
    f = with_gradient(jnp.sin, lambda gradient: gradient.astype("bfloat16").astype(gradient.dtype))
    assert "rule rounds to bfloat16" in first_order(f, X).worst.cause


def test_half_precision_mask_does_not_loosen_the_check():
    report = first_order(lambda x: scaled(1.001)(x) * (x > 0).astype("bfloat16").astype(x.dtype), X)
    assert (report.verdict, report.dtype) == ("fail", "float32")


def test_float16_overflow_is_not_blamed_on_the_rule():
    report = first_order(jnp.reciprocal, jnp.array([1e-3], "float16"))
    assert report.verdict == "inconclusive"
    assert "overflow" in report.worst.cause


def test_one_wrong_entry_among_many_in_bfloat16():
    f = with_gradient(lambda x: jnp.sum(x * x), lambda gradient: gradient.at[12_345].multiply(1.1))
    worst = first_order(f, jnp.linspace(1, 2, 20_000).astype("bfloat16")).worst
    assert (worst.verdict, worst.index) == ("fail", (12_345,))


def test_large_leaf_does_not_hide_a_small_one():
    def f(params):
        return 1e4 * params["large"] + scaled(1.01)(params["small"])

    report = first_order(f, {"large": X, "small": X})
    assert [c.argument for c in report.checks if c.verdict == "fail"] == ["params['small']"]


def test_bias_that_a_norm_cancels_does_not_spoil_its_model():
    def model(params):
        y = params["x"] + params["bias"][None]
        return y - y.mean(0, keepdims=True)

    x = np.random.default_rng(0).normal(size=(144, 4)).astype(np.float32)
    f, params = jax.jit(model), {"x": x, "bias": np.zeros(4, np.float32)}
    for seed in range(10):
        assert check_gradients(f, (params,), order=1, seed=seed).verdict == "pass"


def test_each_output_is_checked_with_the_other_cotangent_absent():
    f = jax.custom_vjp(lambda x: (2 * x, 3 * x))

    def backward(_, cotangents):
        first, second = cotangents
        if isinstance(first, SymbolicZero):
            return (second,)
        return (2 * first + (0 if isinstance(second, SymbolicZero) else 3 * second),)

    f.defvjp(lambda x: (f(x.value), None), backward, symbolic_zeros=True)
    verdicts = {check.output: check.verdict for check in first_order(f, X).checks}
    assert verdicts == {"output[0]": "pass", "output[1]": "fail"}


def test_rule_that_changes_the_value():
    f = jax.custom_vjp(keep)
    f.defvjp(lambda x: (x + 1, None), lambda _, cotangent: (cotangent,))
    worst = first_order(f, X).worst
    assert (worst.verdict, worst.order) == ("fail", 0)


def test_third_order():
    def with_derivative(f, derivative):
        wrapped = jax.custom_jvp(lambda x: f(x))
        wrapped.defjvps(lambda tangent, _, x: derivative(x) * tangent)
        return wrapped

    f = with_derivative(jnp.sin, with_derivative(jnp.cos, lambda x: -scaled(2.0)(x)))
    worst = check_gradients(f, (X,), order=3, modes=("fwd",)).worst
    assert (worst.verdict, worst.order) == ("fail", 3)
