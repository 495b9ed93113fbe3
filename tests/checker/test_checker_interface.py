"""Arguments, errors, settings and the report."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxnorm.testing import assert_gradients, check_gradients, jacobian_error
from tests.checker.gradient_corpus import keep, with_gradient, with_tangent

X = np.array([0.3, -1.2, 0.7, 2.1], np.float32)
first_order = functools.partial(check_gradients, order=1, modes=("rev",))


@pytest.fixture(scope="module")
def failure():
    wrong = with_gradient(jnp.sin, lambda gradient: gradient.at[2].multiply(2))
    return first_order(lambda params: wrong(params["<w>"]), ({"<w>": X},))


def test_text_names_the_entry_and_both_values(failure):
    summary, where, numbers, cause = str(failure).splitlines()
    assert summary == "fail: 1 of 1 checks, float32 against float64 differences"
    assert where == "d output / d params['<w>'][2], order 1, rev"
    assert numbers.startswith(f"  analytic {2 * np.cos(X[2]):.5f}"[:-1])
    assert "Only this entry" in cause
    assert failure.worst.numeric == pytest.approx(np.cos(float(X[2])), abs=1e-11)
    assert 0 < failure.worst.reference_error < 1e-10
    assert not failure


def test_table_has_a_row_for_each_check(failure):
    table = failure._repr_html_()
    assert table.count("<tr>") == len(failure.checks) + 1
    assert "&lt;w&gt;" in table


def test_plot_shows_a_plateau_for_a_wrong_rule(failure):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    steps, errors = failure.plot(ax=figure.subplots()).lines[0].get_data()
    assert min(steps) < 1e-9 and max(steps) > 0.1
    np.testing.assert_allclose(errors[:-2], np.cos(X[2]), rtol=1e-3)


@pytest.mark.parametrize(
    ("f", "verdict"), [(lambda x: x * jax.lax.stop_gradient(x), "fail"), (jnp.sign, "inconclusive")]
)
def test_assert_raises_unless_it_passes(f, verdict):
    with pytest.raises(AssertionError, match=f"^{verdict}"):
        assert_gradients(f, (X,), order=1)


def test_seed_decides_the_directions():
    f = jax.jit(jnp.sin)
    first, again, other = (first_order(f, (X,), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_other_leaves_are_left_alone():
    def f(x, options, key):
        y = x[options["rows"]] * jax.random.uniform(key, dtype="float32")
        return {"y": jnp.where(options["mask"], y.sum(options["axis"]), 0), "best": x.argmax()}

    options = {"rows": jnp.array([[0, 2]]), "mask": jnp.array([True, False]), "axis": 0, "no": "op"}
    report = first_order(f, (X, options, jax.random.key(0)))
    assert [(c.argument, c.output, c.verdict) for c in report.checks] == [
        ("x", "output['y']", "pass")
    ]


@pytest.mark.parametrize("promotion", ["strict", "standard"])
def test_python_float_stays_weakly_typed(promotion):
    with jax.numpy_dtype_promotion(promotion):
        report = first_order(lambda x, factor: x * factor, (X.astype(np.float16), 0.7))
    assert (report.verdict, report.dtype, len(report.checks)) == ("pass", "float16", 2)


def test_complex():
    z = X + 1j * X[::-1]
    assert first_order(jnp.square, (z,)).verdict == "pass"
    assert first_order(with_gradient(jnp.square, jnp.conj), (z,)).verdict == "fail"


def test_function_that_cannot_be_jitted():
    assert first_order(lambda x: x * x if x[0] > 0 else x, (X,)).verdict == "pass"
    with jax.disable_jit():
        assert first_order(jnp.sin, (X,)).verdict == "pass"


def test_sharded_argument_keeps_its_sharding():
    mesh = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))
    spec = PartitionSpec("batch")
    x = jax.device_put(np.tile(X, mesh.size), NamedSharding(mesh, spec))
    f = jax.shard_map(
        lambda x: x * jax.lax.psum(x.sum(), "batch"), mesh=mesh, in_specs=spec, out_specs=spec
    )
    with jax.set_mesh(mesh):
        report = check_gradients(f, (x,))
    assert (report.verdict, report.reference_dtype) == ("pass", "float64")


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(lambda x: jax.lax.mul(jnp.sin(x), X), id="refuses float64"),
        pytest.param(
            lambda x: x * jax.random.normal(jax.random.key(0), (4,), x.dtype), id="random"
        ),
    ],
)
def test_users_dtype_serves_where_float64_cannot(f):
    report = first_order(f, (X,))
    assert (report.verdict, report.reference_dtype) == ("pass", "float32")


def test_closed_over_64_bit_array_works_during_and_after():
    weights = np.arange(1.0, 5.0)
    report = first_order(lambda x: x * weights, (X,))
    assert (report.verdict, report.reference_dtype) == ("pass", "float64")
    assert jax.jit(lambda x: x * weights)(X).dtype == jnp.float32


def test_edited_rule_is_traced_afresh():
    f = jax.custom_jvp(keep)
    for slope, verdict in [(2, "fail"), (1, "pass")]:
        f.defjvps(lambda tangent, _, x, slope=slope: slope * tangent)
        assert first_order(f, (X,)).verdict == verdict


def test_settings_are_unchanged_even_by_an_error():
    before = dict(jax.config.values), np.geterr()
    with jax.debug_nans(True):
        assert first_order(lambda x: jnp.log(x - 0.29), (abs(X),)).verdict == "pass"
    with pytest.raises(TypeError, match=r'modes=\("rev",\)'):
        check_gradients(with_gradient(jnp.sin, keep), (X,))
    assert (dict(jax.config.values), np.geterr()) == before
    assert jnp.zeros(()).dtype == jnp.float32


def test_missing_reverse_mode():
    with pytest.raises(TypeError, match=r'modes=\("fwd",\)'):
        first_order(lambda x: jax.lax.while_loop(lambda y: y[0] < 9, lambda y: 2 * y, x), (X,))


@pytest.mark.parametrize(
    ("f", "args", "options", "error", "words"),
    [
        (None, (X,), {}, TypeError, "callable"),
        (jnp.sin, X, {}, TypeError, r"pass \(x,\)"),
        (jnp.sin, (3,), {}, ValueError, "args holds no floating"),
        (jnp.sin, (np.zeros(0, np.float32),), {}, ValueError, "args holds no floating"),
        (jnp.sin, (np.nan,), {}, ValueError, "no finite value"),
        (jnp.argmax, (X,), {}, ValueError, "returns no floating"),
        (jnp.sin, (X,), {"order": 0}, ValueError, "order"),
        (jnp.sin, (X,), {"modes": "rev"}, ValueError, "modes"),
        (jnp.sin, (X,), {"modes": ()}, ValueError, "modes"),
    ],
)
def test_bad_input(f, args, options, error, words):
    with pytest.raises(error, match=words):
        check_gradients(f, args, **options)


def test_refuses_tracers():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: check_gradients(jnp.sin, (x,)))(X)


def test_jacobian_error_is_the_largest_entry_error():
    wrong = with_tangent(lambda y: 3 * y, lambda tangent: tangent.at[1].add(0.25 * tangent[2]))

    def f(x, pair):
        return x * pair[0], wrong(pair[1])

    assert jacobian_error(f, (X, (X, X)), argnum=1) == pytest.approx(0.75, abs=1e-9)


def test_jacobian_error_is_nan_at_a_kink():
    assert np.isnan(jacobian_error(jnp.abs, (jnp.array([0.0, 1.0]),)))


@pytest.mark.parametrize(
    ("args", "argnum", "words"),
    [
        ((np.ones(1001, np.float32), 1), 0, "1,001 x 1,001.*at most 1,000,000"),
        ((X, 1), 1, "no floating"),
        ((X, 1), 2, "argnum"),
    ],
)
def test_jacobian_error_refuses(args, argnum, words):
    with pytest.raises(ValueError, match=words):
        jacobian_error(lambda x, power: x**power, args, argnum)
