"""The settings of the digits example, read from TOML."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Callable
from pathlib import Path


class ConfigError(ValueError):
    pass


def _setting(default: object, rule: str, holds: Callable[[object], bool]):
    return dataclasses.field(default=default, metadata={"rule": rule, "holds": holds})


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1


def _count(default: int):
    return _setting(default, "a whole number of at least 1", _is_count)


def _number(default: float, rule: str, holds: Callable[[float], bool]):
    return _setting(default, f"a number {rule}", lambda v: type(v) in (int, float) and holds(v))


@dataclasses.dataclass(frozen=True)
class Model:
    widths: tuple[int, ...] = _setting(
        (32, 64),
        "a list of whole numbers of at least 1",
        lambda value: isinstance(value, list) and bool(value) and all(map(_is_count, value)),
    )
    blocks: int = _count(1)
    momentum: float = _number(0.9, "from 0 to 1", lambda value: 0 <= value <= 1)
    dtype: str = _setting(
        "float32", '"float32" or "bfloat16"', lambda value: value in ("float32", "bfloat16")
    )


@dataclasses.dataclass(frozen=True)
class Training:
    epochs: int = _count(20)
    batch_size: int = _count(128)
    learning_rate: float = _number(0.01, "above 0", lambda value: 0 < value < math.inf)
    weight_decay: float = _number(0.01, "of at least 0", lambda value: 0 <= value < math.inf)
    held_out: float = _number(0.2, "from 0.01 to 0.99", lambda value: 0.01 <= value <= 0.99)
    devices: int = _count(1)


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int = _setting(
        0, "a whole number from 0 to 2^32 - 1", lambda v: type(v) is int and 0 <= v < 2**32
    )
    model: Model = Model()
    training: Training = Training()


def _keys(kind: type, prefix: str = "") -> list[str]:
    found = []
    for field in dataclasses.fields(kind):
        found.append(prefix + field.name)
        found += [] if field.metadata else _keys(field.type, f"{field.name}.")
    return found


def _build(kind: type, table: dict, prefix: str = ""):
    fields, values = {field.name: field for field in dataclasses.fields(kind)}, {}
    for key, value in table.items():
        if key not in fields:
            known = {name.split(".")[-1]: name for name in _keys(Config)}
            close = difflib.get_close_matches(key.lower(), known, 1)
            hint = (
                f"Did you mean {known[close[0]]}?" if close else f"Use one of {', '.join(fields)}."
            )
            raise ConfigError(f"unknown key {prefix + key!r}. {hint}")
        rules = fields[key].metadata
        if not rules and isinstance(value, dict):
            values[key] = _build(fields[key].type, value, f"{key}.")
        elif rules and rules["holds"](value):
            values[key] = tuple(value) if isinstance(value, list) else value
        else:
            rule = rules.get("rule", f"a table, headed [{key}]")
            raise ConfigError(f"{prefix}{key} must be {rule}, but is {value!r}.")
    return kind(**values)


def load(path: Path) -> Config:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError("is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"is not valid TOML: {error}.") from None
    config = _build(Config, table)
    if config.training.batch_size % config.training.devices:
        raise ConfigError(
            f"training.batch_size = {config.training.batch_size} must be a multiple of "
            f"training.devices = {config.training.devices}."
        )
    return config
