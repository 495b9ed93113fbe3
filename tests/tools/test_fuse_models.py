"""Unedited Flax networks under `fuse` do the same work as those fused by hand."""

import collections

import jax
import pytest

from jaxnorm._common.graph import Graph

pytestmark = pytest.mark.usefixtures("lenient")


def _large_results(step):
    """What the gradient step computes of arrays as large as its input, counted by primitive."""
    graph = Graph(jax.make_jaxpr(step.function)(*step.types), lambda e: e.primitive.name == "jit")
    return collections.Counter(
        node.primitive
        for node in graph.nodes
        if node.aval.size >= step.types[-1].size and node.primitive != "reshape" and node.users
    )


@pytest.mark.parametrize(
    ("name", "api"),
    [("MobileNet", "NNX"), ("Bottleneck ResNet", "linen"), ("U-Net", "NNX"), ("ViT", "linen")],
)
def test_a_gradient_step_has_the_operations_of_one_fused_by_hand(name, api):
    from benchmarks import fuse

    found, expected = (
        _large_results(fuse.network_step(name, api, "cpu", "float32", style))
        for style in ("fuse", "fused")
    )
    assert found == expected
