"""What moves between devices in a sharded training step, beside Flax's layers."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxnorm

P = jax.P
SHAPE = (12, 100, 120)  # No shard's size is a power of two.
SPECS = {"data": P("x"), "sequence": P(None, "x"), "tensor": P(None, None, "x")}
LAYERS = {
    "BatchNorm": {"use_running_average": False},
    "masked BatchNorm": {"use_running_average": False},
    "LayerNorm": {},
    "RMSNorm": {},
    "GroupNorm": {"num_groups": 4},
}
_COLLECTIVE = r"= (\(.*?\)|\S+) (all-\w+|collective-permute|reduce-scatter)(?:-start|-all)?\("

pytestmark = pytest.mark.usefixtures("on_cpu", "lenient")


def _collectives(library, name, dtype, kind, spec):
    """Each collective's name, and the number of elements in its largest array."""
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    layer = getattr(library, name.split()[-1])(dtype=dtype, **LAYERS[name])

    def typed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def step(variables, x, dy, mask):
        def apply(parameters, x):
            given = variables | {"params": parameters}
            return layer.apply(given, x, mask=mask, mutable=["batch_stats"])

        y, pull_back, statistics = jax.vjp(apply, variables["params"], x, has_aux=True)
        # In a network dy depends on y, so the two passes can share no collective.
        return statistics, pull_back(y * dy)

    variables = jax.tree.map(
        lambda each: typed(each.shape, each.dtype, P(*tuple(spec)[2:])),
        jax.eval_shape(layer.init, jax.random.key(0), jnp.ones(SHAPE)),
    )
    x = typed(SHAPE, dtype, spec)
    mask = typed((*SHAPE[:2], 1), bool, P(*tuple(spec)[:2])) if "masked" in name else None
    with jax.set_mesh(mesh):
        text = jax.jit(step).lower(variables, x, x, mask).compile().as_text()

    def largest(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    return [(name, largest(types)) for types, name in re.findall(_COLLECTIVE, text)]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("parallel", SPECS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_only_statistics_move_in_one_collective_more_at_most(name, parallel, kind, request):
    # Flax's GroupNorm and its masks do not trace on every explicit mesh.
    flax = _collectives(nn, name, "bfloat16", AxisType.Auto, SPECS[parallel])
    if kind == AxisType.Explicit:
        request.getfixturevalue("as_on_an_accelerator")
    for dtype in ("bfloat16", "float32"):
        with jaxnorm.use_implementation("xla"):
            ours = _collectives(jaxnorm, name, dtype, kind, SPECS[parallel])
        assert len(ours) <= len(flax) + 1, (ours, flax)
        # The pivot of half precision is the median of three values.
        limit = 3 * max((size for _, size in flax), default=0)
        assert all(name == "all-reduce" and size <= limit for name, size in ours), (ours, flax)


@pytest.mark.parametrize(("name", "parallel"), [("BatchNorm", "data"), ("LayerNorm", "tensor")])
def test_kernels_on_an_explicit_mesh_take_one_collective_in_each_direction(name, parallel):
    statistics = SHAPE[2] if name == "BatchNorm" else SHAPE[0] * SHAPE[1]
    with jaxnorm.use_implementation("numba"):
        ours = _collectives(jaxnorm, name, "float32", AxisType.Explicit, SPECS[parallel])
    # Forward, each of the four devices sends the five parts of its moments.
    assert ours == [("all-reduce", 4 * 5 * statistics), ("all-reduce", statistics)]
