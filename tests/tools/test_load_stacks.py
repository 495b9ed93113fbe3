"""Loading layers that `scan` or `vmap` has stacked, from numbered keys."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from tests.helpers.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("lenient")
X, VALUES = normal(0, (3, 4)), normal(1, (12, 4))


def numbered(template, numbers):
    """In the order of a safetensors file, where 10 comes before 2."""
    keys = (template.format(number) + ".weight" for number in numbers)
    return dict(sorted(zip(keys, VALUES, strict=False)))


def loaded(state, shape, prefix="", **options):
    variables = {"params": {"blocks": {"ln1": {"scale": jax.ShapeDtypeStruct(shape, "float32")}}}}
    result = jaxnorm.load_torch(variables, state, prefix, **options)
    return result["params"]["blocks"]["ln1"]["scale"]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jaxnorm.BatchNorm(True, momentum=None, name="norm")(x), None


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_model_runs_its_layers_in_order(api, axis):
    state, expected = {}, np.float64(X)
    for index in range(11):
        scale, bias, mean, var = 1 + normal(index, (4, 4)) / 8
        parts = {"gamma": scale, "beta": bias, "running_mean": mean, "running_var": var}
        parts["num_batches_tracked"] = np.array(index)
        state |= {f"model.layers.{index}.norm.{name}": value for name, value in parts.items()}
        expected = (expected - mean) / np.sqrt(np.float64(var) + 1e-5) * scale + bias
    state = dict(sorted(state.items()))
    if api == "linen":
        axes = {"params": axis, "batch_stats": axis}
        model = nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=11)()
        variables = jax.eval_shape(model.init, jax.random.key(0), X, None)
        variables = jaxnorm.load_torch(variables, state, "model.layers", stack_axis=axis)
        y, count = model.apply(variables, X, None)[0], variables["batch_stats"]["norm"]["count"]
    else:

        @nnx.vmap(in_axes=(), out_axes=axis, axis_size=11)
        def make():
            options = {"use_running_average": True, "momentum": None}
            return nnx.Dict(norm=jaxnorm.nnx.BatchNorm(4, **options, rngs=nnx.Rngs(0)))

        model = nnx.eval_shape(make)
        jaxnorm.nnx.load_torch(model, state, "model.layers", stack_axis=axis)
        run = nnx.scan(
            lambda x, block: block.norm(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry
        )
        y, count = run(X, model), model.norm.count[...]
    assert_close(y, expected)
    np.testing.assert_array_equal(count.max(1 - axis), range(11))


@pytest.mark.parametrize(
    "template",
    ["blocks.{}.ln1", "blocks_{}.ln1", "blocks{:02}.ln1", "{}.blocks.ln1", "blocks.ln1.{}"],
)
@pytest.mark.parametrize("numbers", [range(12), range(1, 24, 2)], ids=str)
def test_the_place_of_the_number_is_found(template, numbers):
    other = numbered("blocks.{}.ln2", reversed(numbers))
    np.testing.assert_array_equal(loaded(numbered(template, numbers) | other, (12, 4)), VALUES)


def test_a_stack_of_stacks():
    state = {f"blocks.{i // 4}.ln1.{i % 4}.weight": value for i, value in enumerate(VALUES)}
    np.testing.assert_array_equal(loaded(state, (3, 4, 4)), VALUES.reshape(3, 4, 4))


def test_a_first_block_that_is_not_stacked_keeps_its_keys():
    params = {"first": {"scale": np.ones(4, "f")}, "rest": {"scale": np.ones((11, 4), "f")}}
    rename = {"first": "layers.0", "rest": "layers"}.get
    state = numbered("layers.{}", range(12))
    new = jaxnorm.load_torch({"params": params}, state, rename=rename)["params"]
    np.testing.assert_array_equal(np.vstack([new["first"]["scale"], new["rest"]["scale"]]), VALUES)


def test_it_asks_only_if_two_places_fit():
    state = numbered("blocks.{}.ln1", range(2)) | numbered("blocks.ln1.{}", (1, 0))
    with pytest.raises(ValueError, match=r"'blocks.ln1.{}.' or 'blocks.{}.ln1.'. Have `rename`"):
        loaded(state, (2, 4))
    scale = loaded(state, (2, 4), rename=lambda _: "blocks.ln1.{}")
    np.testing.assert_array_equal(scale, VALUES[1::-1])


@pytest.mark.parametrize(
    ("shape", "extra", "complaint"),
    [
        ((6, 4), {}, r"for 12 layers, but the variable has shape \(6, 4\)"),
        ((4, 12), {}, "along stack_axis=0"),
        ((12, 5), {}, r"'blocks.0.ln1.weight' has shape \(4,\), but the layer needs \(5,\)"),
        ((12, 4), {"blocks.7.ln1.bias": X[0]}, "'blocks.7.ln1.bias' would be lost"),
    ],
)
def test_a_stack_that_does_not_fit_is_named(shape, extra, complaint):
    with pytest.raises(ValueError, match=complaint):
        loaded(numbered("blocks.{}.ln1", range(12)) | extra, shape)
