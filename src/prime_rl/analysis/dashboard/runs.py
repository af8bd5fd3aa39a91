"""The runs that the page serves, with their names, colours and curves."""

import itertools
import os
import re
import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from prime_rl.analysis.arms import color_numbers
from prime_rl.analysis.measures import CURVES, curves_with
from prime_rl.analysis.runs import Progress, StoredRun, require_runs, run_folders
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import MetricsReader, points_of


class Color(msgspec.Struct, frozen=True):
    """The colour that a run has, unless the page has given it to another that is overlaid with it."""

    number: int
    family: str  # the seeds of an arm share it, and are drawn in shades of one colour


class Entry(msgspec.Struct, frozen=True):
    name: str
    color: Color
    progress: Progress


class Runs:
    """The runs at or beneath some folders, by name. One that starts later is found too."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._roots = list(map(require_runs, paths))
        self._base = Path(os.path.commonpath(self._roots))
        self._colors: dict[str, Color] = {}  # by name, in the order in which the runs appeared
        self._lock = threading.Lock()

    def all(self) -> dict[str, RunFolder]:
        return {self._name(folder.path): folder for root in self._roots for folder in run_folders(root)}

    def named(self, name: str) -> RunFolder:
        """Look a name up. It is never joined to a path, so a request can't reach another folder."""
        runs = self.all()
        if name not in runs:
            raise UserError(f"This dashboard serves no run named {name!r}. It serves: {', '.join(runs) or 'none'}.")
        return runs[name]

    def entries(self) -> list[Entry]:
        """List the runs. One that has just appeared comes last, and changes no other's colour."""
        with self._lock:
            runs = self.all()
            known = {name: color for name, color in self._colors.items() if name in runs}
            new = [name for name in runs if name not in known]
            of_arms = _colors_of_arms(runs) if new else {}
            taken = {color.number for color in (known | of_arms).values()}
            free = (number for number in itertools.count() if number not in taken)
            self._colors = colors = known | {name: of_arms.get(name) or Color(next(free), name) for name in new}
        return [Entry(name, color, StoredRun(runs[name]).progress()) for name, color in colors.items()]

    def _name(self, path: Path) -> str:
        return path.name if path == self._base else str(path.relative_to(self._base))


def _colors_of_arms(runs: dict[str, RunFolder]) -> dict[str, Color]:
    """Give each run of a pair the colour that its arm has in the pair's report."""
    pairs: dict[Path, dict[str, str]] = {}
    for name, folder in runs.items():
        with suppress(UserError):  # `progress` tells of it
            if arm := StoredRun(folder).info.arm:
                pairs.setdefault(folder.path.parent, {})[name] = arm
    colors: dict[str, Color] = {}
    for home, arms in pairs.items():
        with suppress(UserError, OSError, RecursionError):
            numbers = color_numbers(StoredRun(RunFolder(home)).pair, arms.values())
            colors |= {name: Color(numbers[arm], f"{Path(name).parent}:{arm}") for name, arm in arms.items()}
    return colors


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
