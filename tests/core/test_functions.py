"""The functions' interface: small known values, errors, and the choice of implementation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import (
    assert_close,
    implementations_in,
    normal,
    run_python,
    with_gradients,
)

X, VECTOR = normal(0, (2, 3, 4)), np.ones(4, "float32")


@pytest.mark.parametrize(
    ("dtype", "magnitude"), [("float16", 100), ("float32", 1e30), ("float32", 1e-8)]
)
def test_l2_normalize_at_the_edges_of_the_range(dtype, magnitude, implementation):
    y = jaxnorm.l2_normalize(
        np.array([3 * magnitude, 4 * magnitude], dtype), implementation=implementation
    )
    assert y.dtype == dtype
    assert_close(y, [0.6, 0.8] * np.ones(2), max(1e-6, np.finfo(dtype).eps / 2))


def test_l2_normalize_of_a_zero_or_short_vector(implementation):
    run = functools.partial(jaxnorm.l2_normalize, implementation=implementation)
    assert not run(jnp.zeros(3)).any()
    assert not jax.jacrev(run)(jnp.zeros(3)).any()
    assert_close(run(jnp.array([3.0, 4.0]), epsilon=10), np.array([0.3, 0.4]))
    assert_close(jax.grad(lambda x: run(x, epsilon=10).sum())(jnp.zeros(2)), np.full(2, 0.1))


@pytest.mark.parametrize("size", [400, 1600])
@pytest.mark.parametrize("magnitude", [1e-307, 1e-160, 1e160, 1e306])
def test_l2_normalize_of_extreme_float64(size, magnitude, implementation, float64):
    y = jaxnorm.l2_normalize(np.full(size, magnitude), implementation=implementation)
    np.testing.assert_allclose(y, size**-0.5, rtol=1e-13)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("layer_norm", (21, 40), 1),
        ("rms_norm", (21, 40), 1),
        ("layer_norm", (21, 20), 1),
        ("batch_norm", (40, 21), 0),
        ("layer_norm", (3, 40000), 1),
    ],
)
def test_float64_with_no_epsilon_is_the_same_at_any_magnitude(
    name, shape, axis, implementation, float64
):
    """Each statistic has a magnitude of its own: a power of two, so that scaling is exact."""

    @jax.jit
    def run(x):
        def call(x):
            y = getattr(jaxnorm, name)(x, epsilon=0.0, implementation=implementation)
            return y[0] if name == "batch_norm" else y

        return with_gradients(call, {"x": x}, normal(1, shape, "float64"))

    powers = np.resize([-530, 0, 950, -900, -300, 300, 511], shape[1 - axis])
    factors = np.expand_dims(2.0**powers, axis)
    for mean in (0, 1e9):
        x = normal(0, shape, "float64") + mean
        found, expected = run(x * factors), run(x)
        assert_close(found["y"], expected["y"], 1e-13)
        if not mean or name != "rms_norm":
            assert_close(found["x"] * factors, expected["x"], 1e-13)


@pytest.mark.parametrize("size", [400, 1600])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_l2_normalize_at_both_ends_of_the_dtype(size, dtype, implementation, float64):
    kind, signs = np.finfo(dtype), np.resize(np.array([1, -1], dtype), size)
    call = functools.partial(jaxnorm.l2_normalize, implementation=implementation)
    for magnitude, weight in [(kind.max, kind.max / 2**20), (kind.tiny, kind.tiny * 2**20)]:
        found = with_gradients(call, {"x": signs * magnitude}, np.full(size, weight, dtype))
        assert_close(found["y"], signs * size**-0.5)
        assert_close(found["x"], np.full(size, weight / magnitude * size**-0.5))


def test_l2_normalize_of_one_element_at_either_end_of_float32(implementation):
    x = np.zeros((2, 2048), "float32")
    x[:, 0] = 2e-38, 3e38
    assert_close(jaxnorm.l2_normalize(x, implementation=implementation), np.sign(x))


def test_extreme_float64_beside_an_epsilon(implementation, float64):
    x = np.stack([np.full(600, 2.0**700), normal(0, 600, "float64") * 1e-200])
    dy = normal(1, x.shape, "float64")
    call = functools.partial(jaxnorm.layer_norm, epsilon=0.25, implementation=implementation)
    found = with_gradients(call, {"x": x}, dy)
    assert_close(found["y"], 2 * (x - x.mean(1, keepdims=True)), 1e-13)
    assert_close(found["x"], 2 * (dy - dy.mean(1, keepdims=True)), 1e-13)


def test_moments_of_extreme_float64(implementation, float64):
    x = normal(0, (2, 600), "float64") + 3
    factors = np.array([1.0, 1e150])
    mean, var, _ = jaxnorm.moments(x * factors[:, None], 1, implementation=implementation)
    np.testing.assert_allclose(mean, x.mean(1) * factors, rtol=1e-13)
    np.testing.assert_allclose(var, x.var(1) * factors**2, rtol=1e-13)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("rows", [4, 40])
def test_a_first_layer_has_no_residual_to_add(name, rows, implementation):
    x, scale = normal(0, (rows, 64), "bfloat16"), normal(1, 64)
    y, total = getattr(jaxnorm, f"add_{name}")(x, None, scale, implementation=implementation)
    assert isinstance(total, jax.Array) and total.dtype == x.dtype
    np.testing.assert_array_equal(total, x)
    np.testing.assert_array_equal(
        y, getattr(jaxnorm, name)(x, scale, implementation=implementation)
    )


def test_swish_is_silu():
    swish, silu = (
        jax.make_jaxpr(functools.partial(jaxnorm.rms_norm, activation=name))(X)
        for name in ("swish", "silu")
    )
    assert str(swish) == str(silu)


def test_normalize_broadcasts_all_five(implementation):
    if implementation == "mosaic":
        pytest.skip("the Mosaic kernels refuse this layout")
    shapes = [(3, 1), (2, 1, 4), (4,), (3, 4), ()]
    args = [np.abs(normal(seed, shape)) + np.float32(0.5) for seed, shape in enumerate(shapes)]

    def gradients(function):
        return jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), range(5))(*args)

    with jax.numpy_rank_promotion("allow"):
        expected = gradients(lambda x, mean, std, scale, bias: (x - mean) / std * scale + bias)
    assert_close(
        gradients(functools.partial(jaxnorm.normalize, implementation=implementation)),
        expected,
        1e-5,
    )


def test_constant_data_with_no_epsilon_gives_zero(implementation):
    run = functools.partial(jaxnorm.layer_norm, epsilon=0.0, implementation=implementation)
    y, pull_back = jax.vjp(run, jnp.full((2, 5), 3.0))
    assert not y.any()
    assert not pull_back(jnp.ones_like(y))[0].any()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 0)])
@pytest.mark.parametrize(
    "function", [jaxnorm.layer_norm, lambda *a, **k: jaxnorm.batch_norm(*a, **k)[0]]
)
def test_empty_arrays(shape, function, implementation):
    loss = lambda *args: function(*args, implementation=implementation).sum()  # noqa: E731
    dx, dscale = jax.grad(loss, (0, 1))(jnp.ones(shape), jnp.ones(shape[1]))
    assert dx.shape == shape
    np.testing.assert_array_equal(dscale, np.zeros(shape[1]))


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        ([1, 2, 4], "float32"),
        (np.array([True, False]), "float32"),
        (np.arange(3.0), "float32"),
        (jnp.arange(3.0).astype("float8_e4m3fn"), "float8_e4m3fn"),
    ],
)
def test_other_kinds_of_input(x, dtype):
    y, wide = jaxnorm.layer_norm(x, epsilon=0), np.asarray(x, "float64")
    assert y.dtype == dtype
    assert_close(y, (wide - wide.mean()) / wide.std(), float(jnp.finfo(dtype).eps) * 2)


MISTAKES = [
    (
        "layer_norm",
        {"reduction_axes": 3},
        r"reduction_axes=3 is out of range .*\(2, 3, 4\).* -3 to 2",
    ),
    ("layer_norm", {"feature_axes": (2, -1)}, "repeats an axis"),
    ("layer_norm", {"reduction_axes": 1.0}, "must be a Python integer"),
    (
        "layer_norm",
        {"scale": np.ones(3)},
        r"scale has shape \(3,\).*needs \(4,\).*would fit axis 1",
    ),
    ("layer_norm", {"bias": np.ones((3, 4))}, r"bias has shape \(3, 4\)"),
    ("layer_norm", {"mask": np.ones((2, 3))}, r"Pass mask\[\.\.\., None\]"),
    ("layer_norm", {"residual": np.ones((5, 2, 3, 4))}, "residual of shape .* does not broadcast"),
    ("layer_norm", {"epsilon": -1e-5}, "epsilon must be finite and not negative, but is -1e-05"),
    ("layer_norm", {"epsilon": np.float32("nan")}, "epsilon must be finite"),
    ("layer_norm", {"epsilon": np.ones(2)}, "epsilon must be one real number"),
    ("layer_norm", {"epsilon": None}, "epsilon must be an array, but is NoneType"),
    ("layer_norm", {"dtype": jnp.int32}, "dtype must be a floating dtype"),
    ("layer_norm", {"dtype": "float33"}, "dtype must be a floating dtype"),
    ("layer_norm", {"x": "text"}, "x must be an array"),
    ("layer_norm", {"x": jax.random.key(0)}, "x must be numeric"),
    ("layer_norm", {"x": X * 1j, "dtype": "float32"}, "imaginary part"),
    ("layer_norm", {"activation": "swish2"}, "activation must be one of relu"),
    ("layer_norm", {"activation": ("relu", 0.1)}, "activation must be"),
    ("layer_norm", {"implementation": "cuda"}, "implementation must be None"),
    ("layer_norm", {"x": X * 1j, "implementation": "numba"}, "no kernel for complex"),
    ("batch_norm", {"axis_name": "batch"}, "axis_name='batch' is not bound"),
    ("batch_norm", {"x": 1.0}, "Give x a feature axis"),
    ("batch_norm_inference", {"mean": VECTOR, "var": VECTOR[:2]}, r"var has shape \(2,\)"),
    ("batch_norm_inference", {"mean": None, "var": VECTOR}, "mean must be an array"),
    ("group_norm", {"num_groups": 3}, r"num_groups=3 does not divide the 4 channels.*\[1, 2, 4\]"),
    ("group_norm", {"num_groups": 0}, "num_groups=0"),
    ("group_norm", {"num_groups": 2, "reduction_axes": 1}, "must include the channel axis"),
    ("instance_norm", {"feature_axes": 0}, "leading dimension"),
    ("normalize", {"mean": VECTOR[:3], "std": 1.0}, "must broadcast together"),
    ("add_rms_norm", {"residual": VECTOR[:3]}, "residual of shape"),
    ("moments", {"axes": 7}, "axes=7 is out of range"),
]


@pytest.mark.parametrize(("name", "arguments", "complaint"), MISTAKES)
def test_mistakes_are_named_at_trace_time(name, arguments, complaint):
    with pytest.raises(ValueError, match=f"^{name}: .*{complaint}"):
        jax.eval_shape(lambda: getattr(jaxnorm, name)(**({"x": X} | arguments)))


def _kernels_in(function, *args):
    return re.findall(r"custom_call @(jaxnorm\w+)", jax.jit(function).lower(*args).as_text())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["batch_norm", "layer_norm", "rms_norm"])
def test_kernels_are_the_default_and_one_each_way(name, dtype, on_cpu):
    x, scale = jax.ShapeDtypeStruct((4, 512, 256), dtype), jax.ShapeDtypeStruct((256,), "float32")

    def step(mapper, x, scale):
        y, pull_back = jax.vjp(mapper(getattr(jaxnorm, name)), x, scale)
        return pull_back(y)

    for mapper in (lambda f: f, lambda f: jax.vmap(f, (0, None))):
        program = functools.partial(step, mapper)
        assert implementations_in(program, x, scale) == {
            ("forward", "numba"),
            ("backward", "numba"),
        }
        assert len(_kernels_in(program, x, scale)) == 2


def test_reasons(on_cpu):
    def ask(x, **options):
        (choice,) = jaxnorm.which_implementation(jaxnorm.layer_norm, x, **options)
        return f"{choice.implementation}: {choice.reason}"

    large = np.ones((64, 64), "float32")
    assert ask(large) == ask(large) == "numba: the fastest for this array on a CPU"
    assert ask(X).startswith("xla: x is small")
    assert ask(large, implementation="xla") == "xla: asked for"
    assert ask(large, implementation="autodiff") == "autodiff: asked for"
    assert ask(large * 1j) == "autodiff: the hand-derived rules are for real numbers"
    assert ask(large.astype(jnp.float8_e5m2)) == "xla: there is no kernel for float8_e5m2"
    assert "alternate too often" in ask(np.ones((4,) * 5, "float32"), reduction_axes=(0, 2, 4))
    assert not _kernels_in(functools.partial(jaxnorm.layer_norm, implementation="xla"), large)


def test_a_named_implementation_that_cannot_serve_says_why():
    named = jax.jit(functools.partial(jaxnorm.layer_norm, implementation="numba"))
    with pytest.raises(
        ValueError, match=r"layer_norm: implementation='numba' cannot serve .*CPU only"
    ):
        named.trace(X).lower(lowering_platforms=("tpu",))
    with pytest.raises(ValueError, match="exported"):
        jax.export.export(named, platforms=("cpu",))(X)


def test_importing_and_tiny_calls_need_neither_numba_nor_nnx():
    code = """
        import sys, jax, jaxnorm
        jaxnorm.layer_norm(jax.numpy.ones((4, 8)))
        print([name for name in ("numba", "llvmlite", "flax.nnx") if name in sys.modules])
    """
    assert run_python(code).strip() == "[]"
