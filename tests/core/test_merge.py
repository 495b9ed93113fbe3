"""`merge_moments`, against the moments of the joined data."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import Moments, merge_moments
from tests.helpers.support import assert_close, in_float64, normal


def moments_of(x):
    return Moments(x.mean(0), x.var(0), np.full(x.shape[1:], len(x), "float32"))


@pytest.mark.parametrize("factor", [1, 1e18, 1e-15, 1 + 2j])
def test_unequal_and_empty_parts(factor):
    parts = [(size + normal(size, (size, 3))) * factor for size in (1, 4, 9)]
    nothing = Moments(np.nan, np.nan, 0)
    merged = merge_moments(nothing, *map(moments_of, parts))
    assert_close(merged, moments_of(np.concatenate(parts) * np.ones((), "float64")))
    assert tuple(merge_moments(nothing, nothing)) == (0, 0, 0)


def test_a_large_mean_and_fractional_counts():
    merged = merge_moments(Moments(1e6, 1.0, 0.125), Moments(1e6 + 1, 3.0, 0.375))
    assert_close(tuple(merged), (1e6 + 0.75, 2.6875, 0.5))


def test_a_scan_to_second_order():
    mask = normal(1, (4, 5, 3)) > 0
    mask[0] = False

    def carried(x):
        def step(total, part):
            part = jaxnorm.moments(part[0], 0, mask=part[1])
            return merge_moments(total, part), part

        total, stacked = jax.lax.scan(step, Moments(*jnp.zeros((3, 3))), (x, mask))
        return total[:2], merge_moments(stacked, axis=0)[:2]

    def joined(x):
        return ((x.mean((0, 1), where=mask), x.var((0, 1), where=mask)),) * 2

    def derivatives(function):
        def loss(x):
            return sum(jnp.sum(mean * var) for mean, var in function(x))

        return jax.jit(lambda x: (function(x), jax.jvp(jax.grad(loss), (x,), (x[::-1],))))

    x = 1 + normal(0, mask.shape)
    assert_close(derivatives(carried)(x), in_float64(derivatives(joined), x))


def test_any_axis_and_none_left():
    stacked = moments_of(x := normal(0, (5, 3, 4)))
    assert_close(merge_moments(stacked, axis=-1).var, x.var((0, 2)))
    chex.assert_trees_all_equal(
        merge_moments(Moments(*jnp.ones((3, 0, 2))), axis=0), Moments(*jnp.zeros((3, 2)))
    )


def test_plain_zeros_merge_with_sharded_parts(on_cpu):
    x, kinds = normal(0, (5, 4)), (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), kinds, devices=jax.devices("cpu"))):
        merged = merge_moments(Moments(0, 0, 0), jax.device_put(moments_of(x), jax.P("model")))
    assert_close(merged, moments_of(x))
    assert merged.var.sharding.spec == jax.P("model")


def test_bad_parts():
    part = moments_of(normal(0, (4, 3)))
    with pytest.raises(TypeError, match=r"merge_moments\(\*parts\)"):
        merge_moments([part, part])
    with pytest.raises(ValueError, match=r"merge_moments: .*broadcast.*parts\[1\]"):
        merge_moments(part, moments_of(normal(0, (4, 2))))
    with pytest.raises(ValueError, match="axis=1 is out of range"):
        merge_moments(part, axis=1)
