"""A run's metrics as curves, kept up with `metrics.jsonl` as it grows."""

import re
import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from prime_rl.compare.measures import CURVES, curves_with
from prime_rl.errors import UserError
from prime_rl.monitors.metrics import MetricsReader, points_of

REWARD_PART = re.compile(r"train/([^/]+)/rewards/(.+)/mean")


class Curves(msgspec.Struct, frozen=True):
    names: list[str]  # of all the run's metrics
    points: dict[str, list[tuple[int, float]]]  # of the chosen ones: steps, ascending, with their values
    errors: dict[str, dict[int, float]]  # their standard errors by step, where the run logged any
    titles: dict[str, str]
    problem: str  # with the file


class CurveCache:
    """A run's metrics by name, in arrays that take a small part of the memory of its rows."""

    def __init__(self, path: Path) -> None:
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # a step, its value, the next step...
        self._reader, self._lock = MetricsReader(path, on_restart=self._columns.clear), threading.Lock()

    def curves(self, chosen: Sequence[str], samplings: Sequence[str] = ()) -> Curves:
        """Give the chosen metrics' curves, or else those of a comparison's report and the parts of the reward."""
        with self._lock:
            problem = self._catch_up()
            parts = {name: f"Reward: {match[2]}" for name in self._columns if (match := REWARD_PART.fullmatch(name))}
            rewards = {name: title for name, title in curves_with(samplings).items() if name.endswith("reward/mean")}
            titles = rewards | (parts if len(parts) > 1 else {}) | CURVES
            points = {name: sorted(self._by_step(name).items()) for name in chosen or titles if name in self._columns}
            errors = {name: self._by_step(f"{name.removesuffix('/mean')}/stderr") for name in points}
            return Curves(list(self._columns), points, errors, parts | titles, problem)

    def _by_step(self, name: str) -> dict[int, float]:
        column = self._columns.get(name, array("d"))
        return dict(zip(map(int, column[::2]), column[1::2], strict=True))

    def _catch_up(self) -> str:
        """Read the new lines. Returns what is wrong with the file, if anything is."""
        try:
            for row in self._reader.new_rows():
                for name, step, value in points_of(row):
                    self._columns[name].fromlist([step, value])
        except UserError as error:
            return str(error)
        if not (lines := self._reader.damaged_lines):
            return ""
        more = f" and {len(lines) - 1} more" if lines[1:] else ""
        return f"{self._reader.path} is damaged at line {lines[0]}{more}. The curves leave out what can't be read."
