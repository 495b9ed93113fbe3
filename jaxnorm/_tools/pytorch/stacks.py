"""Finds the numbered keys of layers that `scan` or `vmap` has stacked.

A template is a prefix of keys with {} in the place of each layer number, as in "layers.{}.norm.".
"""

import collections
import itertools
import math
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from jaxnorm._common.checks import Shape
from jaxnorm._tools.pytorch.slots import Misfit, Slot

_NUMBER = re.compile(r"(\d+)")
# A number with the separator that comes with it: "{}.norm", "layers.{}", "block_{}" or "bn{}".
_PLACE = re.compile(r"^(\{\}\.)+|[._]?\{\}")


class Stack(NamedTuple):
    """The prefix of each layer's keys, in row-major order. A plain layer has the shape ()."""

    prefixes: list[str]
    shape: Shape = ()


def find(
    prefix: str, slot: Slot, axis: int, keys: Iterable[str], taken: Container[str]
) -> Stack | None:
    """The numbered prefixes that fill this slot, whose layers lie along `axis`, if there are any.

    `prefix` is a template, or one with its numbers left out. `taken` has the prefixes of the
    model's plain layers, such as a first block that differs from the stacked ones.
    """
    owners = {
        key.removesuffix(name) for key in keys for name in slot.names if key.endswith(f".{name}")
    }
    found: dict[str, dict[Shape, str]] = collections.defaultdict(dict)
    for owner in owners:
        for template, numbers in _templates(owner, slot.old.ndim - 1):
            if owner not in taken and prefix in (template, _PLACE.sub("", template)):
                found[template][numbers] = owner
    fitting = {}
    for template, members in sorted(found.items()):
        shape = tuple(len(set(numbers)) for numbers in zip(*members, strict=True))
        if slot.old.shape[axis:][: len(shape)] == shape and math.prod(shape) == len(members):
            fitting[template] = Stack([members[numbers] for numbers in sorted(members)], shape)
    if len(fitting) > 1:
        raise Misfit(
            f"could be numbered as {' or '.join(map(repr, fitting))}. Have `rename` put {{}} where "
            "the layer's number goes"
        )
    if found and not fitting:
        template = min(found)
        raise Misfit(
            f"is numbered as {template!r} for {len(found[template])} layers, but the variable has "
            f"shape {slot.old.shape}, with its layers along stack_axis={axis}"
        )
    return next(iter(fitting.values()), None)


def _templates(prefix: str, most: int) -> Iterable[tuple[str, Shape]]:
    """Each way to take up to `most` numbers out of a prefix, and those numbers."""
    parts = _NUMBER.split(prefix)
    for count in range(1, most + 1):
        for places in itertools.combinations(range(1, len(parts), 2), count):
            template = "".join("{}" if at in places else part for at, part in enumerate(parts))
            yield template, tuple(int(parts[at]) for at in places)
