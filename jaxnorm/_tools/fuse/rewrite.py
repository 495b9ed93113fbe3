"""Runs a jaxpr again with its norms replaced, and likewise the jaxprs of its control flow.

Nothing is deleted. Every node keeps its own definition, and a fusion only supplies the values of
some nodes first. A node is computed when something needs it, so what a fusion has made needless
never is, and what is also used elsewhere still is.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives
from jax.sharding import Sharding

from jaxnorm._common.graph import REARRANGEMENTS, Graph, Node, Step
from jaxnorm._common.omissions import Omission
from jaxnorm._functions import marks
from jaxnorm._functions.chain import CUSTOM_RULES, ELEMENTWISE
from jaxnorm._tools.fuse import calls, neighbours, norms, recognition
from jaxnorm._tools.fuse.neighbours import Fusion
from jaxnorm._tools.fuse.values import DEVICE_SUMS

_LIGHT = ELEMENTWISE | REARRANGEMENTS | {"reduce_sum", "slice", "stack", *DEVICE_SUMS}
_BODIES = {
    "cond": ("branches",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
"""The parameters that hold the jaxprs of each primitive that is entered, besides `shard_map`."""


@dataclasses.dataclass
class Findings:
    norms: int = 0
    omissions: list[Omission] = dataclasses.field(default_factory=list)


class _Task(NamedTuple):
    """One way to compute some nodes."""

    step: Step
    operands: Sequence[Node]
    run: Callable[[norms.Arrays], Iterable[tuple[Node, jax.Array]]]


class Rewriter:
    """Serves one fused function. A body that is called many times is rewritten once."""

    def __init__(self) -> None:
        self._bodies: weakref.WeakKeyDictionary[Any, tuple[Any, Findings]] = (
            weakref.WeakKeyDictionary()
        )

    def run(self, jaxpr: Jaxpr, inputs: Sequence[Any], findings: Findings) -> list[jax.Array]:
        graph = Graph(jaxpr, _is_light_call)
        for output in graph.outputs:
            output.uses += 1
        fusions = _plan(graph, findings)
        tasks, roots = self._tasks(graph, fusions, findings)
        values = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
        for task in sorted(roots, key=lambda task: task.step.index):
            _compute(task.operands, tasks, values)
            _perform(task, values)
        _compute(graph.outputs, tasks, values)
        return [values[output] for output in graph.outputs]

    def _tasks(
        self, graph: Graph, fusions: list[Fusion], findings: Findings
    ) -> tuple[dict[Node, _Task], list[_Task]]:
        """The task that computes each node on demand, and those that run in their own turn."""
        tasks: dict[Node, _Task] = {}
        roots = []
        for step in graph.steps:
            task = _Task(step, step.operands, functools.partial(self._replay, step, findings))
            tasks |= dict.fromkeys(step.results, task)
            if _has_effects(step.equation):
                roots.append(task)

        needed: set[Node] = set()

        def run(compute: Callable[..., Any], norm: norms.Norm, values: norms.Arrays) -> Any:
            wanted = [node for node in norm.others if node in needed and node not in values]
            return compute(values, wanted).items()

        fused = {}
        for fusion in fusions:
            norm, last = fusion.norm, fusion.end.step
            assert last is not None
            whole = functools.partial(run, functools.partial(calls.run, fusion), norm)
            # At the turn of its last step, with the names of the norm's.
            step = dataclasses.replace(norm.y.step or last, index=last.index)
            fused[fusion.end] = _Task(step, calls.operands(fusion), whole)
            if not norm.is_ours:
                alone = functools.partial(run, functools.partial(calls.measure, norm), norm)
                for node in norm.others:
                    inputs = [norm.x, *norm.operands.get("mask", ())]
                    tasks[node] = _Task(tasks[node].step, inputs, alone)
        tasks |= fused
        ends = [*graph.outputs, *(node for task in roots for node in task.operands)]
        needed.update(_missing(ends, tasks, {}))
        return tasks, roots + [task for end, task in fused.items() if end in needed]

    def _replay(
        self, step: Step, findings: Findings, values: norms.Arrays
    ) -> Iterable[tuple[Node, jax.Array]]:
        operands = [values[node] for node in step.operands]
        name, params = step.equation.primitive.name, step.equation.params
        if marks.find(step.equation) or not _may_hold_a_norm(step.equation):
            results = step.bind(operands)
        elif "jvp(" in str(step.scope) or name not in (*_BODIES, "shard_map"):
            findings.omissions += _closed(step)
            results = step.bind(operands)
        elif name == "shard_map":
            results = jax.shard_map(
                lambda *shards: tuple(self.run(params["jaxpr"], shards, findings)),
                mesh=params["mesh"],
                in_specs=tuple(params["in_specs"]),
                out_specs=tuple(params["out_specs"]),
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )(*operands)
        else:
            bodies = {key: params[key] for key in _BODIES[name]}
            results = step.bind(operands, **jax.tree.map(lambda b: self._body(b, findings), bodies))
        return zip(step.results, results, strict=True)

    def _body(self, body: Jaxpr, findings: Findings) -> Jaxpr:
        if body not in self._bodies:
            own = Findings()
            new = jax.make_jaxpr(lambda *inputs: self.run(body, inputs, own))(*body.in_avals)
            # `None` stands for the body itself, which as a value would keep its own key alive.
            self._bodies[body] = new if own.norms else None, own
        rewritten, own = self._bodies[body]
        findings.norms += own.norms
        findings.omissions += own.omissions
        return body if rewritten is None else rewritten


def _plan(graph: Graph, findings: Findings) -> list[Fusion]:
    found, reasons = recognition.find(graph)
    findings.omissions += (neighbours.omission("root", *item) for item in reasons.items())
    candidates = [norms.from_found(each) for each in found]
    for step in graph.steps:
        if (mark := marks.find(step.equation)) and (norm := norms.from_mark(step, mark)):
            candidates.append(norm)
    fusions, omissions = neighbours.take_in(sorted(candidates, key=lambda norm: norm.y.index))
    findings.norms += len(fusions)
    findings.omissions += omissions
    return fusions


def _missing(
    nodes: Iterable[Node], tasks: dict[Node, _Task], values: norms.Arrays
) -> Iterator[Node]:
    """Those of the nodes that have no value yet, and all such that they are computed from."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node in tasks and node not in values and node not in seen:
            seen.add(node)
            waiting += tasks[node].operands
            yield node


def _compute(nodes: Iterable[Node], tasks: dict[Node, _Task], values: dict[Node, Any]) -> None:
    for node in sorted(_missing(nodes, tasks, values), key=lambda node: node.index):
        if node not in values:
            _perform(tasks[node], values)


def _perform(task: _Task, values: dict[Node, Any]) -> None:
    with task.step.context():
        values.update(task.run(values))


def _has_effects(equation: JaxprEqn) -> bool:
    """JAX lists the use of a named axis as an effect, but drops an unused collective too."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def _is_light_call(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` that may be a part of a norm or an activation, as that of `jnp.var`.

    Any other keeps its boundary, with its shardings and options, and is rewritten inside.
    """
    params = equation.params
    if equation.primitive is not primitives.jit_p or marks.find(equation) or params["jaxpr"].consts:
        return False
    if any(isinstance(s, Sharding) for s in (*params["in_shardings"], *params["out_shardings"])):
        return False
    options = ("in_layouts", "out_layouts", "donated_invars", "compiler_options_kvs")
    return not any(any(params[name]) for name in options) and all(
        inner.primitive.name in _LIGHT
        or (inner.primitive.name == "dot_general" and inner.invars[0] is inner.invars[1])
        or inner.primitive.name in CUSTOM_RULES
        or marks.find(inner)
        or _is_light_call(inner)
        for inner in params["jaxpr"].eqns
    )


def _may_hold_a_norm(equation: JaxprEqn) -> bool:
    return any(
        inner.primitive.name in ("rsqrt", "sqrt", "pow", "log")
        or marks.find(inner)
        or _may_hold_a_norm(inner)
        for jaxpr in jaxprs_in_params(equation.params)
        for inner in jaxpr.eqns
    )


def _holds_a_root(equation: JaxprEqn) -> bool:
    nested = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return equation.primitive.name in ("rsqrt", "sqrt") or any(map(_holds_a_root, nested))


def _closed(step: Step) -> list[Omission]:
    """Why a nested jaxpr was not entered."""
    name = step.equation.primitive.name
    if not _holds_a_root(step.equation) or not step.results or not step.results[0].is_real:
        return []
    reason = "it has a derivative rule of its own" if name in CUSTOM_RULES else "it is not entered"
    if "jvp(" in str(step.scope):
        reason = "it is differentiated already"
    return [neighbours.omission(f"root inside {name}", step.results[0], reason)]
