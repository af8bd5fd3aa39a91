"""`metrics.jsonl`: one flat JSON object for each step, joined from the reports of the processes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically

Metrics = dict[str, int | float]  # a row of the file: one step's
TAIL_BYTES = 2**17  # room for a whole line and a half-written one

REWARD = "train/agg/all/agent/reward/mean"
MISMATCH_KL = "mismatch_kl/all/mean"
ROUTING_MISMATCH = "routing/mismatch_fraction"
TEACHER_KL = "teacher_kl/all/mean"
REFERENCE_KL = "reference_kl/all/mean"
RATIO = "replay/ratio/mean"
ENTROPY = "entropy/all/mean"
FULL_ENTROPY = "entropy/full_vocab/mean"
MASK_SIZE = "replay/mask_size/mean"
KEPT_MASS = "replay/kept_mass/mean"
EVAL_REWARD = "eval/reward/mean"
INITIAL_EVAL_REWARD = "eval/initial/reward/mean"


def as_initial(name: str) -> str:
    """Rename a metric of step 0's eval, which a training run logs in the line of step 1."""
    return re.sub(r"\beval\b", "eval/initial", name, count=1)


def points_of(row: Metrics) -> Iterator[tuple[str, int, float]]:
    """Yield each metric's name, step and value, with the starting model's eval and validation back at step 0."""
    step = int(row["step"])
    for name, value in row.items():
        if step == 1 and (initial := re.fullmatch(r"((?:time/)?(?:eval|val))/initial(/.+)?", name)):
            yield initial.expand(r"\1\2"), 0, value
        elif name != "step":
            yield name, step, value


class MetricsReader:
    """Reads each line of `metrics.jsonl` once, while a run may be adding to it.

    If the file changes other than by growing, as on a resume, it calls `on_restart` and reads from the top again.
    """

    def __init__(self, path: Path, on_restart: Callable[[], object] = lambda: None, offset: int = 0) -> None:
        self.path, self._on_restart = path, on_restart
        self.damaged_lines: list[int] = []
        self._offset, self._last_line, self._line_number = offset, b"", 1
        self._status: os.stat_result | None = None

    def new_rows(self) -> Iterator[Metrics]:
        """Yield the rows since the last call. A last line cut short is no damage: the run may be writing it."""
        try:
            with self.path.open("rb") as file:
                if self._was_rewritten(file, status := os.fstat(file.fileno())):
                    self._restart()
                self._status = status
                file.seek(self._offset)
                yield from self._parse(file)
        except OSError as error:
            self._restart()
            if not isinstance(error, FileNotFoundError):
                raise UserError(f"Can't read {self.path}: {error.strerror}") from error

    def _parse(self, lines: Iterable[bytes]) -> Iterator[Metrics]:
        for line in lines:
            row, is_whole = _parse_row(line), line.endswith(b"\n")
            if not (row or is_whole):
                return
            if not row and line.strip():
                self.damaged_lines.append(self._line_number)
            self._offset, self._last_line = self._offset + len(line), line
            self._line_number += is_whole
            if row:
                yield row

    def _was_rewritten(self, file: BinaryIO, now: os.stat_result) -> bool:
        if not (then := self._status):
            return False
        is_edited = now.st_size <= then.st_size and now.st_mtime_ns != then.st_mtime_ns
        file.seek(self._offset - len(self._last_line))  # a new file can get the inode of one that was deleted
        return now.st_ino != then.st_ino or is_edited or file.read(len(self._last_line)) != self._last_line

    def _restart(self) -> None:
        self.damaged_lines, self._offset, self._last_line, self._line_number = [], 0, b"", 1
        self._on_restart()


def _parse_row(line: bytes) -> Metrics | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        row = msgspec.json.decode(line, type=Metrics)
        return row if isinstance(row.get("step"), int) else None
    return None


def read_metrics(path: Path) -> list[Metrics]:
    """Read a whole `metrics.jsonl`, and refuse one with a damaged line."""
    rows = list((reader := MetricsReader(path)).new_rows())
    if reader.damaged_lines:
        raise UserError(f"{path}, line {reader.damaged_lines[0]}: expected a JSON object of numbers with a `step`.")
    return rows


def last_logged_step(path: Path) -> int | None:
    """Find the step of the last whole line, without reading the rest."""
    size = os.path.getsize(path) if os.path.exists(path) else 0
    steps = [int(row["step"]) for row in MetricsReader(path, offset=max(0, size - TAIL_BYTES)).new_rows()]
    return steps[-1] if steps else None


def write_metrics(path: Path, rows: Iterable[Metrics]) -> None:
    write_atomically(path, b"".join(msgspec.json.encode(row) + b"\n" for row in rows))


def append_metrics(path: Path, row: Metrics) -> None:
    try:
        with path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}") from error
