"""Choosing the implementation for a block, and the plain form that exporters read."""

import concurrent.futures
import re

import flax.linen as nn
import jax
import jax.extend
import numpy as np
import pytest

import jaxnorm
from tests.helpers import support
from tests.helpers.support import assert_close, implementations_in, in_float64, normal

X = normal(0, (8, 16, 32))


def operations(jaxpr):
    """The names of the primitives at any depth, but for `jit`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name != "jit":
            yield equation.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from operations(inner)


def test_it_holds_in_the_block_through_jit_and_in_one_thread(on_cpu):
    function = jax.jit(lambda x: jaxnorm.layer_norm(x))

    def used(function=function):
        return {name for _, name in implementations_in(function, X)}

    def is_plain():
        return "jaxnorm" not in operations(function.trace(X).jaxpr.jaxpr)

    assert not is_plain()
    with jaxnorm.use_implementation("autodiff"), concurrent.futures.ThreadPoolExecutor() as pool:
        assert is_plain()
        assert not pool.submit(is_plain).result()
        assert used(lambda x: jaxnorm.layer_norm(x, implementation="xla")) == {"xla"}
        with jaxnorm.use_implementation(None):
            assert not is_plain()
    assert not is_plain()
    assert used(jaxnorm.use_implementation("xla")(lambda x: function(x))) == {"xla"}
    with pytest.raises(ValueError, match="use_implementation: implementation must be"):
        jaxnorm.use_implementation("fast").__enter__()


def test_a_layer_takes_it_when_called_and_not_when_built(build):
    with jaxnorm.use_implementation("xla"):
        layer = build("RMSNorm", X)
    with jaxnorm.use_implementation("autodiff"):
        assert implementations_in(lambda x: layer(x), X) == {("forward", "autodiff")}


@pytest.mark.parametrize("layout", support.MAIN, ids=str)
def test_the_plain_form_is_short_and_accurate(layout):
    arrays = layout.arrays()
    arrays["x"] += 1e4
    with jaxnorm.use_implementation("autodiff"):
        found = list(operations(jax.make_jaxpr(lambda: layout.call(**arrays))().jaxpr))
        y = layout.call(**arrays)
    assert len(found) <= 50
    assert not [name for name in found if re.search("jaxnorm|custom|barrier|precision", name)]
    assert_close(y, in_float64(lambda arrays: layout.reference(**arrays), arrays))


def test_tabulate_counts_the_flops_of_the_plain_form(on_cpu):
    with jaxnorm.use_implementation("autodiff"):
        table = nn.tabulate(
            jaxnorm.LayerNorm(activation="gelu"),
            jax.random.key(0),
            compute_flops=True,
            console_kwargs={"width": 200, "force_terminal": False},
        )(X)
    (flops,) = re.findall(r"│ (-?\d+) +│", table)
    assert 5 < np.int64(flops) / X.size < 50
