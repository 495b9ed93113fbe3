"""The diagnosis of running statistics, against float64 statistics of the batch."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.helpers.support import assert_close, normal

KEY = jax.random.key(0)
X = normal(0, (6, 4))


@pytest.mark.parametrize("frozen", [False, True])
def test_diagnosis(build, frozen):
    x = 3 + 2 * normal(0, (50, 5))
    x[:, 1], x[7, 2] = 4, np.nan
    layer = build("BatchNorm", x, False, frozen=frozen)
    layer["mean"], layer["var"] = jnp.ones(5), jnp.array([4, 4, 4, np.inf, -1], "float32")
    before, found = layer.state(), layer.diagnose(x)
    chex.assert_trees_all_equal(layer.state(), before)
    channels, wide = found.layers["(model)"], x[:, :2].astype("float64")
    assert_close(channels.mean_gap[:2], abs(wide.mean(0) - 1) / np.sqrt(4 + 1e-5))
    assert_close(channels.std_ratio[:2], np.sqrt((wide.var(0) + 1e-5) / (4 + 1e-5)))
    assert np.isnan([channels.mean_gap[2:], channels.std_ratio[2:]]).all()
    flags = channels.dead, channels.bad_batch, channels.bad_running
    assert [np.flatnonzero(flag).tolist() for flag in flags] == [[1], [2], [3, 4]]
    cells = repr(found).splitlines()[1].split()
    assert (cells[:2], cells[3], cells[-3:]) == (["(model)", "5"], "1.5", ["1", "1", "2"])


def test_the_plot_shows_each_channel():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    model = nn.Sequential([nn.BatchNorm(True), jnp.zeros_like, nn.BatchNorm(True)])
    found = jaxnorm.diagnose(model, model.init(KEY, X), X)
    gaps, _, flagged = (figure := found.plot()).axes
    pyplot.close(figure)
    assert [label.get_text() for label in gaps.get_yticklabels()] == ["layers_0", "layers_2"]
    assert_close(gaps.lines[1].get_xdata(), found.layers["layers_0"].mean_gap)
    assert [bar.get_width() for bar in flagged.containers[0]] == [0, 4]


def test_rows_follow_the_first_calls_and_a_stale_layer_shows_alone():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            stem, block, head = (nn.BatchNorm(True, name=n) for n in ("stem", "block", "head"))
            return stem(head(block(stem(x))))

    found = jaxnorm.diagnose(Network(), Network().init(KEY, X), 100 + X).layers
    assert list(found) == ["stem", "block", "head"]
    assert found["stem"].mean_gap.min() > 40
    assert_close(found["block"].std_ratio + found["block"].mean_gap, np.ones(4), 1e-4)


def test_a_recalibrated_layer_has_no_gap_and_an_empty_batch_no_figures(build):
    layer = build("BatchNorm", X, False, unbiased_variance=True)
    layer.recalibrate([X])
    channels = layer.diagnose(X).layers["(model)"]
    assert_close(channels.std_ratio + channels.mean_gap, np.ones(4))
    assert repr(layer.diagnose(X[:0])).split()[-7:] == ["nan"] * 4 + ["0"] * 3
