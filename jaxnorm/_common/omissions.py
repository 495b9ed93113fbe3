"""Carries what `fuse` left as it is, and why, to `which_implementation`."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Omission(NamedTuple):
    what: str
    shape: tuple[int, ...]
    dtype: str
    reason: str


_collected: contextvars.ContextVar[list[Omission]] = contextvars.ContextVar("omissions")


@contextlib.contextmanager
def collected() -> Iterator[list[Omission]]:
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)


def report(omissions: Iterable[Omission]) -> None:
    _collected.get([]).extend(omissions)
