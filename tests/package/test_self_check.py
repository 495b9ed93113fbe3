"""`python -m jaxnorm`."""

import inspect

import jax
import pytest

import jaxnorm
from jaxnorm import _self_check


def test_every_function_passes(capsys):
    assert _self_check.main([]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" pass")]
    functions = dict(inspect.getmembers(jaxnorm, inspect.isfunction))
    normalizations = {
        name for name, f in functions.items() if [*inspect.signature(f).parameters][:1] == ["x"]
    }
    assert {row[0] for row in rows} == normalizations
    on_kernels = normalizations - {"batch_norm_inference", "normalize"}  # These two take no sums.
    expected = on_kernels if jax.default_backend() == "cpu" else set()
    assert {row[0] for row in rows if row[1] == "numba"} == expected


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * 1.0001, lambda y: y + 0.1 * (y - jax.lax.stop_gradient(y))],
    ids=["value", "gradient"],
)
def test_a_fault_fails_it(spoil, monkeypatch, capsys):
    layer = _self_check._layers()[3]
    spoiled = layer._replace(run=lambda *args: spoil(layer.run(*args)))
    monkeypatch.setattr(_self_check, "_layers", lambda: [spoiled])
    assert _self_check.main([]) == 1
    assert "0 of 1 layers pass" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("device", "tolerance"),
    [("TPU v2", 1e-4), ("TPU v5 lite", 1e-4), ("TPU v6 lite", 1e-6), ("NVIDIA L4", 1e-6)],
)
def test_older_tpus_are_held_to_the_accuracy_of_their_division(device, tolerance):
    assert _self_check._tolerance(device) == tolerance
