"""JAX's transformations on one device, against the same transformation of plain jnp."""

import functools
import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet

import jaxnorm
from tests.helpers.support import assert_close, implementations_in, normal, run_python, textbook

pytestmark = pytest.mark.usefixtures("unoptimized")

X, SCALE = normal(0, (6, 5)), normal(1, (5,))
XS, SCALES = normal(2, (2, 3, 6, 5)), normal(3, (3, 5))


def _ours(layer, implementation):
    def run(x, scale):
        if layer == "batch":
            y, moments = jaxnorm.batch_norm(x, scale, epsilon=1e-6, implementation=implementation)
            return y, moments.mean, moments.var
        return jaxnorm.add_layer_norm(
            x, x * x, scale, activation="tanh", implementation=implementation
        )

    return run


def _plain(layer):
    def run(x, scale):
        if layer == "batch":
            return textbook(x, scale[None], axes=0), x.mean(0), x.var(0)
        return textbook(x + x * x, scale[None], axes=1, activation="tanh"), x + x * x

    return run


def _scalar(f):
    return lambda *args: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(f(*args)))


def _grad(f):
    return jax.grad(_scalar(f), (0, 1))


def _linear_transpose(f):
    results, linear = jax.linearize(f, X, SCALE)
    return jax.linear_transpose(linear, X, SCALE)(results)


def _transposed_vjp(f):
    results, pull_back = jax.vjp(f, X, SCALE)
    return jax.linear_transpose(pull_back, results)((X, SCALE))


def _scan(f):
    return _grad(lambda x, s: lax.scan(lambda x, s: (f(x, s)[0], f(x, s)[1]), x, s))(X, SCALES)


def _while(f):
    def loop(x, s):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1], s)[0]), (0, x))[1]

    return jax.jvp(loop, (X, SCALE), (X**2, SCALE))


def _checkpoint(policy):
    return lambda f: _grad(jax.checkpoint(f, policy=policy))(X, SCALE)


BOTH = {"forward", "backward"}
policies = jax.checkpoint_policies
# Each with exactly the passes that reach the implementation. The rest is plain XLA.
TRANSFORMS = {
    "first output alone": (lambda f: _grad(lambda *a: f(*a)[0])(X, SCALE), BOTH),
    "last output alone": (lambda f: _grad(lambda *a: f(*a)[-1])(X, SCALE), BOTH),
    "jvp": (lambda f: jax.jvp(f, (X, SCALE), (X**2, SCALE)), BOTH),
    "jvp of jit": (lambda f: jax.jvp(jax.jit(f), (X, SCALE), (X**2, SCALE)), BOTH),
    "jacfwd": (lambda f: jax.jacfwd(f, (0, 1))(X, SCALE), {"forward"}),
    "jacrev": (lambda f: jax.jacrev(f, (0, 1))(X, SCALE), {"forward"}),
    "linearize": (lambda f: jax.linearize(f, X, SCALE)[1](X**2, SCALE), BOTH),
    "linear_transpose": (_linear_transpose, BOTH),
    "transposed vjp": (_transposed_vjp, BOTH),
    "hessian": (lambda f: jax.hessian(_scalar(f))(X, SCALE), {"forward"}),
    "third order": (lambda f: _grad(_grad(_grad(f)))(X, SCALE / 4), BOTH),
    "grad of jvp": (lambda f: _grad(lambda *a: jax.jvp(f, a, a))(X, SCALE), BOTH),
    "vmap of grad": (lambda f: jax.vmap(_grad(f), (0, None))(XS[0], SCALE), BOTH),
    "grad of vmap": (lambda f: _grad(jax.vmap(f, (1, 0), 1))(XS[0].swapaxes(0, 1), SCALES), BOTH),
    "jvp of vmap": (lambda f: jax.jvp(jax.vmap(f), (XS[0], SCALES), (XS[1], SCALES)), BOTH),
    "nested vmap": (lambda f: _grad(jax.vmap(jax.vmap(f), (0, None)))(XS, SCALES), BOTH),
    "vmap over parameters": (
        lambda f: _grad(jax.vmap(lambda *a: f(*a)[:2], (None, 0), (0, None)))(X, SCALES),
        {"batch": set(), "layer": {"backward"}},
    ),
    "vmap of size 0": (lambda f: _grad(jax.vmap(f, (0, None)))(XS[0, :0], SCALE), BOTH),
    "vmap over nothing used": (
        lambda f: jax.vmap(lambda _: _grad(f)(X, SCALE), out_axes=None)(SCALES),
        BOTH,
    ),
    "scan": (_scan, BOTH),
    "cond": (
        lambda f: _grad(lambda x, s: lax.cond(s[0] > 0, f, lambda x, s: f(-x, s), x, s))(X, SCALE),
        BOTH,
    ),
    "while": (_while, BOTH),
    "checkpoint": (_checkpoint(None), BOTH),
    "checkpoint of dots": (_checkpoint(policies.dots_saveable), BOTH),
    "checkpoint of everything": (_checkpoint(policies.everything_saveable), BOTH),
    "checkify": (lambda f: checkify.checkify(_grad(f), checkify.float_checks)(X, SCALE)[1], BOTH),
}


@functools.cache
def _expected(name, layer):
    return jax.jit(lambda: TRANSFORMS[name][0](_plain(layer)))()


@pytest.mark.parametrize("layer", ["batch", "layer"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name, layer, implementation):
    transform, directions = TRANSFORMS[name]
    program = functools.partial(transform, _ours(layer, implementation))
    tolerance = 1e-3 if name == "third order" else 2e-5
    assert_close(jax.jit(program)(), _expected(name, layer), tolerance)
    directions = directions[layer] if isinstance(directions, dict) else directions
    used = "xla" if name == "vmap of size 0" else implementation
    assert implementations_in(program) == {(direction, used) for direction in directions}


def _the_rest(implementation):
    """All other functions in one chain, with a mask."""

    def run(x, scale):
        options = {"implementation": implementation}
        mean, var, _ = jaxnorm.moments(x, 0, mask=X > -1, **options)
        x = jaxnorm.batch_norm_inference(x, mean, var + 1, scale, **options)
        x = jaxnorm.group_norm(x, scale, num_groups=1, **options)
        x = jaxnorm.instance_norm(jnp.sin(x)[None], **options)[0]
        x = jaxnorm.l2_normalize(jaxnorm.rms_norm(x, scale, **options) + 1, **options)
        return jaxnorm.normalize(x, mean, var + 1, **options), var

    return run


@pytest.mark.parametrize(
    "name", ["jvp of jit", "hessian", "nested vmap", "vmap over parameters", "scan", "checkpoint"]
)
def test_transform_of_the_other_functions(name):
    def run(implementation):
        return jax.jit(lambda: TRANSFORMS[name][0](_the_rest(implementation)))()

    named = "numba" if jax.default_backend() == "cpu" else "xla"
    assert_close(run(named), run("autodiff"), 1e-4)


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans, jax.check_tracer_leaks])
def test_debugging_modes(mode, implementation):
    ours = _ours("batch", implementation)
    with mode(True):
        found = _grad(ours)(X, SCALE), jax.jvp(ours, (X, SCALE), (X**2, SCALE))
    assert_close(found, (_grad(_plain("batch"))(X, SCALE), _expected("jvp", "batch")), 2e-5)


def test_debug_nans_is_quiet_about_empty_statistics_and_loud_about_nan(implementation):
    run = functools.partial(jaxnorm.layer_norm, implementation=implementation)
    with jax.debug_nans(True):
        with jax.disable_jit():
            assert not jax.grad(lambda x: run(x, mask=np.zeros((6, 1), bool)).sum())(X).any()
        with pytest.raises(FloatingPointError):
            run(X * np.inf)


def test_vmap_over_epsilon_and_over_the_mask(implementation):
    epsilons, masks = jnp.array([0.1, 2.0]), normal(4, (2, 6, 5)) > -1
    ours = functools.partial(jaxnorm.layer_norm, implementation=implementation)

    def run(f):
        mapped = jax.vmap(lambda x, e, m: f(x, epsilon=e, mask=m), (None, 0, 0))
        return jax.jit(_grad(mapped))(X, epsilons, masks)

    assert_close(run(ours), run(functools.partial(textbook, axes=1)), 1e-5)


def test_eager_calls_do_not_recompile(implementation, caplog):
    def calls(epsilon):
        function = functools.partial(
            jaxnorm.batch_norm, epsilon=epsilon, implementation=implementation
        )
        return function(X, SCALE), _grad(function)(X, SCALE), jax.jvp(function, (X,), (X,))

    calls(1e-3)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        calls(1e-4)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_export_for_three_platforms_with_a_symbolic_batch():
    def step(x, scale):
        def network(x, scale):
            x = jaxnorm.group_norm(jaxnorm.batch_norm(x, scale)[0], num_groups=2, activation="silu")
            return jaxnorm.layer_norm(x, scale, mask=x < 1)

        return _grad(network)(x, scale)

    x, scale = normal(0, (3, 64, 40)), normal(1, (40,))
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64, 40"), "float32"), scale
    exported = jax.export.export(jax.jit(step), platforms=("cpu", "cuda", "tpu"))(*types)
    assert "@jaxnorm_" not in exported.mlir_module()
    assert_close(exported.call(x, scale), step(x, scale), 1e-4)


def test_jet_on_the_autodiff_implementation():
    def series(f):
        return jet.jet(f, (X,), ((X**2, X**3),))

    ours = series(functools.partial(jaxnorm.layer_norm, implementation="autodiff"))
    first = jax.jvp(functools.partial(textbook, axes=1), (X,), (X**2,))[1]
    second = jax.jvp(
        lambda x, v: jax.jvp(functools.partial(textbook, axes=1), (x,), (v,))[1],
        (X, X**2),
        (X**2, X**3),
    )[1]
    assert_close(list(ours[1]), [first, second], 1e-5)


def test_the_persistent_compilation_cache_serves_a_second_process(tmp_path):
    code = """
        import jax, jax.numpy as jnp, jaxnorm
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        x = jnp.arange(40000.0).reshape(200, 200)
        hits.clear()
        y = jax.jit(jax.grad(lambda x: jaxnorm.layer_norm(x)[0, 0]))(x)
        print(any(event.endswith("cache_hits") for event in hits), y.tobytes().hex())
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_python(code, **settings).split() for _ in range(2))
    assert (first[0], second[0]) == ("False", "True")
    assert first[1] == second[1]


@pytest.mark.parametrize("trained", [False, True])
def test_nested_jvp_takes_no_more_memory_than_flaxs(trained, on_cpu, lenient):
    """The second derivative of a network by its input, as in a physics-informed loss."""

    def temporary_bytes(norm):
        model = nn.Sequential([part for _ in range(2) for part in (nn.Dense(128), norm(), nn.tanh)])
        x = jnp.ones((4096, 2))

        def derivative(function):
            return lambda x: jax.jvp(function, (x,), (x,))[1]

        def loss(variables, x):
            return jnp.mean(
                derivative(derivative(functools.partial(model.apply, variables)))(x) ** 2
            )

        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        compiled = jax.jit(jax.grad(loss) if trained else loss).lower(variables, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jaxnorm.LayerNorm) <= temporary_bytes(nn.LayerNorm)
