"""The runs that the page serves, and how far each has got. The page asks every few seconds, so this reads little."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from prime_rl.compare.runs import MAX_DEPTH, read_settings
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.monitors.metrics import parse_row
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import RunInfo

TAIL_BYTES = 2**17  # of metrics.jsonl: room for a whole line and a half-written one


class Progress(msgspec.Struct, frozen=True):
    name: str
    step: int  # the last that was logged
    written: float  # when the run last wrote something that the page shows, in seconds since 1970
    max_steps: int | None = None
    finished: bool = False
    problem: str = ""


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

    def all(self) -> dict[str, RunFolder]:
        paths = (path for root in self._roots for path in _beneath(root))
        return {self._name(path): RunFolder(path) for path in paths}

    def named(self, name: str) -> RunFolder:
        """A name is only ever looked up, never joined to a path, so a request can't reach another folder."""
        runs = self.all()
        if name not in runs:
            raise UserError(f"This dashboard serves no run named {name!r}. It serves: {', '.join(runs) or 'none'}.")
        return runs[name]

    def _name(self, path: Path) -> str:
        return path.name if path == self._base else str(path.relative_to(self._base))


def _beneath(path: Path, depth: int = MAX_DEPTH) -> list[Path]:
    """Unlike `compare`, this takes a run that has logged nothing yet, and reads no metrics."""
    folder = RunFolder(path)
    is_ours = os.path.isfile(folder.marker)
    if is_ours and os.path.exists(folder.metrics):
        return [path]
    children = sorted(child for child in path.glob("[!.]*") if os.path.isdir(child)) if depth else []
    return [run for child in children for run in _beneath(child, depth - 1)] or [path] * is_ours


def progress(name: str, folder: RunFolder) -> Progress:
    written = max(map(_modified, (folder.marker, folder.metrics, folder.transcripts, folder.reports)))
    known = Progress(name, _last_step(folder.metrics), written)
    try:
        finished = read_record(folder.marker, RunInfo).finished_step
        max_steps = read_settings(folder).get("max_steps")
    except UserError as error:
        return msgspec.structs.replace(known, problem=str(error))
    # A finished run that is resumed with more steps keeps its `finished_step` until it ends again.
    is_finished = finished is not None and finished >= (max_steps or 0)
    return msgspec.structs.replace(known, max_steps=max_steps, finished=is_finished)


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """Empty if they are damaged, which costs no curves or rollouts: `progress` tells of it."""
    with suppress(UserError):
        return read_settings(folder)
    return {}


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def _last_step(metrics: Path) -> int:
    with suppress(OSError), metrics.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        rows = filter(None, map(parse_row, reversed(file.read().split(b"\n"))))
        return int(next(rows, {"step": 0})["step"])
    return 0
