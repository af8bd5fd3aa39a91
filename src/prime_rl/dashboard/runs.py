"""The runs that the page serves, and how far each has got. The page asks every few seconds, so this reads little."""

import itertools
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from prime_rl.compare.report_colors import color_numbers
from prime_rl.compare.runs import MAX_DEPTH, pair_table, read_settings
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.monitors.metrics import parse_row
from prime_rl.monitors.settings import eval_samplings, sources_with_teachers
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import RunInfo

TAIL_BYTES = 2**17  # of metrics.jsonl: room for a whole line and a half-written one


class Settings(msgspec.Struct, frozen=True):
    """Those of a run that the page depends on. Any may be missing, which costs no curves or rollouts."""

    max_steps: int | None = None
    keep_batches: int | None = None
    model: str | None = None
    eval_samplings: list[str] = []
    sources_with_teachers: set[str] = set()
    problem: str = ""  # why they are missing


class Progress(msgspec.Struct, frozen=True):
    step: int | None  # at which it finished, or else the last that was logged. None if that can't be read
    written: float  # when the run last wrote something that the page shows, in seconds since 1970
    max_steps: int | None
    finished: bool
    early_finish: str | None
    problems: list[str]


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
        for path in paths:
            if not path.is_dir():
                raise UserError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
            if not _beneath(path):
                raise UserError(f"{path} holds no runs. A run's folder has a run.json.")
        self._roots = [path.resolve() for path in paths]
        self._base = Path(os.path.commonpath(self._roots))
        self._colors: dict[str, Color] = {}  # by name, in the order in which the runs appeared
        self._lock = threading.Lock()

    def all(self) -> dict[str, RunFolder]:
        paths = (path for root in self._roots for path in _beneath(root))
        return {self._name(path): RunFolder(path) for path in paths}

    def named(self, name: str) -> RunFolder:
        """A name is only ever looked up, never joined to a path, so a request can't reach another folder."""
        runs = self.all()
        if name not in runs:
            raise UserError(f"This dashboard serves no run named {name!r}. It serves: {', '.join(runs) or 'none'}.")
        return runs[name]

    def entries(self) -> list[Entry]:
        """A run that has just appeared comes last, and changes no other's colour."""
        with self._lock:
            runs = self.all()
            known = {name: color for name, color in self._colors.items() if name in runs}
            new = [name for name in runs if name not in known]
            of_arms = _colors_of_arms(runs) if new else {}
            taken = {color.number for color in (known | of_arms).values()}
            free = (number for number in itertools.count() if number not in taken)
            self._colors = colors = known | {name: of_arms.get(name) or Color(next(free), name) for name in new}
        return [Entry(name, color, progress(runs[name])) for name, color in colors.items()]

    def _name(self, path: Path) -> str:
        return path.name if path == self._base else str(path.relative_to(self._base))


def _beneath(path: Path, depth: int = MAX_DEPTH) -> list[Path]:
    """Unlike `compare`, this takes a run that has logged nothing yet or can't be read, and reads no metrics."""
    folder = RunFolder(path)
    is_ours = os.path.lexists(folder.marker)
    if is_ours and os.path.lexists(folder.metrics):
        return [path]
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK) and path.name != folder.config.parent.name:
        return [path]  # it may be a run, which must not vanish without a word
    children = sorted(child for child in path.glob("[!.]*") if os.path.isdir(child)) if depth else []
    return [run for child in children for run in _beneath(child, depth - 1)] or [path] * is_ours


def _colors_of_arms(runs: dict[str, RunFolder]) -> dict[str, Color]:
    """Each run of a pair gets the colour that its arm has in the pair's report."""
    pairs: dict[Path, dict[str, str]] = {}
    for name, folder in runs.items():
        with suppress(UserError):  # `progress` tells of it
            if arm := read_record(folder.marker, RunInfo).arm:
                pairs.setdefault(folder.path.parent, {})[name] = arm
    colors: dict[str, Color] = {}
    for home, arms in pairs.items():
        with suppress(UserError, OSError, RecursionError):
            numbers = color_numbers(pair_table(RunFolder(home)), arms.values())
            colors |= {name: Color(numbers[arm], f"{Path(name).parent}:{arm}") for name, arm in arms.items()}
    return colors


def progress(folder: RunFolder) -> Progress:
    """Whatever is wrong with the run's files is among its `problems`, and keeps no other run from being shown."""
    written = max(map(_modified, (folder.marker, folder.metrics, folder.transcripts, folder.reports)))
    settings, info = settings_of(folder), RunInfo(prime_rl_run_id="")
    problems = [settings.problem] if settings.problem else []
    try:
        info = read_record(folder.marker, RunInfo)
    except UserError as error:
        problems.append(str(error))
    # A finished run that is resumed with more steps keeps its `finished_step` until it trains again.
    end = info.finished_step if info.early_finish or (info.finished_step or 0) >= (settings.max_steps or 0) else None
    try:
        logged = _last_step(folder.metrics)
    except OSError as error:
        problems.append(f"Can't read {folder.metrics}: {error.strerror}")
        step = end
    else:
        if (logged, end) == (0, 1):  # `evals` of the starting model alone, which counts as one step
            end = 0
        if end is not None and (logged or 0) < end:
            problems.append(f"{folder.metrics} has no whole line for the steps after {logged or 0}.")
        step = (logged or 0) if end is None else end
    return Progress(step, written, settings.max_steps, end is not None, info.early_finish, problems)


def settings_of(folder: RunFolder) -> Settings:
    try:
        stored = read_settings(folder)
        needed = {
            "max_steps": stored.get("max_steps"),
            "keep_batches": stored.get("trainer", {}).get("keep_batches"),
            "model": stored.get("model", {}).get("name"),
            "eval_samplings": eval_samplings(stored),
            "sources_with_teachers": sources_with_teachers(stored),
        }
        return msgspec.convert(needed, Settings)
    except UserError as error:
        return Settings(problem=str(error))
    except OSError as error:
        return Settings(problem=f"Can't read {folder.config}: {error.strerror}")
    except (msgspec.ValidationError, AttributeError, TypeError, RecursionError) as error:  # TOML of another shape
        return Settings(problem=f"{folder.config} is damaged: {error}")


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def _last_step(metrics: Path) -> int | None:
    with suppress(FileNotFoundError), metrics.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        rows = filter(None, map(parse_row, reversed(file.read().split(b"\n"))))
        return next((int(row["step"]) for row in rows), None)
    return None
