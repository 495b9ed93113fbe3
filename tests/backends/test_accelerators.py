"""What can be checked of a GPU or a TPU without one."""

import importlib.util
import json
import re
import textwrap

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from tests.helpers.support import MAIN, OTHERS, run_python, with_gradients

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"),
    reason="needs JAX's CUDA plugin",
)


def _for_an_h100(code):
    """The value that the code leaves in `found`. The compiler needs a process with no GPU."""
    lines = [
        "import dataclasses, functools, json, jax, jaxnorm",
        "from benchmarks import h100, h100_kernels, h100_steps, jax_contenders, networks",
        textwrap.dedent(code),
        "print(json.dumps(found))",
    ]
    return json.loads(run_python("\n".join(lines)))


# Swapped, then fused: the most bytes, over Flax's.
STEPS = {
    "RMS decoder": (1.02, 1.02),
    "ViT": (1.02, 1.02),
    "Basic ResNet": (1.02, 0.96),
    "Bottleneck ResNet": (1.02, 0.96),
    "U-Net": (1.02, 0.87),
    "Masked sequences": (1.02, 1.02),
}


@needs_compiler
@pytest.mark.parametrize("name", STEPS)
def test_whole_steps_cost_no_more_than_flaxs(name):
    swapped, fused = _for_an_h100(f"""
        (network,) = (each for each in networks.NETWORKS if each.name == {name!r})
        styles = "Flax", "swapped", "fused"
        flax, *ours = h100_steps.costs(network, "tuned", "bfloat16", styles).values()
        found = [each.over(flax) for each in ours]
    """)
    for (moved, _, kernels), limit in zip((swapped, fused), STEPS[name], strict=True):
        assert moved <= limit
        assert kernels <= 1.15
    assert swapped[1] <= 1.02
    # In that network's last block, XLA keeps the unfused gradient as booleans: half an array less.
    assert fused[1] <= swapped[1] + (0.03 if name == "Basic ResNet" else 0.001)


@needs_compiler
def test_passes_over_an_h100s_memory():
    passes = _for_an_h100(
        "found = {str(c): h100.passes(c, jax_contenders.function(c, None)) for c in h100.CASES}"
    )
    assert len(passes) == 7
    assert all(8 <= count <= 8.3 for count in passes.values()), passes


@needs_compiler
def test_fused_forms_pass_no_wide_intermediate_through_memory():
    """Each is at its floor, but for vectors of statistics."""
    passes = _for_an_h100("""
        cases = h100.FURTHER_CASES[:4]
        found = [h100.passes(case, jax_contenders.function(case, None)) for case in cases]
    """)
    assert [round(count) for count in passes] == [8, 11, 13, 8]


@needs_compiler
def test_the_kernels_passes_loads_and_spills():
    reports = _for_an_h100("""
        widths = {"layer": (64, 768, 4096, 8192), "rms": (128, 2048, 16384)}
        cases = [h100_kernels.rows(layer, width) for layer in widths for width in widths[layer]]
        cases.append(h100.case("group", (16, 64, 64, 320), activation="silu"))
        found = {str(case): h100_kernels.report(case) for case in cases}
    """)
    assert len(reports) == 8
    for case, (passes, registers, spilled, accesses) in reports.items():
        kernels, floor, limit = (4, 8, 8.3) if case.startswith("group") else (2, 5, 5.4)
        assert floor <= passes <= limit, case
        assert (len(registers), spilled) == (kernels, 0), case
        # Only epsilon and each row's statistics go one float32 at a time.
        assert accesses.pop("4", 0) <= 11, case
        assert list(accesses) == ["16"], case


@needs_compiler
def test_the_kernels_compile_for_awkward_calls():
    kernels = _for_an_h100("""
        cases = [
            h100.case("layer", (1, 64)),
            h100.case("add_rms", (33, 4100)),
            dataclasses.replace(h100.case("layer", (3, 65)), dtype="float32", out_dtype="float16"),
            h100.case("layer", (8, 100, 100), mask=True, residual=True, activation="gelu"),
            h100.case("layer", (8, 100, 320), per_example=True, activation="elu"),
            h100.case("group", (2, 96, 31, 29), channels_first=True, activation="silu"),
        ]
        found = [len(h100_kernels.report(case).registers) for case in cases]
    """)
    assert kernels == [2, 2, 2, 2, 2, 4]


@needs_compiler
@pytest.mark.parametrize("card", ["A100", "L4", "T4"])
def test_the_kernels_compile_for_older_cards(card):
    kernels = _for_an_h100(f"""
        cases = [
            h100.case("layer", (4, 16, 768), mask=True),
            h100.case("group", (2, 16, 16, 64), activation="silu"),
            dataclasses.replace(h100.case("l2", (1, 300)), dtype="float32", out_dtype="float32"),
        ]
        functions = [jax_contenders.function(case, "mosaic") for case in cases]
        found = [
            h100.compile_step(function, case.operand_types(), {card!r}).count('"mosaic_gpu')
            for case, function in zip(cases, functions)
        ]
    """)
    assert kernels == [2, 4, 2]


@needs_compiler
def test_the_kernels_gather_nothing_on_four_h100s():
    programs = _for_an_h100("""
        def run(arrays):
            y = jaxnorm.layer_norm(**arrays, implementation="mosaic")
            return jaxnorm.group_norm(y, arrays["scale"], num_groups=32, implementation="mosaic")

        specs = {"x": jax.P("data"), "scale": jax.P(), "bias": jax.P()}
        types, found = h100.case("layer", (8, 256, 320)).operand_types(), []
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            mesh = jax.sharding.Mesh(h100.devices(4), ("data",), (kind,))
            mapped = jax.shard_map(run, mesh=mesh, in_specs=(specs,), out_specs=specs["x"])
            arrays = {
                name: each.update(sharding=jax.NamedSharding(mesh, specs[name]))
                for name, each in types.items()
            }
            found.append(h100.compile_step(run if mesh.explicit_axes else mapped, arrays))
    """)
    for text in programs:
        assert text.count('custom_call_target="mosaic_gpu') == 6
        assert "all-reduce" in text
        assert "all-gather" not in text


def _assert_plain_xla(platform, function, *args):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text
    assert "xf64>" not in text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_function_lowers(platform):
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
            return jaxnorm.normalize(jaxnorm.add_layer_norm(y, x)[0], vector, vector).sum()

        return results, jax.grad(rest, (0, 1))(x, vector)

    _assert_plain_xla(platform, step, jnp.ones((256, 128)), jnp.ones(128))


@pytest.mark.parametrize("activation", ["silu", "tanh", "elu"])
def test_a_tpu_is_asked_for_its_accurate_functions(activation):
    step = jax.value_and_grad(lambda x: jaxnorm.layer_norm(x, activation=activation).sum())
    text = jax.jit(step).trace(jnp.ones((8, 128))).lower(lowering_platforms=("tpu",)).as_text()
    # JAX also emits the default form of each, and leaves it unused.
    lines = [
        line
        for function in text.split("func.func")
        for name, line in re.findall(r"(%\d+) = (stablehlo\.(?:exp|tanh|logistic).*)", function)
        if len(re.findall(rf"{name}\b", function)) > 1
    ]
    assert lines
    assert all("HIGHEST" in line for line in lines)


X = jnp.ones((8, 6, 32))
TRAINING = {"use_running_average": False}
LAYERS = [
    ("BatchNorm", TRAINING | {"debias": True, "activation": "relu"}),
    ("BatchNorm", TRAINING | {"virtual_batch_size": 4}),
    ("BatchNorm", TRAINING | {"renorm_limits": (3, 5)}),
    ("BatchNorm", {"use_running_average": True}),
    ("ConditionalBatchNorm", TRAINING | {"arguments": (3,)}),
    ("ConvBatchNorm", TRAINING | {"arguments": (4, (3,))}),
    ("ConvBatchNorm", {"use_running_average": True, "arguments": (4, (3,))}),
    ("LayerNorm", {}),
    ("RMSNorm", {}),
    ("GroupNorm", {"num_groups": 4}),
    ("InstanceNorm", {}),
]


@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_every_layer_lowers_for_a_tpu(name, options, build):
    labels = [jnp.arange(8) % 3] if name.startswith("Conditional") else []

    def step(x):
        layer = build(name, x, *labels, **options)
        return layer.grad(lambda y: jnp.sin(y).sum(), x, *labels), layer(x, *labels), layer.state()

    _assert_plain_xla("tpu", step, X)


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_the_wrappers_lower_for_a_tpu(name, api, lenient):
    mode = {"update_stats": True} if name == "SpectralNorm" else {}

    def loss(x):
        if api == "linen":
            layer = getattr(jaxnorm, name)(nn.Dense(4))
            return layer.init_with_output(jax.random.key(0), x, **mode)[0].sum()
        from flax import nnx

        rngs = nnx.Rngs(0)
        return getattr(jaxnorm.nnx, name)(nnx.Linear(32, 4, rngs=rngs), rngs=rngs)(x, **mode).sum()

    _assert_plain_xla("tpu", jax.value_and_grad(loss), X)
