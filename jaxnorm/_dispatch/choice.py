"""Which back end a pass gets, and why."""

from typing import NamedTuple

import jax

from jaxnorm._backends import mosaic, numba
from jaxnorm._dispatch import shards
from jaxnorm._maths.problem import Arrays, Implementation, Pass

MOSAIC_PLATFORM = "cuda"


class Program(NamedTuple):
    """What lowering knows about a program."""

    platform: str
    partitioned: bool
    explicit: bool
    """Whether every array's type tells how it is partitioned."""
    exported: bool


class Choice(NamedTuple):
    """The implementation that one pass of one layer gets."""

    layer: str
    direction: str
    """Either "forward" or "backward"."""
    shape: tuple[int, ...]
    dtype: str
    implementation: Implementation
    reason: str

    def __str__(self) -> str:
        array = f"{self.dtype}{list(self.shape)}"
        return f"{self.layer} {self.direction} on {array}: {self.implementation} ({self.reason})"


class Record:
    """Collects the choices made while it is the value of `recording`."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []


recording = jax.make_user_context(None)
"""The current `Record`. JAX's caches are keyed on it, so a new one sees every pass lowered anew."""


def record_choice(
    request: Pass, x: jax.Array | jax.ShapeDtypeStruct, implementation: Implementation, reason: str
) -> None:
    choice = Choice(
        request.problem.layer, request.direction, x.shape, x.dtype.name, implementation, reason
    )
    if recording.value is not None and choice not in recording.value.choices:
        recording.value.choices.append(choice)


def considers_kernels(request: Pass, program: Program) -> bool:
    """Whether this kind of program gets kernels, where there are any for its arrays."""
    return request.problem.implementation != "xla" and _why_not_here(request, program) is None


def choose(request: Pass, avals: Arrays, program: Program) -> Implementation:
    """The named implementation, or an error; with none named, the fastest that can serve."""
    if request.linear and request.direction == "forward":
        return "xla"  # An element-wise step of a higher derivative, for XLA to fuse with the rest.
    implementation, reason = _decide(request, avals, program)
    record_choice(request, avals.x, implementation, reason)
    return implementation


def _decide(request: Pass, avals: Arrays, program: Program) -> tuple[Implementation, str]:
    """The implementation, and the reason for it. Loads the Numba kernel, as that can fail."""
    named = request.problem.implementation
    if avals.x.size == 0:
        return "xla", "x is empty"
    if named == "xla":
        return "xla", "asked for"
    backend, local = mosaic if named == "mosaic" else numba, shards.local_types(avals)
    reason = _why_not_here(request, program) or backend.unsupported_reason(request, local)
    if reason is None and backend is numba:
        try:
            numba.load(request, local)
        except numba.KernelError as error:
            reason = f"the kernel could not be loaded ({error})"
            if named is None:
                numba.warn_once(error)
    if reason is None:
        return named or "numba", "asked for" if named else "the fastest for this array on a CPU"
    if named is None:
        return "xla", reason
    raise ValueError(
        f"{request.problem.layer}: implementation={named!r} cannot serve x of shape "
        f"{avals.x.shape}: {reason}. Pass implementation=None to use XLA where the kernels do not "
        "apply."
    )


def _why_not_here(request: Pass, program: Program) -> str | None:
    """The Mosaic kernels run only when named: no GPU has yet shown them to be right and faster."""
    if program.exported:
        return "an exported program must run without jaxnorm"
    if request.problem.implementation == "mosaic":
        if program.platform != MOSAIC_PLATFORM:
            return "the Mosaic kernels run on an NVIDIA GPU only"
    elif program.platform != "cpu":
        return "the Numba kernels run on a CPU only"
    if program.partitioned and not program.explicit:
        return (
            "the program is partitioned automatically, and a kernel would gather x. Use shard_map "
            "or an explicit mesh"
        )
    return None
