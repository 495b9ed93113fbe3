"""Runs a fusion as one call of ours."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnorm._common import checks
from jaxnorm._common.graph import Node
from jaxnorm._functions import call
from jaxnorm._functions.call import Arguments, Results
from jaxnorm._tools.fuse import views
from jaxnorm._tools.fuse.neighbours import Fusion
from jaxnorm._tools.fuse.norms import Arrays, Norm


def operands(fusion: Fusion) -> list[Node]:
    norm = fusion.norm
    nodes = [node for own in norm.operands.values() for node in own]
    nodes += fusion.addends or [norm.x]
    nodes += [fusion.residual] if fusion.residual else []
    for node in fusion.recomputed:
        nodes += (n for n in node.operands if n is not fusion.z and n not in fusion.recomputed)
    return nodes


def run(fusion: Fusion, values: Arrays, wanted: list[Node]) -> dict[Node, jax.Array]:
    """The values of the fusion's end, of the sum if it adds, and of the `wanted` other nodes."""
    norm = fusion.norm
    x, *addend = (norm.view_x(values[node]) for node in fusion.addends or [norm.x])
    arguments = norm.arguments(values)
    arrays = arguments.arrays | {"x": x}
    if addend:
        arrays["pre_residual"] = addend[0]
    if fusion.residual:
        arrays["residual"] = views.reshape(jnp.asarray(values[fusion.residual]), norm.shape)

    geometry = norm.geometry._replace(layer=_label(fusion))
    if wanted and not norm.is_ours:
        geometry = geometry._replace(outputs=("y", "moments"))
    returned = fusion.z if fusion.recomputed else fusion.end
    options = norm.options._replace(
        activation=fusion.activation or norm.options.activation,
        unfused=False,
        dtype=returned.aval.dtype,
        implementation=checks.implementation(norm.options.implementation),
    )

    def compute(arrays: dict[str, jax.Array]) -> Results:
        results = _mapped(fusion, functools.partial(call.run, geometry, options))(
            arguments._replace(arrays=arrays)
        )
        after = {returned: views.like(results.y, returned.aval)}
        for node in fusion.recomputed:
            assert node.step is not None
            (after[node],) = node.step.bind(
                [after[n] if n in after else values[n] for n in node.operands]
            )
        return results._replace(y=after[fusion.end])

    results = (jax.checkpoint(compute) if fusion.recomputed else compute)(arrays)
    found = {node: views.like(norm.others[node](results), node.aval) for node in wanted}
    if addend:
        found[norm.x] = views.like(results.x_plus_residual, norm.x.aval)
    return found | {fusion.end: results.y}


def _mapped(
    fusion: Fusion, function: Callable[[Arguments], Results]
) -> Callable[[Arguments], Results]:
    """Under the same `vmap`s as the call that it replaces. Addends lie as x, a residual as y."""
    for level, arguments, results in fusion.norm.levels:
        axes = dict(arguments.arrays)
        if fusion.addends:
            axes["pre_residual"] = axes["x"]
            results = results._replace(x_plus_residual=axes["x"])
        if fusion.residual:
            axes["residual"] = results.y
        function = level.map(function, arguments._replace(arrays=axes), results)
    return function


def measure(norm: Norm, values: Arrays, wanted: list[Node]) -> dict[Node, jax.Array]:
    """The statistics of a recognized norm alone, for where they are needed before it can run."""
    arrays = {"x": norm.view_x(values[norm.x])}
    if norm.mask:
        arrays["mask"] = norm.mask(values)
    geometry = norm.geometry._replace(layer="moments", outputs=("moments",))
    options = norm.options._replace(full_range=True, implementation=checks.implementation(None))
    results = call.run(geometry, options, Arguments(arrays, 1.0))
    return {node: views.like(norm.others[node](results), node.aval) for node in wanted}


def _label(fusion: Fusion) -> str:
    """The name under which profiles and `which_implementation` show the call."""
    parts = ["add"] if fusion.addends else []
    parts.append(fusion.norm.geometry.layer)
    parts += ["add"] if fusion.residual else []
    parts += [fusion.activation.name] if fusion.activation else []
    return "_".join(parts)
