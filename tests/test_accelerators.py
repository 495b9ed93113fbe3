"""What can be checked of a GPU or a TPU without one."""

import importlib.util
import json

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from tests.support import MAIN, OTHERS, run_python, with_gradients


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin")
def test_passes_over_an_h100s_memory():
    code = """
        import json
        from benchmarks import h100, jax_contenders
        ours = {str(c): h100.passes(c, jax_contenders.function(c, None)) for c in h100.CASES}
        print(json.dumps(ours))
    """
    passes = json.loads(run_python(code))
    assert len(passes) == 7
    assert all(8 <= count <= 8.3 for count in passes.values()), passes


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_layer_lowers(platform):
    def step(x, vector):
        results = [
            with_gradients(each.call, each.arrays("bfloat16"), jnp.ones(each.shape, "bfloat16"))
            for each in [*MAIN, *OTHERS]
        ]

        def rest(x, vector):
            y, total = jaxnorm.add_rms_norm(
                jaxnorm.l2_normalize(x), x, vector, mask=x > 0, activation="gelu"
            )
            y = jaxnorm.batch_norm_inference(y, *jaxnorm.moments(total, 0)[:2], vector)
            return jaxnorm.normalize(y, vector, vector).sum()

        return results, jax.grad(rest, (0, 1))(x, vector)

    text = (
        jax.jit(step)
        .trace(jnp.ones((256, 128)), jnp.ones(128))
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    assert "custom_call" not in text
    assert "xf64>" not in text
