"""Editors and type checkers see every argument of every layer."""

import inspect
import subprocess
import sys

import flax.linen as nn
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import ROOT

FLAX = ["Batch", "Layer", "RMS", "Group", "Instance", "Weight", "Spectral"]

# With warn_unused_ignores, each line marked as wrong has to be found wrong.
USER_CODE = """
import flax.linen as nn
import jax
from flax import nnx

import jaxnorm

rngs, x = nnx.Rngs(0), jax.numpy.ones((4, 8))
norm = jaxnorm.nnx.BatchNorm(8, momentum=None, epsilon=1e-3, activation="relu", rngs=rngs)
norm.frozen = norm.debias
y: jax.Array = norm(x, renorm_limits=(x.max(), 5.0))
jaxnorm.nnx.GroupNorm(8, 2, dtype="bfloat16", feature_axis=1, rngs=rngs)
jaxnorm.nnx.ConvBatchNorm(3, 8, (3, 3), debias=True, use_bias=False, rngs=rngs)
jaxnorm.nnx.SpectralNorm(norm, n_steps=2, rngs=rngs)
jaxnorm.nnx.recalibrate(norm, [x], lambda model, batch: model(batch, mask=batch > 0))
jaxnorm.nnx.LayerNorm(8, eps=1e-3, rngs=rngs)  # type: ignore[call-arg]
jaxnorm.nnx.RMSNorm(8, use_bias=False, rngs=rngs)  # type: ignore[call-arg]
jaxnorm.nnx.InstanceNorm(8)  # type: ignore[call-arg]
jaxnorm.nnx.ConditionalBatchNorm(8, 3, momentum="high", rngs=rngs)  # type: ignore[arg-type]
jaxnorm.nnx.WeightNorm(norm, use_scale="no", rngs=rngs)  # type: ignore[arg-type]

layer = jaxnorm.BatchNorm(False, momentum=None, virtual_batch_size=2, name="norm")
y = layer(x, residual=x)
jaxnorm.LayerNorm(1e-5, activation="relu", name="norm")
jaxnorm.GroupNorm(4, feature_axis=1)
jaxnorm.ConditionalBatchNorm(3, debias=True, name="norm")
jaxnorm.ConvBatchNorm(8, (3, 3), 2, momentum=0.9)
jaxnorm.WeightNorm(nn.Dense(2), implementation="xla")
jaxnorm.RMSNorm(eps=1e-3)  # type: ignore[call-arg]
jaxnorm.BatchNorm(debias="yes")  # type: ignore[arg-type]
jaxnorm.InstanceNorm(implementation="fast")  # type: ignore[arg-type]
jaxnorm.ConditionalBatchNorm()  # type: ignore[call-arg]
"""


def declared(layer):
    """The constructor's arguments, with their defaults."""
    return {name: p.default for name, p in inspect.signature(layer.__init__).parameters.items()}


@pytest.mark.parametrize("kind", FLAX)
def test_nnx_constructors_declare_flaxs_arguments_and_ours(kind):
    name = f"{kind}Norm"
    added = set(inspect.signature(getattr(jaxnorm, name)).parameters)
    added -= set(inspect.signature(getattr(nn, name)).parameters)
    ours, theirs = declared(getattr(jaxnorm.nnx, name)), declared(getattr(nnx, name))
    assert set(ours) == set(theirs) | added
    assert ours["epsilon"] == theirs["epsilon"]
    linen = declared(getattr(jaxnorm, name))
    assert {name: ours[name] for name in added} == {name: linen[name] for name in added}


@pytest.mark.parametrize("name", ["ConditionalBatchNorm", "ConvBatchNorm"])
def test_composite_layers_declare_batch_norms_arguments(name):
    missing = declared(jaxnorm.nnx.BatchNorm).keys() - declared(getattr(jaxnorm.nnx, name))
    assert missing <= {"num_features"}


def test_a_users_code_type_checks(tmp_path):
    pytest.importorskip("mypy")
    (path := tmp_path / "user.py").write_text(USER_CODE)
    # From the root, it shares the cache of the project's own check.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
