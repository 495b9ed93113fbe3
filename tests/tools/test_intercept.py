"""Flax's linen norms under `intercept`."""

import concurrent.futures
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import assert_close, error, implementations_in, normal

pytestmark = pytest.mark.usefixtures("lenient")
KEY = jax.random.key(0)
# Flax's variance cancels to 0 here, so the result shows whose code ran.
FAR = np.array([[40000, 40001, 40002, 40003]], "float32")
RIGHT = np.array([[-3, -1, 1, 3]]) / np.sqrt(5)
PLAIN = functools.partial(nn.LayerNorm, use_scale=False, use_bias=False)


def is_ours(y):
    return error(np.reshape(y, (1, 4)), RIGHT) < 1e-5


def run(module, x=FAR):
    return module.apply(module.init(KEY, x), x)


@pytest.mark.parametrize(
    ("module", "keywords"),
    [
        (nn.BatchNorm(False, momentum=0.5), {}),
        (nn.BatchNorm(), {"use_running_average": True}),
        (nn.LayerNorm(epsilon=0.1), {"mask": np.arange(4) > 0}),
        (nn.RMSNorm(), {}),
        (nn.GroupNorm(2), {}),
        (nn.InstanceNorm(), {}),
        (nn.WeightNorm(nn.Dense(3)), {}),
        (nn.SpectralNorm(nn.Dense(3)), {"update_stats": True}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_norm_keeps_its_variables_and_results(module, keywords):
    @jax.jit
    def everything(x):
        variables = module.init(KEY, x, **keywords)
        return variables, module.apply(variables, x, mutable=["batch_stats"], **keywords)

    expected = everything(x := normal(0, (3, 5, 4)))
    assert not implementations_in(everything, x)
    with jaxnorm.intercept():
        assert_close(everything(x), expected, 2e-6)
        assert implementations_in(everything, x)


@pytest.mark.parametrize("inside_first", [False, True])
@pytest.mark.parametrize("cache", ["jit", "checkpoint", "scan", "nn.jit"])
def test_no_trace_crosses_the_boundary(cache, inside_first):
    def apply(x):
        return PLAIN().apply({}, x)

    def body(carry, x):
        return carry, apply(x)

    function = {
        "jit": jax.jit(apply),
        "checkpoint": jax.checkpoint(apply),
        "scan": lambda x: jax.lax.scan(body, 0, x)[1],
        "nn.jit": functools.partial(
            nn.jit(nn.LayerNorm)(use_scale=False, use_bias=False).apply, {}
        ),
    }[cache]
    for inside in (inside_first, not inside_first, inside_first):
        assert is_ours((jaxnorm.intercept()(function) if inside else function)(FAR)) == inside


def test_entering_again_does_not_trace_again():
    traces = []
    function = jax.jit(lambda x: traces.append(None) or PLAIN().apply({}, x))
    for _ in range(2):
        with jaxnorm.intercept():
            function(FAR)
    assert len(traces) == 1


class Cell(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.LayerNorm()(x)


class Shared(nn.Module):
    given: nn.Module

    def setup(self):
        self.own = nn.LayerNorm()

    def __call__(self, x):
        return (self.own(x) + self.own(x) + self.given(x) + self.given(x)) / 4


class Preset(nn.LayerNorm):
    epsilon: float = 1e-7
    activation: str = "relu"  # Its own, which is not to be taken for ours.


class Wrapping(nn.LayerNorm):
    def __call__(self, x):
        return super().__call__(x)


@jaxnorm.intercept()
def test_lifted_shared_and_subclassed_modules():
    lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    assert is_ours(run(nn.remat(nn.LayerNorm)()))
    assert is_ours(run(nn.vmap(nn.LayerNorm, **lifted)()))
    assert is_ours(nn.scan(Cell, **lifted)().init_with_output(KEY, 0, FAR)[0][1])
    assert is_ours(run(Shared(nn.LayerNorm())))
    assert is_ours(run(Preset()))
    assert is_ours(run(jaxnorm.LayerNorm()))
    assert not is_ours(run(Wrapping()))


@pytest.mark.parametrize("ours_outside", [False, True])
def test_other_interceptors_see_each_call_once(ours_outside):
    seen = []

    def double(proceed, args, kwargs, context):
        if context.method_name != "__call__":
            return proceed(*args, **kwargs)
        seen.append(type(context.module))
        return 2 * proceed(*args, **kwargs)

    contexts = [jaxnorm.intercept(), nn.intercept_methods(double)]
    with contexts[not ours_outside], contexts[ours_outside]:
        assert is_ours(PLAIN().apply({}, FAR) / 2)
    assert seen == [nn.LayerNorm]


def test_intermediates_and_partitioning_are_kept():
    module = nn.Sequential([nn.LayerNorm(scale_init=nn.with_partitioning(nn.ones, ("model",)))])
    capture = functools.partial(module.init, KEY, FAR, mutable=True, capture_intermediates=True)
    expected = jax.tree.structure(capture())
    with jaxnorm.intercept():
        assert jax.tree.structure(capture()) == expected


def test_the_innermost_implementation_wins(on_cpu):
    def used():
        return implementations_in(run, PLAIN(), jnp.ones((64, 64)))

    with jaxnorm.intercept(implementation="numba"):
        with jaxnorm.intercept(implementation="xla"):
            assert used() == {("forward", "xla")}
        assert used() == {("forward", "numba")}


def test_it_holds_in_one_thread_and_ends_with_an_error():
    function = jax.jit(functools.partial(PLAIN().apply, {}))
    with (
        pytest.raises(ValueError, match="GroupNorm at layers_0: num_groups=3"),
        jaxnorm.intercept(),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        assert is_ours(function(FAR))
        assert not is_ours(pool.submit(function, FAR).result())
        run(nn.Sequential([nn.GroupNorm(3)]))
    assert not is_ours(function(FAR))
    with pytest.raises(ValueError, match="intercept: implementation must be"):
        jaxnorm.intercept(implementation="fast").__enter__()


def test_it_warns_if_a_model_has_nothing_to_replace():
    class Handwritten(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x / x.std()

    with jaxnorm.intercept():
        run(PLAIN())
    with pytest.warns(UserWarning, match="no layer was replaced.*jaxnorm.fuse") as caught:  # noqa: SIM117
        with jaxnorm.intercept():
            run(Handwritten())
    assert caught[0].filename == __file__


def test_it_warns_if_no_linen_module_has_ever_run(monkeypatch):
    monkeypatch.setattr("jaxnorm._linen.intercept._served", set())
    with pytest.warns(UserWarning, match="For NNX, use jaxnorm.nnx.convert"), jaxnorm.intercept():
        jnp.std(FAR)
