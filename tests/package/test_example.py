"""The digits example, and a data-parallel step across two processes."""

import concurrent.futures
import re
import socket
import subprocess
import sys

import jax
import pytest

from examples import digits_config
from tests.helpers.support import ROOT, run_python


def _train(path):
    pytest.importorskip("sklearn")
    command = [sys.executable, ROOT / "examples" / "digits.py", path]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("name", ["digits", "digits-data-parallel"])
def test_it_trains(name):
    if jax.default_backend() != "cpu":
        pytest.skip("this process holds the accelerator")
    done = _train(ROOT / "configs" / f"{name}.toml")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) >= 97
    assert re.search(r"^Implementation: numba [^;]*$", done.stdout, re.M)
    assert re.search(r"Step time: [\d.]+ ms .* [\d.]+ ms with Flax's", done.stdout)


def test_the_shipped_file_spells_out_the_defaults_however_it_is_saved(tmp_path):
    text = (ROOT / "configs" / "digits.toml").read_text()
    (tmp_path / "notepad.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert digits_config.load(tmp_path / "notepad.toml") == digits_config.Config()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[training]\nepoch = 3", "unknown key 'training.epoch'. Did you mean training.epochs?"),
        ("epochs = 3", "unknown key 'epochs'. Did you mean training.epochs?"),
        ("[optimizer]", "unknown key 'optimizer'. Use one of seed, model, training."),
        ("model = 3", "model must be a table"),
        (
            "[training]\nepochs = 2.5",
            "training.epochs must be a whole number of at least 1, but is 2.5",
        ),
        ("[training]\nepochs = true", "training.epochs must be"),
        ('[training]\nlearning_rate = "0.1"', "training.learning_rate must be a number above 0"),
        ("[training]\nlearning_rate = nan", "training.learning_rate must be"),
        ("[training]\ndevices = 3", "must be a multiple of training.devices = 3"),
        ("[model]\nwidths = []", "model.widths must be a list"),
        ("[model]\nmomentum = 9", "model.momentum must be a number from 0 to 1, but is 9"),
        ("[model]\ndtype = float32", "not valid TOML: Invalid value (at line 2"),
    ],
)
def test_mistakes_in_the_file_are_named(text, complaint, tmp_path):
    (tmp_path / "wrong.toml").write_text(text)
    with pytest.raises(digits_config.ConfigError, match=re.escape(complaint)):
        digits_config.load(tmp_path / "wrong.toml")


def test_the_command_reports_a_mistake_in_one_line(tmp_path):
    done = _train(tmp_path / "missing.toml")
    assert (done.returncode, done.stderr) == (
        2,
        f"{tmp_path}/missing.toml: cannot be read: No such file or directory.\n",
    )


_PROCESS = """
    import jax, jax.numpy as jnp, numpy as np
    address = "127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, {index}, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    import jaxnorm
    from tests.helpers.support import assert_close, normal

    def step(axis_name, variables, x):
        def loss(params):
            layer = jaxnorm.BatchNorm(False, axis_name=axis_name, implementation="numba")
            y, updates = layer.apply(variables | dict(params=params), x, mutable="batch_stats")
            total = jnp.sum(y**3 + y)
            return total if axis_name is None else jax.lax.psum(total, axis_name), updates
        return jax.grad(loss, has_aux=True)(variables["params"])

    x = normal(0, (64, 8)) ** 2 + np.arange(64, dtype="float32")[:, None] / 16
    variables = jax.device_get(jaxnorm.BatchNorm(False).init(jax.random.key(0), x))
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    split = jax.NamedSharding(mesh, jax.P("data"))
    mine = jax.make_array_from_process_local_data(split, np.split(x, 2)[{index}])
    specs = dict(mesh=mesh, in_specs=split.spec, out_specs=jax.P())
    both = jax.shard_map(lambda x: step("data", variables, x), **specs)
    assert_close(jax.jit(both)(mine), step(None, variables, x), 1e-5)
    print(jax.process_count(), mesh.size)
"""


def test_a_data_parallel_step_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    programs = [_PROCESS.format(port=port, index=index) for index in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [printed.splitlines()[-1] for printed in pool.map(run_python, programs)] == [
            "2 2"
        ] * 2
