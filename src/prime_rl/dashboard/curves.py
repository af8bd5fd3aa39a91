"""A run's metrics as curves, kept up with `metrics.jsonl` as it grows."""

import os
import re
import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from prime_rl.compare.measures import CURVES, curves_with
from prime_rl.monitors.metrics import parse_row, points_of

REWARD_PART = re.compile(r"train/([^/]+)/rewards/(.+)/mean")


class Curves(msgspec.Struct, frozen=True):
    names: list[str]  # of all the run's metrics
    points: dict[str, list[tuple[int, float]]]  # of the chosen ones: steps, ascending, with their values
    errors: dict[str, dict[int, float]]  # their standard errors by step, where the run logged any
    titles: dict[str, str]
    problem: str  # with the file


class MetricsFile:
    """Reads each line once, unless the file changes other than by growing, as on a resume."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._forget()

    def curves(self, chosen: Sequence[str], samplings: Sequence[str] = ()) -> Curves:
        """With none chosen, those of a comparison's report, and the parts of the reward. `samplings` are the evals'."""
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

    def _forget(self) -> None:
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # a step, its value, the next step...
        self._status: os.stat_result | None = None
        self._offset, self._last_line, self._lines = 0, b"", 0
        self._damaged: list[int] = []  # the numbers of lines

    def _catch_up(self) -> str:
        """Read the new lines. Returns what is wrong with the file, if anything is."""
        try:
            with self._path.open("rb") as file:
                if not self._continues(file, status := os.fstat(file.fileno())):
                    self._forget()
                self._status = status
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):  # the run is writing it
                        break
                    self._add(line)
        except OSError as error:
            self._forget()
            return "" if isinstance(error, FileNotFoundError) else f"Can't read {self._path}: {error.strerror}"
        if not self._damaged:
            return ""
        more = f" and {len(self._damaged) - 1} more" if self._damaged[1:] else ""
        return f"{self._path} is damaged at line {self._damaged[0]}{more}. The curves leave out what can't be read."

    def _continues(self, file: BinaryIO, now: os.stat_result) -> bool:
        """A new file can get the number of one that was deleted, so the last line that was read is checked too."""
        if not (then := self._status) or now.st_ino != then.st_ino:
            return False
        file.seek(self._offset - len(self._last_line))
        is_edited = now.st_size <= then.st_size and now.st_mtime_ns != then.st_mtime_ns
        return not is_edited and file.read(len(self._last_line)) == self._last_line

    def _add(self, line: bytes) -> None:
        self._offset, self._last_line, self._lines = self._offset + len(line), line, self._lines + 1
        if row := parse_row(line):
            for name, step, value in points_of(row):
                self._columns[name].fromlist([step, value])
        elif line.strip():
            self._damaged.append(self._lines)
