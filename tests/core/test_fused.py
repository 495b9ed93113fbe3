"""Masks, residuals and activations, and what the backward pass keeps."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import (
    BATCH,
    GROUP,
    LAYER,
    MAIN,
    RMS,
    assert_close,
    batch_norm,
    error,
    in_float64,
    normal,
    textbook,
    with_gradients,
)

ACTIVATIONS = [
    "relu",
    "relu6",
    ("leaky_relu", 0.2),
    ("elu", 0.5),
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
]


def _run(function, arrays, dy, **options):
    return jax.jit(functools.partial(with_gradients, functools.partial(function, **options)))(
        arrays, dy
    )


def _expected(layout, arrays, dy, **options):
    return in_float64(functools.partial(_run, layout.reference, **options), arrays, dy)


@pytest.mark.parametrize(
    ("layout", "activation"),
    [(LAYER, each) for each in ACTIVATIONS] + [(BATCH, "relu"), (GROUP, "silu"), (RMS, None)],
    ids=str,
)
def test_residual_and_activation(layout, activation, form):
    arrays = layout.arrays() | {"residual": 2 * normal(4, layout.shape)}
    # Rounding may put an element on either side of a kink, so those take no part in the loss.
    z = in_float64(lambda arrays: layout.reference(**arrays), arrays)
    dy = normal(3, layout.shape) * ((np.abs(z) > 1e-5) & (np.abs(z - 6) > 1e-5))
    found = _run(layout.call, arrays, dy, activation=activation, implementation=form)
    assert_close(found, _expected(layout, arrays, dy, activation=activation))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_at_kinks_and_extremes(activation, implementation):
    z = np.array([[0.0, 6.0, 1e-10, -1e-10, 20, -20, 100, -100, 1e12, -1e12, np.nan]], "float32")
    name, *parameter = activation if isinstance(activation, tuple) else (activation,)

    def fused(residual):
        zeros = jnp.zeros(z.shape[1])
        options = {"residual": residual, "activation": activation, "implementation": implementation}
        return jaxnorm.layer_norm(jnp.ones(z.shape), zeros + 1, zeros, **options)

    found = with_gradients(fused, {"residual": z}, np.ones_like(z))
    plain = functools.partial(
        with_gradients, lambda residual: getattr(jax.nn, name)(residual, *parameter)
    )
    expected = in_float64(plain, {"residual": z}, np.ones_like(z))
    np.testing.assert_allclose(found["y"], expected["y"], rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(found["residual"][0, :-1], expected["residual"][0, :-1], atol=1e-6)


def test_functions_of_jax_nn_are_fused_and_others_applied():
    x = normal(0, (4, 8), "bfloat16")
    named, given = (
        jax.make_jaxpr(lambda x, a=a: jaxnorm.rms_norm(x, activation=a))(x)
        for a in ("gelu", jax.nn.gelu)
    )
    assert str(named) == str(given)
    expected = jnp.sin(jaxnorm.rms_norm(x, dtype="float32")).astype("bfloat16")
    chex.assert_trees_all_equal(jaxnorm.rms_norm(x, activation=jnp.sin), expected, strict=True)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    "dtypes", [("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")]
)
def test_add_then_normalize(name, dtypes, form):
    arrays = LAYER.arrays(dtypes[0]) | {"residual": normal(4, LAYER.shape, dtypes[1])}
    cotangents = tuple(normal(seed, LAYER.shape, dtypes[1]) for seed in (5, 6))
    found = _run(getattr(jaxnorm, f"add_{name}"), arrays, cotangents, implementation=form)
    y, total = found.pop("y")
    np.testing.assert_array_equal(total, arrays["x"].astype(total.dtype) + arrays["residual"])
    layout = LAYER if name == "layer_norm" else RMS
    expected = _expected(layout, LAYER.arrays() | {"x": total}, cotangents[0])
    expected["residual"] = expected["x"] = expected["x"] + cotangents[1].astype("float64")
    for key, value in (found | {"y": y}).items():
        assert_close(value, expected[key], 2**-8 if value.dtype == "bfloat16" else 1e-6)


@pytest.mark.parametrize("layout", MAIN, ids=str)
def test_finite_masked_elements_get_outputs_and_gradients(layout, form):
    arrays, dy, mask = layout.arrays(), normal(3, layout.shape), normal(4, layout.shape) > -0.5
    arrays["x"] += 1e4
    found = _run(layout.call, arrays, dy, mask=mask, implementation=form)
    assert_close(found, _expected(layout, arrays, dy, mask=mask))


@pytest.mark.parametrize("layout", [BATCH, LAYER], ids=str)
def test_a_mask_of_whole_examples_with_garbage_in_the_rest(layout, form):
    arrays, dy = layout.arrays(), normal(3, layout.shape)
    mask = (np.arange(len(dy)) % 2 == 0).reshape(-1, *[1] * (dy.ndim - 1))
    arrays["x"] = np.where(mask, arrays["x"] + 1e4, np.nan)
    found = _run(layout.call, arrays, dy * mask, mask=mask, implementation=form)
    assert not found["x"][1::2].any()
    kept = dataclasses.replace(layout, shape=dy[::2].shape)
    expected = _expected(kept, arrays | {"x": arrays["x"][::2]}, dy[::2])
    assert_close(found | {"x": found["x"][::2], "y": found["y"][::2]}, expected)


@pytest.mark.parametrize("layout", [BATCH, LAYER], ids=str)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_a_half_precision_residual_costs_no_accuracy(layout, activation, form):
    arrays = layout.arrays() | {"residual": normal(4, layout.shape, "bfloat16")}
    z = in_float64(lambda arrays: layout.reference(**arrays), arrays)
    dy = normal(3, layout.shape, "bfloat16") * (np.abs(z) > 1e-5)
    found = _run(
        layout.call, arrays, dy, activation=activation, dtype="bfloat16", implementation=form
    )
    expected = _expected(layout, arrays, dy, activation=activation)
    for name in ("x", "scale", "bias"):
        assert_close(found[name], expected[name])


@pytest.mark.parametrize("layout", MAIN, ids=str)
def test_non_finite_masked_elements_normalize_to_zero(layout, form):
    arrays, dy, mask = layout.arrays(), normal(3, layout.shape), normal(4, layout.shape) > -0.5
    garbage = np.resize(np.array([np.nan, np.inf, -np.inf], "float32"), layout.shape)
    spoiled = arrays | {"x": np.where(mask, arrays["x"], garbage)}
    found = _run(layout.call, spoiled, dy, mask=mask, implementation=form)

    def reference(x, scale, bias):
        return layout.reference(x=x, mask=mask) * mask.astype(x.dtype) * scale + bias

    assert_close(found, in_float64(functools.partial(_run, reference), arrays, dy))


@pytest.mark.parametrize("layout", MAIN, ids=str)
def test_statistics_with_no_member_normalize_to_zero(layout, form):
    arrays, dy, mask = layout.arrays(), normal(3, layout.shape), np.zeros(layout.shape, bool)
    found = _run(layout.call, arrays, dy, mask=mask, implementation=form)
    np.testing.assert_array_equal(found["y"], np.broadcast_to(arrays["bias"], layout.shape))
    assert not found["x"].any()
    assert not found["scale"].any()


# By default, the first goes to XLA and the second to a kernel.
either_size = pytest.mark.parametrize("shape", [(7, 64), (33, 64)], ids=str)


@either_size
@pytest.mark.parametrize("byte", [2, 128, 255])
def test_any_byte_but_zero_is_true_in_a_mask(shape, byte, implementation):
    x, dy, mask = normal(0, shape), normal(1, shape), normal(2, shape) > -1

    @jax.jit
    def run(mask):
        call = functools.partial(batch_norm, mask=mask, implementation=implementation)
        return with_gradients(call, {"x": x}, dy)

    for flags in (mask, np.ones(shape, bool)):
        chex.assert_trees_all_equal(run((flags * byte).astype("uint8").view(bool)), run(flags))


@either_size
@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_a_closed_gate_stops_an_infinite_cotangent(shape, activation, implementation):
    def gradient(norm, x):
        return jax.jit(jax.grad(lambda x: jnp.sqrt(norm(x, activation=activation)).sum()))(x)

    # Clear of the kink, near which the root would magnify rounding.
    x = np.resize(np.array([-1, 1], "float32"), shape[0])[:, None] + normal(0, shape) / 10
    ours = functools.partial(batch_norm, implementation=implementation)
    expected = in_float64(functools.partial(gradient, functools.partial(textbook, axes=0)), x)
    assert np.isfinite(expected).all()
    # The terms of dx cancel, and are of size 1.
    assert error(gradient(ours, x), expected, size=1) <= 1e-6


@either_size
def test_the_gradient_of_a_saturated_tanh(shape, implementation):
    bias = np.resize(np.array([6, -6, 3, 9, -20, 0], "float32"), shape[1])
    arrays = {"x": normal(0, shape), "scale": np.zeros_like(bias), "bias": bias}
    dy = np.ones(shape, "float32")
    found = _run(jaxnorm.layer_norm, arrays, dy, activation="tanh", implementation=implementation)
    slope = np.cosh(bias.astype("float64")) ** -2
    np.testing.assert_allclose(found["bias"], shape[0] * slope, rtol=1e-6)
    xhat = in_float64(functools.partial(textbook, axes=1), arrays["x"])
    assert_close(found["scale"] / slope, xhat.sum(0))


@either_size
@pytest.mark.parametrize("activation", [None, "tanh", "silu", "gelu"])
def test_a_non_finite_masked_residual_counts_as_zero(shape, activation, implementation):
    mask, dy = normal(2, shape) > -1, normal(3, shape)
    garbage = np.resize(np.array([np.nan, np.inf, -np.inf], "float32"), shape)
    clean = {"x": normal(0, shape), "residual": normal(1, shape)}
    spoiled = {name: np.where(mask, array, garbage) for name, array in clean.items()}
    options = {"mask": mask, "activation": activation, "implementation": implementation}

    def reference(x, residual):
        z = jnp.where(mask, textbook(x, axes=1, mask=mask, residual=residual), 0)
        return z if activation is None else getattr(jax.nn, activation)(z)

    expected = in_float64(functools.partial(_run, reference), clean, dy)
    assert_close(_run(jaxnorm.layer_norm, spoiled, dy, **options), expected)


@either_size
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_padding_with_the_lowest_float_gives_a_finite_output(shape, activation, implementation):
    mask, lowest = normal(2, shape) > -1, np.finfo("float32").min
    x, residual = (np.where(mask, 3 * normal(seed, shape), lowest) for seed in (0, 1))
    options = {"mask": mask, "activation": activation, "implementation": implementation}
    arrays = {"x": x, "residual": residual, "scale": np.full(shape[1], 9, "float32")}
    found = _run(jaxnorm.layer_norm, arrays, np.ones(shape, "float32"), **options)
    chex.assert_tree_all_finite(found)
    assert not np.asarray(found["y"])[~mask].any()


@pytest.mark.parametrize("activation", ["tanh", "silu", "gelu"])
def test_padding_puts_no_nan_into_a_gradient_with_no_custom_rule(activation):
    largest, mask = np.finfo("float32").max, np.arange(5) < 2
    x = np.array([-2, 2, np.nan, -largest, largest], "float32")
    arrays = {"x": x, "residual": x, "scale": np.full(5, 9, "float32")}
    options = {"mask": mask, "activation": activation, "implementation": "autodiff"}
    found = _run(jaxnorm.layer_norm, arrays, mask.astype("float32"), **options)
    assert not np.isnan(found.pop("y")).any()
    chex.assert_tree_all_finite(found)


@pytest.mark.parametrize("activation", ["silu", "gelu", "elu"])
def test_padding_with_the_lowest_float_puts_no_nan_into_a_gradient(activation, implementation):
    mask = np.array([[True, True, False]])
    arrays = {
        "x": np.array([[-2, 2, np.finfo("float32").min]], "float32"),
        "scale": np.full(3, 9, "float32"),
    }
    options = {"mask": mask, "activation": activation, "implementation": implementation}
    found = _run(jaxnorm.layer_norm, arrays, mask.astype("float32"), **options)
    chex.assert_tree_all_finite((found["x"], found["scale"]))


def test_masks_put_no_nan_into_higher_derivatives(implementation):
    x = np.array([[1, 2, 4, np.nan], [np.inf, 1, 3e38, 2], [5, 6, 7, 8]], "float32")
    mask = np.array([[1, 1, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]])

    def loss(x, scale):
        y = jaxnorm.layer_norm(
            x, scale, mask=mask, activation="gelu", implementation=implementation
        )
        return jnp.sum(jnp.where(mask > 0, y, 0) ** 2)

    for second in (jax.jacfwd, jax.jacrev):
        chex.assert_tree_all_finite(jax.jit(second(jax.grad(loss, (0, 1)), (0, 1)))(x, jnp.ones(4)))


def _kept_bytes(function, *args):
    saved = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(saved))


@pytest.mark.parametrize("layout", MAIN, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_the_backward_pass_keeps_x_and_little_else(layout, dtype, activation, implementation):
    x, scale, bias = layout.arrays(dtype).values()
    mask = np.ones((*x.shape[:-1], 1), bool)
    call = functools.partial(layout.call, activation=activation, implementation=implementation)
    allowed = 1.05 * x.nbytes + scale.nbytes + bias.nbytes
    assert _kept_bytes(call, x, scale, bias) <= allowed
    assert _kept_bytes(functools.partial(call, dtype="float32"), x, scale, bias) <= allowed
    assert _kept_bytes(functools.partial(call, mask=mask), x, scale, bias) <= allowed + mask.nbytes
    with_residual = _kept_bytes(lambda x, r, *rest: call(x, *rest, residual=r), x, x, scale, bias)
    assert with_residual <= allowed + (x.nbytes if activation else 0)


def test_the_other_functions_keep_as_little():
    x, vector = normal(0, (512, 256), "bfloat16"), np.ones(256, "float32")
    synced = jax.vmap(lambda x: jaxnorm.batch_norm(x, axis_name="i")[0], axis_name="i")
    for function, args in [
        (jaxnorm.add_layer_norm, (x, x)),
        (jaxnorm.l2_normalize, (x,)),
        (functools.partial(jaxnorm.moments, axes=0), (x,)),
        (jaxnorm.batch_norm_inference, (x, vector, vector, vector, vector)),
        (jaxnorm.normalize, (x, vector, vector)),
        (synced, (normal(0, (2, 1024, 16), "bfloat16"),)),
    ]:
        assert _kept_bytes(function, *args) <= 1.05 * args[0].nbytes, function
