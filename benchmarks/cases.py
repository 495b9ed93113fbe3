"""What is timed: a layer, a shape, dtypes and options."""

import dataclasses
import math
import tomllib
from pathlib import Path

import jax
import numpy as np

CONFIG = Path(__file__).parents[1] / "configs" / "benchmarks.toml"
GROUPS = 32
EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    layer: str
    shape: tuple[int, ...]
    dtype: str
    out_dtype: str
    channels_first: bool = False
    activation: str | None = None
    residual: bool = False
    mask: bool = False
    per_example: bool = False
    vmap: bool = False

    @property
    def axis(self) -> int:
        return 1 if self.channels_first else -1

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    def __str__(self) -> str:
        dtypes = ">".join(dict.fromkeys((self.dtype, self.out_dtype)))
        return f"{self.layer}, {self.name}, {'x'.join(map(str, self.shape))} {dtypes}"

    def operand_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The arrays to differentiate."""
        features = (self.shape[0], 1, self.channels) if self.per_example else (self.channels,)
        x = jax.ShapeDtypeStruct(self.shape, self.dtype)
        parameter = jax.ShapeDtypeStruct(features, np.promote_types(x.dtype, "float32"))
        types = {"x": x}
        if self.layer not in ("l2", "moments"):
            types["scale"] = parameter
        if self.layer not in ("l2", "moments", "rms", "add_rms"):
            types["bias"] = parameter
        if self.residual or self.layer == "add_rms":
            types["residual"] = x
        return types

    def padding_mask(self) -> np.ndarray | None:
        lengths = np.linspace(0.5, 1, self.shape[0]) * self.shape[1]
        return (np.arange(self.shape[1]) < lengths[:, None])[..., None] if self.mask else None


def _expand(entry: dict) -> list[Case]:
    entry = entry | {"shape": tuple(entry["shape"])}
    pairs = [name.split(">") for name in entry.pop("dtypes", ["float32", "bfloat16"])]
    return [Case(dtype=pair[0], out_dtype=pair[-1], **entry) for pair in pairs]


def suites() -> dict[str, list[Case]]:
    tables = tomllib.loads(CONFIG.read_text(encoding="utf-8-sig"))
    return {
        name: [case for entry in table for case in _expand(entry)] for name, table in tables.items()
    }


def drawn(seed: int, count: int = 16) -> list[Case]:
    """Shapes of 2 to 8 million elements that nobody has tuned for."""
    random, cases = np.random.default_rng(seed), []
    for index in range(count):
        layer = ("batch", "layer", "rms", "group", "instance")[index % 5]
        images = layer not in ("layer", "rms")
        channels = int(2 ** random.uniform(4, 10) if images else 2 ** random.uniform(6, 13))
        channels = GROUPS * math.ceil(channels / GROUPS) if layer == "group" else channels
        batch = int(random.integers(1, 33))
        rest = 2 ** random.uniform(21, 23) / (batch * channels)
        spatial = (math.ceil(rest**0.5),) * 2 if images else (math.ceil(rest),)
        first = images and bool(random.integers(2))
        shape = (batch, channels, *spatial) if first else (batch, *spatial, channels)
        dtype = str(random.choice(["float32", "bfloat16"]))
        cases.append(Case("drawn", layer, shape, dtype, dtype, first))
    return cases
