"""Settings of a paired run: its arms, its grid and its seeds."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from prime_rl.configs.base import Section
from prime_rl.configs.secrets import holds_secret
from prime_rl.configs.shared import ACTIONS, FolderName, Seed
from prime_rl.configs.tree import flatten, merge, nest, replace_leaves
from prime_rl.errors import UserError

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


WARM_UP = "warm-up"
MAX_RUNS = 1000  # every arm is checked before the first starts, and they run one at a time
UNSET = "None"  # as in a flag; TOML has no null
SHARED_KEYS = {*ACTIONS, "paired", "slurm", "run", "output_dir", "seed"}  # no arm has its own


def _may_vary(key: str) -> str:
    if key == "seed":
        raise ValueError("give the seeds as `paired.seeds`")
    if key.partition(".")[0] in SHARED_KEYS:
        raise ValueError("all arms share this key")
    return key


def _distinct_values(values: Any) -> Any:
    """Its messages quote only numbers, since any text may be a secret."""
    if not isinstance(values, list) or not values:
        raise ValueError("this must be a list of one value or more")
    if len(values) > MAX_RUNS:
        raise ValueError(f"this has {len(values):,} values, and a pair may have at most {MAX_RUNS:,} runs")
    labels = [value_label(value) for value in values]
    for index, value in enumerate(values):
        if labels[index] in labels[:index]:
            raise ValueError(f"{value if isinstance(value, int | float) else f'item {index + 1}'} is in the list twice")
    return values


def _with_whole_lists(table: Any) -> Any:
    """In an arm, whole items that are numbered from 0 are the whole list. Any other number edits the base's item."""
    if not isinstance(table, dict):
        return table
    if not any(map(str.isdecimal, table)):
        return {name: _with_whole_lists(value) for name, value in table.items()}
    items = [table.get(str(index)) for index in range(len(table))]
    return merge(None, table) if all(map(_is_whole, items)) else table


def _is_whole(item: Any) -> bool:
    """A plain value, or a source with its name and its taskset."""
    return {"name", "env.taskset.id"} <= flatten(item).keys() if isinstance(item, dict) else item is not None


Grid = dict[Annotated[str, AfterValidator(_may_vary)], Annotated[list[Any], BeforeValidator(_distinct_values)]]


@dataclass(frozen=True)
class PlannedArm:
    """A named arm at one point of the grid. A pair may lack either."""

    name: str
    named_arm: str | None
    point: Point
    overrides: dict[str, Any]  # of both


class PairedConfig(Section):
    """Run several arms one after the other, then compare them. There may be 1,000 runs at most."""

    arms: dict[FolderName, dict[str, Any]] = Field(
        {},
        description="A table for each arm, with the keys in which it differs. They win over flags and the grid. "
        "`false` drops an arm.",
    )
    grid: Grid = Field(
        {}, description="Dotted keys with lists of values. Every arm runs with every combination. `false` drops a key."
    )
    seeds: list[Seed] = Field([], description="Run each arm with each. Unset: the run's seed.")
    baseline: str | None = Field(None, description="The arm to compare the others with. Unset: the first.")
    warm_up: bool = Field(True, description="First run and discard one step, to warm the caches.")
    plain_names: bool = Field(False, description="Name arms by their values, even secret ones.")

    def planned_arms(self) -> list[PlannedArm]:
        """Point by point. An arm that sets a key of the grid itself is not repeated for that key's values."""
        planned = {}
        tables, grid = replace_leaves([self.arms, self.grid], UNSET, None)
        for whole in points(grid):
            for arm, table in tables.items() or [(None, {})]:
                point = {key: value for key, value in whole.items() if not decides(table, key, grid[key])}
                labels = {key: self._label(key, grid[key], value) for key, value in point.items()}
                name = point_name(arm, labels, grid)
                planned[name] = PlannedArm(name, arm, point, merge(table, as_tables(point), keep_edits=True))
        return list(planned.values())

    def refuse_moved_secrets(self, earlier_grid: dict[str, list[Any]]) -> None:
        """On a resume, or a finished run would stand for another value."""
        for key, earlier in earlier_grid.items():
            values = self.grid.get(key, [])
            kept = [value for value in earlier if value in values]
            if any(self._label(key, values, value) != self._label(key, earlier, value) for value in kept):
                raise UserError(
                    f"The arms are named by their places in paired.grid.{key}. "
                    "Keep its order, and add new values at its end."
                )

    def _label(self, key: str, values: list[Any], value: Any) -> Any:
        """A secret goes by its place in the list."""
        return f"value{values.index(value) + 1}" if not self.plain_names and holds_secret(value, [key]) else value

    @field_validator("arms", "grid", mode="before")
    @classmethod
    def _without_dropped_entries(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return {} if table is None or table is False else table
        kept = {name: entry for name, entry in table.items() if entry is not None and entry is not False}
        return replace_leaves(kept, None, UNSET)

    @field_validator("arms")
    @classmethod
    def _numbered_lists(cls, arms: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {arm: {key: _with_whole_lists(value) for key, value in table.items()} for arm, table in arms.items()}

    @field_validator("grid", mode="before")
    @classmethod
    def _by_dotted_key(cls, grid: Any) -> Any:
        return dotted_keys(grid) if isinstance(grid, dict) else grid

    @model_validator(mode="after")
    def _arms_are_comparable(self) -> Self:
        if len(self.arms) < 2 and not self.grid:
            raise ValueError("there is nothing to compare; give at least 2 `arms`, or a `grid`")
        factors = len(self.arms) or 1, math.prod(map(len, self.grid.values())), len(self.seeds) or 1
        if math.prod(factors) > MAX_RUNS:
            counts = " x ".join(f"{count:,}" for count in factors)
            raise ValueError(f"arms x grid points x seeds is {counts}, and a pair may have at most {MAX_RUNS:,} runs")
        if WARM_UP in self.arms:
            raise ValueError(f"{WARM_UP!r} is taken; give that arm another name")
        for arm, overrides in self.arms.items():
            if shared := overrides.keys() & SHARED_KEYS:
                raise ValueError(f"arm {arm!r} sets {min(shared)}, which all arms share")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds has a repeat")
        planned = self.planned_arms()
        if idle := [key for key in self.grid if not any(key in arm.point for arm in planned)]:
            raise ValueError(f"every arm sets {idle[0]} itself, so the grid's values for it would never be used")
        names = dict.fromkeys([*self.arms, *(arm.name for arm in planned)])
        if self.baseline is not None and self.baseline not in names:
            raise ValueError(f"the baseline {self.baseline!r} is not an arm. The arms: {'; '.join(names)}")
        return self
