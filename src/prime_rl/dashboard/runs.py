"""The runs that the page serves, with their names and colours."""

import itertools
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from prime_rl.compare.report_colors import color_numbers
from prime_rl.compare.runs import Progress, StoredRun, require_runs, run_folders
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder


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
