"""Decides what a norm takes in: the add before it, and the add and the activation after it."""

import dataclasses
import heapq

from jaxnorm._common.graph import Node
from jaxnorm._common.omissions import Omission
from jaxnorm._functions import chain
from jaxnorm._maths.activations import Activation
from jaxnorm._tools.fuse.norms import Norm


@dataclasses.dataclass
class Fusion:
    """end = activation(norm(x) + residual), where x may be a sum of two addends."""

    norm: Norm
    z: Node
    """What the activation is applied to."""
    end: Node
    addends: tuple[Node, ...] = ()
    residual: Node | None = None
    activation: Activation | None = None
    recomputed: tuple[Node, ...] = ()
    """The nodes of an activation that the kernels cannot run. The backward pass recomputes them."""


def omission(what: str, node: Node, reason: str) -> Omission:
    return Omission(what, node.aval.shape, node.aval.dtype.name, f"fuse left it: {reason}")


def take_in(norms: list[Norm]) -> tuple[list[Fusion], list[Omission]]:
    fusions = [Fusion(norm, norm.y, norm.y) for norm in norms]
    taken: set[Node] = set()
    omissions: list[Omission] = []
    for fusion in fusions:
        norm = fusion.norm
        if norm.y.is_real and norm.options.activation is None:
            _take_residual(fusion, taken)
            omissions += _take_activation(fusion)
    # Only now, as an add gains more in the norm before it, with which it can take an activation.
    for fusion in fusions:
        omissions += _take_addends(fusion, taken)
    return fusions, omissions


def _sole_user(node: Node) -> Node | None:
    return node.users[0] if node.uses == len(node.users) == 1 else None


def _is_add_of_arrays(node: Node) -> bool:
    """Whether it adds two arrays of its own size, neither of them a broadcast."""
    return node.primitive == "add" and all(
        operand.aval.shape == node.aval.shape
        and operand.number is None
        and operand.primitive != "broadcast_in_dim"
        for operand in node.operands
    )


def _take_residual(fusion: Fusion, taken: set[Node]) -> None:
    y, total = fusion.z, _sole_user(fusion.z)
    if total is not None and total.widens:
        y, total = total, _sole_user(total)
    if total is None or total in taken or not _is_add_of_arrays(total):
        return
    if fusion.norm.operands.keys().isdisjoint(("residual", "pre_residual")):
        (residual,) = (operand for operand in total.operands if operand is not y)
        fusion.residual = residual.operands[0] if residual.widens else residual
        fusion.z = fusion.end = total
        taken.add(total)


def _take_activation(fusion: Fusion) -> list[Omission]:
    """Takes the longest chain that a kernel can run, unless the rest of it would save arrays."""
    z, what = fusion.z, f"activation after {fusion.norm.geometry.layer}"
    nodes = _chain(z)
    ends = _ends(z, nodes)
    for end in reversed(ends):
        if (activation := chain.read(z, end)) is not None:
            # A program of the input alone is only casts.
            fusion.activation = None if len(activation.program) == 1 else activation
            fusion.end = end
            break
    rest = [node for node in nodes if node.index > fusion.end.index and _bends(node)]
    if rest and ends and rest[0].index <= ends[-1].index:
        fusion.activation, fusion.end = None, ends[-1]
        fusion.recomputed = tuple(node for node in nodes if node.index <= fusion.end.index)
        reason = "the kernels cannot run it, so the backward pass recomputes it from x"
        return [omission(what, z, reason)]
    # A square is more likely a part of the next norm or of a loss.
    if fusion.end is z and any(node.is_real and node.primitive != "square" for node in rest):
        return [omission(what, z, "its input is also used elsewhere")]
    return []


def _bends(node: Node) -> bool:
    """Whether it is more than a cast, a sum or a product with a parameter."""
    if node.primitive in ("mul", "div"):
        varying = [each for each in node.operands if not _is_parameter(each, node)]
        return len(varying) > 1 or (node.primitive == "div" and varying == [node.operands[1]])
    return node.primitive not in ("add", "convert_element_type", "copy", "neg", "sub")


def _is_parameter(node: Node, z: Node) -> bool:
    """Whether it is a number, or one for each feature, as the slope of a PReLU."""
    if node.number is not None:
        return True
    own, whole = (sum(size != 1 for size in each.aval.shape) for each in (node.source, z))
    return node.source.is_real and own <= 1 and own < whole


def _chain(z: Node) -> list[Node]:
    """The nodes that are element-wise functions of z and of parameters, in order."""
    found, waiting = {z: None}, [(z.index, z)]
    seen = {z}
    while waiting:
        _, node = heapq.heappop(waiting)
        if node is z or (
            chain.is_elementwise(node)
            and node.aval.shape == z.aval.shape
            and all(each in found or _is_parameter(each, z) for each in node.operands)
        ):
            found[node] = None
            for user in set(node.users) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.index, user))
    return [*found][1:]


def _ends(z: Node, nodes: list[Node]) -> list[Node]:
    """The nodes at which the chain can end: nothing before them is used by anything after."""
    ends, open_uses = [], {z: z.uses}
    for node in nodes:
        for operand in node.operands:
            if operand in open_uses:
                open_uses[operand] -= 1
        is_cast_up = node.primitive == "convert_element_type" and node.aval.dtype.itemsize > 2
        if not any(open_uses.values()) and node.is_real and not is_cast_up:
            ends.append(node)
        open_uses[node] = node.uses
    return ends


def _take_addends(fusion: Fusion, taken: set[Node]) -> list[Omission]:
    norm, x = fusion.norm, fusion.norm.x
    if x in taken or not x.is_real or not _is_add_of_arrays(x) or "pre_residual" in norm.operands:
        return []
    geometry, rank = norm.geometry, norm.rank
    along_rows = geometry.reduced == tuple(range(rank - len(geometry.reduced), rank))
    addends = [operand.operands[0] if operand.widens else operand for operand in x.operands]
    if all(addend.aval.dtype != x.aval.dtype for addend in addends):
        addends = list(x.operands)
    if norm.runs or not along_rows or geometry.layer not in ("layer_norm", "rms_norm"):
        reason = "only a layer or RMS norm along the last axes adds as it reads"
    elif fusion.residual is not None or "residual" in norm.operands:
        reason = "the norm takes the add after it"
    elif any(each.uses == 1 and chain.is_elementwise(each) for each in addends):
        reason = "XLA computes it in one loop with the operation before it, such as a bias"
    else:
        fusion.addends = tuple(addends)
        taken.add(x)
        return []
    return [omission(f"add before {geometry.layer}", x, reason)]
