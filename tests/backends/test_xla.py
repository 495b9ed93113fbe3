"""What is particular to the XLA implementation on a CPU. Its arithmetic is in the shared suite."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from benchmarks import models, steps


@pytest.mark.parametrize("activation", [None, "silu"])
def test_an_exported_group_norm_has_nothing_that_tflite_refuses(activation):
    call = functools.partial(jaxnorm.group_norm, num_groups=4, activation=activation)
    text = jax.export.export(jax.jit(call), platforms=["cpu"])(
        jnp.ones((2, 16, 16, 64))
    ).mlir_module()
    assert not re.search("f64|reduce_precision|result_accuracy|custom_call", text)
    compared = re.findall(r"stablehlo\.compare.*-> tensor<([\dx]*)i1>", text)
    assert max(shape.count("x") for shape in compared) == 4


@pytest.mark.usefixtures("on_cpu", "lenient")
def test_a_resnet50_step_takes_no_more_memory_than_flaxs():
    flax, *ours = (steps.temporary_bytes(models.ResNet50(s, "xla")) for s in models.STYLES[1:])
    assert max(ours) <= flax
