"""Counts passes over memory in programs compiled for an H100, with no GPU at hand.

A pass reads or writes as many bytes as x has. The count is static: it adds up the operands and the
results of every kernel, with slices rounded up to sectors of 32 bytes, and knows nothing of caches.
It needs JAX's CUDA plugin, and `JAX_PLATFORMS=cpu`.
"""

import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from benchmarks import jax_contenders, timing
from benchmarks.cases import Case

_DEVICE = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3352 * 10**9,
    **{
        f"block_dim_limit_{axis}": n for axis, n in {"x": 2**31 - 1, "y": 65535, "z": 65535}.items()
    },
    **{f"thread_dim_limit_{axis}": n for axis, n in {"x": 1024, "y": 1024, "z": 64}.items()},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
}
CAPABILITIES = {"A100": (8, 0), "L4": (8, 9), "T4": (7, 5)}
"""Other cards. To see whether a program compiles for one, the rest of the H100 can stay."""
_SECTOR = 32
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_LINE = re.compile(r"%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<op>[\w-]+)\((?P<operands>.*?)\)")


def case(layer: str, shape: tuple[int, ...], **options) -> Case:
    name = " ".join(key if value is True else value for key, value in options.items())
    return Case(name or "plain", layer, shape, "bfloat16", "bfloat16", **options)


CASES = [
    case("batch", (64, 56, 56, 256)),
    case("batch", (64, 56, 56, 256), activation="relu"),
    case("layer", (8, 2048, 4096)),
    case("layer", (32, 512, 768)),
    case("rms", (8, 2048, 4096)),
    case("group", (16, 64, 64, 320)),
    case("group", (16, 64, 64, 320), activation="silu"),
]
FURTHER_CASES = [
    case("layer", (32, 512, 768), activation="gelu"),
    case("batch", (64, 56, 56, 256), activation="relu", residual=True),
    case("add_rms", (8, 2048, 4096)),
    case("layer", (8, 2048, 4096), mask=True),
    case("batch", (32, 1000, 512), mask=True),
    case("layer", (262144, 64)),
]


class _Instruction(NamedTuple):
    op: str
    type: str
    operands: list[str]
    line: str

    @property
    def size(self) -> int:
        return _bytes(self.type)

    @property
    def itemsize(self) -> int:
        return _bytes(self.type.split("[")[0] + "[]")


def _bytes(types: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    )


def _computations(text: str) -> dict[str, dict[str, _Instruction]]:
    found = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M):
        matches = ((_LINE.search(line), line) for line in body.splitlines())
        found["ENTRY" if entry else name] = {
            m["name"]: _Instruction(
                m["op"], m["type"], re.findall(r"%([\w.-]+)", m["operands"]), line
            )
            for m, line in matches
            if m
        }
    return found


def _fraction_sliced(line: str, source: str, itemsize: int) -> float:
    """The share of its source's sectors that a slice touches."""
    sizes = map(int, re.search(r"\[([\d,]*)\]", source)[1].split(","))
    spans = re.findall(r"\[(\d+):(\d+)(?::(\d+))?\]", line)
    fraction, run = 1.0, itemsize
    for size, (start, end, step) in reversed(list(zip(sizes, spans, strict=True))):
        taken = len(range(int(start), int(end), int(step or 1)))
        pieces, piece = (taken, run) if step else (1, taken * run)
        run *= size
        fraction *= min(1, pieces * math.ceil(piece / _SECTOR) * _SECTOR / run)
    return fraction


def _fraction_gathered(gather: _Instruction, source: str, itemsize: int) -> float:
    """The share of its source's sectors that a gather touches."""
    sizes = [int(size) for size in re.search(r"\[([\d,]*)\]", source)[1].split(",")]
    window = [int(size) for size in re.search(r"slice_sizes=\{([\d,]*)", gather.line)[1].split(",")]
    run = itemsize
    for size, taken in reversed(list(zip(sizes, window, strict=True))):
        run *= taken
        if taken < size:
            break
    runs = gather.size / gather.itemsize * itemsize / run
    return runs * math.ceil(run / _SECTOR) * _SECTOR / (math.prod(sizes) * itemsize)


def _fraction_read(body: dict[str, _Instruction], name: str, itemsize: int) -> float:
    """Less than 1 where a fusion only takes slices of a value, or of what it computes from it."""

    def by(user: str) -> float:
        if body[user].op == "gather" and body[user].operands[0] == name:
            return _fraction_gathered(body[user], body[name].type, itemsize)
        if body[user].op not in ("slice", "bitcast", "convert", "add", "reduce-precision"):
            return 1
        share = _fraction_read(body, user, itemsize) or 1
        if body[user].op == "slice":
            share *= _fraction_sliced(body[user].line, body[name].type, itemsize)
        return share

    return min(1, sum(by(user) for user in body if name in body[user].operands))


def traffic(text: str) -> dict[str, float]:
    """The bytes that each kernel of an optimized HLO module moves."""
    computations = _computations(text)
    entry, moved = computations["ENTRY"], {}
    for name, kernel in entry.items():
        fractions = [1.0] * len(kernel.operands)
        if kernel.op == "slice":
            fractions = [
                _fraction_sliced(kernel.line, entry[kernel.operands[0]].type, kernel.itemsize)
            ]
        elif kernel.op == "fusion":
            body = computations[re.search(r"calls=%([\w.-]+)", kernel.line)[1]]
            for inner, instruction in body.items():
                if number := re.search(r" parameter\((\d+)\)", instruction.line):
                    fractions[int(number[1])] = _fraction_read(body, inner, instruction.itemsize)
        if kernel.op not in _FREE:
            reads = zip(kernel.operands, fractions, strict=True)
            moved[name] = kernel.size + sum(entry[operand].size * part for operand, part in reads)
    return moved


def devices(count: int = 1, card: str = "H100") -> list[jax.Device]:
    """Devices that programs can be compiled for, and not run on."""
    device = dict(_DEVICE)
    if card != "H100":
        major, minor = CAPABILITIES[card]
        device["cuda_compute_capability"] = f"{{ major: {major} minor: {minor} }}"
    target = (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in device.items())} }} "
        f'platform_name: "CUDA" device_description_str: {device["name"]} '
        "dnn_version_info { major: 9 minor: 12 }"
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def compile_step(forward: jax_contenders.Function, arrays: dict, card: str = "H100") -> str:
    """Forward and backward, with a barrier between them that stands for the rest of a network."""

    def step(arrays, dy):
        y, pull_back = jax.vjp(forward, arrays)
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, pull_back(dy)

    dy = jax.jit(forward).eval_shape(arrays)
    # Pallas asks the default device which architecture to compile for.
    with jax.default_device(devices(card=card)[0]):
        return jax.jit(step).lower(arrays, dy).compile().as_text()


def passes(case: Case, forward: jax_contenders.Function) -> float:
    arrays = case.operand_types()
    size = arrays["x"].size * arrays["x"].dtype.itemsize
    return sum(traffic(compile_step(forward, arrays)).values()) / size


if __name__ == "__main__":
    timing.header("Passes, forward + backward", "jaxnorm", "Flax")
    for each in CASES + FURTHER_CASES:
        both = jax_contenders.function(each, None), jax_contenders.module(each, "linen", False)
        timing.row([each, *(f"{passes(each, forward):.2f}" for forward in both)])
