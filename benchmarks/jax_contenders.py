"""A case as jaxnorm runs it through each interface, and as Flax does."""

import functools
import itertools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks import timing
from benchmarks.cases import EPSILON, GROUPS, Case

Function = Callable[[dict[str, jax.Array]], object]
_CLASSES = {
    "batch": "BatchNorm",
    "inference": "BatchNorm",
    "layer": "LayerNorm",
    "rms": "RMSNorm",
    "add_rms": "RMSNorm",
    "group": "GroupNorm",
    "instance": "InstanceNorm",
}


def has_module(case: Case) -> bool:
    return case.layer in _CLASSES and case.layer != "add_rms" and not case.per_example


def function(case: Case, implementation: str | None) -> Function:
    def run(arrays):
        if case.layer == "l2":
            return jaxnorm.l2_normalize(**arrays, implementation=implementation)
        if case.layer == "moments":
            return jaxnorm.moments(
                **arrays, axes=range(len(case.shape) - 1), implementation=implementation
            )[:2]
        options = {"mask": mask, "activation": case.activation, "dtype": case.out_dtype}
        options |= arrays | {"epsilon": EPSILON, "implementation": implementation}
        match case.layer:
            case "batch":
                return jaxnorm.batch_norm(feature_axes=case.axis, **options)[0]
            case "inference":
                return jaxnorm.batch_norm_inference(feature_axes=case.axis, **running, **options)
            case "group":
                return jaxnorm.group_norm(num_groups=GROUPS, feature_axis=case.axis, **options)
            case _:
                return getattr(jaxnorm, f"{case.layer}_norm")(feature_axes=case.axis, **options)

    mask, running = jax.device_put(case.padding_mask()), _running(case)
    return _mapped(case, run)


def _running(case: Case) -> dict[str, jax.Array]:
    ramp = jnp.linspace(0.5, 1.5, case.channels, dtype=jnp.float32)
    return {"mean": ramp - 1, "var": ramp}


def _mapped(case: Case, run: Function) -> Function:
    if not case.vmap:
        return run
    return lambda arrays: jax.vmap(lambda x: run(arrays | {"x": x}))(arrays["x"])


def module(case: Case, interface: str, ours: bool, implementation: str | None = None) -> Function:
    """The case through a linen or NNX layer. Around Flax's, the rest is written out in jnp."""
    if case.layer == "l2":
        return _l2_normalize
    if case.layer == "moments":
        return lambda arrays: _moments(
            arrays["x"].astype(jnp.float32), tuple(range(len(case.shape) - 1))
        )
    options = {"epsilon": EPSILON, "dtype": case.out_dtype}
    if ours:
        options |= {"activation": case.activation, "implementation": implementation}
    if case.per_example:
        options |= {"use_scale": False, "use_bias": False}
    # Flax's GroupNorm takes channels last only.
    transposed = case.layer == "group" and case.channels_first and not ours
    match case.layer:
        case "batch" | "inference":
            options |= {"axis": case.axis, "use_running_average": case.layer == "inference"}
        case "group":
            options |= {"num_groups": GROUPS} | ({"feature_axis": case.axis} if ours else {})
        case _:
            options["feature_axes"] = case.axis
    apply = (_linen if interface == "linen" else _nnx)(case, ours, options)
    mask = jax.device_put(case.padding_mask())

    def run(arrays):
        x, residual = arrays["x"], arrays.get("residual")
        parameters = {name: arrays[name] for name in ("scale", "bias") if name in arrays}
        if ours:
            return apply(parameters, x, mask=mask, residual=residual)
        if case.layer == "add_rms":
            return apply(parameters, total := x + residual), total
        if case.per_example:
            return (apply({}, x) * arrays["scale"] + arrays["bias"]).astype(case.out_dtype)
        if transposed:
            y = jnp.moveaxis(apply(parameters, jnp.moveaxis(x, 1, -1)), -1, 1)
        else:
            y = apply(parameters, x, mask=mask)
        y = y if residual is None else y + residual
        return y if case.activation is None else getattr(jax.nn, case.activation)(y)

    return _mapped(case, run)


def pair(case: Case, interface: str, implementation: str | None) -> tuple[Function, Function]:
    """jaxnorm's form of a case, and Flax's. The functions are compared with linen."""
    if interface == "function":
        return function(case, implementation), module(case, "linen", False)
    return module(case, interface, True, implementation), module(case, interface, False)


def _l2_normalize(arrays: dict[str, jax.Array]) -> jax.Array:
    x = arrays["x"].astype(jnp.float32)
    return (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True))).astype(arrays["x"].dtype)


def _moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    return x.mean(axes), (x * x).mean(axes) - x.mean(axes) ** 2


def _linen(case: Case, ours: bool, options: dict) -> Callable:
    layer = getattr(jaxnorm if ours else nn, _CLASSES[case.layer])(**options)
    state = {"batch_stats": _running(case)}

    def apply(parameters, x, **keywords):
        return layer.apply({"params": parameters} | state, x, mutable=["batch_stats"], **keywords)[
            0
        ]

    return apply


def _nnx(case: Case, ours: bool, options: dict) -> Callable:
    from flax import nnx

    kind = getattr(jaxnorm.nnx if ours else nnx, _CLASSES[case.layer])
    graph, _ = nnx.split(kind(case.channels, rngs=nnx.Rngs(0), **options))
    state = _running(case) if kind.__name__ == "BatchNorm" else {}
    return lambda parameters, x, **keywords: nnx.merge(graph, parameters | state)(x, **keywords)


def operands(case: Case) -> dict[str, jax.Array]:
    return noise(case.operand_types(), seed=0)


def noise(types: object, seed: int) -> object:
    """A tree of standard normal arrays."""
    keys = (jax.random.fold_in(jax.random.key(seed), index) for index in itertools.count())
    return jax.tree.map(
        lambda kind: jax.random.normal(next(keys), kind.shape, "float32").astype(kind.dtype), types
    )


def exported(forward: Function, arrays: dict[str, jax.Array]) -> Function:
    """The function as `jax.export` lowers it. Its gradient is exported when it is asked for."""
    return jax.export.export(jax.jit(forward))(arrays).call


def with_backward(forward: Function, arrays: dict[str, jax.Array], cotangent: object) -> object:
    results, pull_back = jax.vjp(forward, arrays)
    return results, pull_back(cotangent)[0]


def runner(
    forward: Function, arrays: dict, cotangent: object, backward: bool, jit: bool, calls: int = 1
) -> Callable:
    run = (
        functools.partial(with_backward, forward) if backward else lambda arrays, _: forward(arrays)
    )
    run = jax.jit(run) if jit else run
    return timing.queued(lambda: run(arrays, cotangent), jax.block_until_ready, calls)


def stream(x: jax.Array, backward: bool, calls: int = 1) -> Callable:
    """The least that a row norm must move: two passes forward, and five in all."""
    x = x.ravel()
    dy, run = x + 1, jax.jit(lambda x, dy: (x * 2, x + dy) if backward else x * 2)
    return timing.queued(lambda: run(x, dy), jax.block_until_ready, calls)
