"""A grid of settings: its points, and a name for each that is fit for a folder."""

import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from typing import Any

from prime_rl.configs.tree import flatten, merge, nest

Point = dict[str, Any]  # a value for each dotted key

VAGUE_KEYS = ("type", "name", "id", "path", "interval")  # they say little without their table
MAX_VALUE_CHARACTERS = 32
MAX_NAME_CHARACTERS = 110  # which leaves room for the seed in a run's name


def dotted_keys(grid: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `a.b = [...]` as tables and `"a.b" = [...]` as one key. Both mean the same here."""
    flat: dict[str, Any] = {}
    for name, values in grid.items():
        is_table = isinstance(values, Mapping) and values
        flat |= dotted_keys(values, f"{prefix}{name}.") if is_table else {prefix + name: values}
    return flat


def points(grid: Mapping[str, list[Any]]) -> Iterator[Point]:
    """The last key changes fastest. An empty grid has one point, which sets nothing."""
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def as_tables(point: Point) -> dict[str, Any]:
    tables = (nest(key.split("."), value) for key, value in point.items())
    return reduce(lambda merged, table: merge(merged, table, keep_edits=True), tables, {})


def decides(table: Mapping[str, Any], key: str, values: list[Any]) -> bool:
    """Whether a table sets what a key of the grid would, or switches off a table around it."""
    varied = {leaf for value in values for leaf in flatten(value, f"{key}.")}
    own = flatten(table)
    switched_off = tuple(f"{name}." for name, value in own.items() if value is None or value is False)
    return any(leaf in own or leaf.startswith(switched_off) for leaf in varied)


def point_name(arm: str | None, point: Point, keys: Collection[str]) -> str:
    """Such as `replay,lr=0.0001`. No other value has a say, so a name outlives additions to the lists."""
    parts = [f"{_key_label(key, keys)}={value_label(value)}" for key, value in point.items()]
    name = ",".join(filter(None, [arm, *parts]))
    return _shortened(name, name, MAX_NAME_CHARACTERS) if point and len(name) > MAX_NAME_CHARACTERS else name


def value_label(value: Any) -> str:
    """A number or a word as it is. Of anything else, the readable end and a digest."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    if isinstance(value, float):
        return text.removesuffix(".0")
    if value is None:
        return "unset"
    if re.fullmatch(r"[\w.+-]+", text, re.ASCII) and len(text) <= MAX_VALUE_CHARACTERS:
        return text
    end = re.split("[/@]", text.rstrip("/"))[-1]  # of a path or an address, without its login
    return _shortened(_slug(end), text, MAX_VALUE_CHARACTERS)


def _key_label(key: str, keys: Collection[str]) -> str:
    """The shortest end of a key that no other key has."""
    parts = key.split(".")
    ends = (".".join(parts[-count:]) for count in range(1, len(parts)))
    others = [f".{other}" for other in keys if other != key]
    own = (end for end in ends if end not in VAGUE_KEYS and not any(other.endswith(f".{end}") for other in others))
    return _slug(next(own, key))


def _slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII).strip("_.")


def _shortened(readable: str, whole: str, length: int) -> str:
    return f"{readable[: length - 7]}-{hashlib.sha256(whole.encode()).hexdigest()[:6]}"
