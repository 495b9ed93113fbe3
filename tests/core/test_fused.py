"""Masks, residuals and activations, and what the backward pass keeps."""

import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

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


def test_a_function_of_jax_nn_is_the_same_as_its_name():
    x = normal(0, (4, 8), "bfloat16")
    spellings = "gelu", jax.nn.gelu, lambda z: jax.nn.gelu(z, approximate=True)
    jaxprs = (
        jax.make_jaxpr(functools.partial(jaxnorm.rms_norm, activation=a))(x) for a in spellings
    )
    assert len(set(map(str, jaxprs))) == 1


def _every_other_operation(z):
    size = jnp.abs(z) + 0.5
    bent = jnp.where((z < -1) | ((z >= 1) & (z <= 2)), jax.lax.erf(z / 3), -jnp.log(size))
    steps = jnp.where(z == 0, 1.0, 2.0) * (z > 0).astype(z.dtype) + jax.lax.stop_gradient(z)
    return bent + steps + jnp.sqrt(size) * jax.lax.rsqrt(size + 1) + jnp.clip(z, -1, 1) / size**2


IN_KERNELS = {
    "hard_swish": jax.nn.hard_swish,
    "mish": jax.nn.mish,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "squared_relu": lambda z: jax.nn.relu(z) ** 2,
    "selu": jax.nn.selu,
    "every_other_operation": _every_other_operation,
}
RECOMPUTED = {"snake": lambda z: z + jnp.sin(z) ** 2, "staircase": lambda z: z * jnp.floor(z)}


def _activated(activation, implementation, residual):
    """The activation of the residual, as a pass computes it: constant data normalizes to 0."""
    options = {"residual": residual, "activation": activation, "implementation": implementation}
    return jaxnorm.layer_norm(jnp.ones_like(residual), **options)


@pytest.mark.parametrize("name", IN_KERNELS)
def test_any_function_runs_in_the_kernels(name, implementation):
    function = IN_KERNELS[name]
    kinks = [0, 1, -1, 2, 3, -3, 1e-10, -1e-10, 20, -20, 100, -100, 1e12, -1e12]
    z = np.array([[*kinks, *np.linspace(-9, 9, 242)]], "float32")
    plain = functools.partial(with_gradients, lambda residual: function(residual))
    expected = in_float64(plain, {"residual": z}, np.ones_like(z))
    ours = functools.partial(_activated, function, implementation)
    found = _run(ours, {"residual": z}, np.ones_like(z))
    chex.assert_trees_all_close(found, expected, rtol=1e-6, atol=1e-6)
    call = functools.partial(jaxnorm.layer_norm, activation=function)
    assert [equation.primitive.name for equation in jax.make_jaxpr(call)(z).eqns] == ["jit"]


@pytest.mark.parametrize("name", ["erf", "erfc", "exp", "expm1", "log", "log1p"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_cpu_kernels_special_functions(name, dtype, float64):
    magnitudes = np.r_[np.logspace(-30, 30, 500), np.linspace(0, 9, 500), np.inf, np.nan]
    z = np.r_[magnitudes, -magnitudes, -1].astype(dtype)[None]
    found = np.asarray(_activated(getattr(jax.lax, name), "numba", z))
    with np.errstate(all="ignore"):
        expected = getattr(scipy.special if "erf" in name else np, name)(z.astype("float64"))
        # Rounding the argument of an exponential costs as many units as that argument is large.
        exponent = {"erfc": z * z, "exp": abs(z), "expm1": abs(z)}.get(name, 0 * z)
        expected, limits = expected.astype(dtype), np.finfo(dtype)
        allowed = (8 + np.nan_to_num(exponent).clip(0, 750)) * limits.eps * abs(expected)
        close = abs(found - expected) <= allowed + 4 * limits.tiny
    finite = np.isfinite(expected)
    assert close[finite].all(), z[finite & ~close]
    np.testing.assert_array_equal(found[~finite], expected[~finite])


@pytest.mark.parametrize("name", [*IN_KERNELS, *RECOMPUTED])
def test_any_element_wise_function_keeps_x_alone_and_is_right_to_second_order(name, float64):
    function, x = (IN_KERNELS | RECOMPUTED)[name], normal(0, (3, 128), "float64")
    ours = functools.partial(jaxnorm.layer_norm, activation=function, implementation="xla")
    assert _kept_bytes(ours, x) <= 1.05 * x.nbytes
    found, expected = (
        jax.jit(functools.partial(jax.jvp, jax.value_and_grad(lambda x, f=f: (f(x) ** 2).sum())))(
            (x,), (x[::-1],)
        )
        for f in (ours, lambda x: function(textbook(x, axes=1)))
    )
    assert_close(found, expected, 1e-12)


def test_a_function_keeps_its_own_derivative_and_its_closed_over_arrays():
    @jax.custom_jvp
    def relu(z):
        return jnp.maximum(z, 0)

    relu.defjvp(lambda primals, tangents: (relu(*primals), *tangents))

    def loss(norm, x, slope):
        return (norm(x, lambda z: relu(z) + slope * z) ** 3).sum()

    arrays = normal(0, (4, 8)), np.float32(0.3)
    ours, plain = (
        jax.jit(jax.grad(functools.partial(loss, norm), (0, 1)))
        for norm in (
            lambda x, f: jaxnorm.layer_norm(x, activation=f),
            lambda x, f: f(textbook(x, axes=1)),
        )
    )
    assert_close(ours(*arrays), in_float64(plain, *arrays))


def test_other_callables_are_applied_once_to_the_unrounded_result():
    x, calls = normal(0, (4, 8), "bfloat16"), []

    def recording(z):
        calls.append(z)
        return z * z

    z = jaxnorm.rms_norm(x, dtype="float32")
    for function in (recording, jax.nn.glu, lambda z: z / float(z.max())):
        found = jaxnorm.rms_norm(x, activation=function)
        chex.assert_trees_all_equal(found, function(z).astype("bfloat16"), strict=True)
    chex.assert_trees_all_equal(calls, [z, z])


def test_an_activation_may_create_variables():
    layer = jaxnorm.LayerNorm(activation=lambda z: nn.PReLU(negative_slope_init=0.5)(z))
    y, variables = layer.init_with_output(jax.random.key(0), x := normal(0, (4, 8)))
    assert set(variables["params"]) == {"scale", "bias", "PReLU_0"}
    reference = functools.partial(textbook, axes=1, activation=("leaky_relu", 0.5))
    assert_close(y, in_float64(reference, x))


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
