"""`metrics.jsonl`: one flat JSON object for each step, joined from the reports of the processes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically

Row = dict[str, int | float]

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
    """In a training run, the metrics of step 0's eval stand in the line of step 1, under such names."""
    return re.sub(r"\beval\b", "eval/initial", name, count=1)


def points_of(row: Row) -> Iterator[tuple[str, int, float]]:
    """Each metric's name, step and value, with the starting model's eval and validation back at step 0."""
    step = int(row["step"])
    for name, value in row.items():
        if step == 1 and (initial := re.fullmatch(r"((?:time/)?(?:eval|val))/initial(/.+)?", name)):
            yield initial.expand(r"\1\2"), 0, value
        elif name != "step":
            yield name, step, value


def parse_row(line: bytes) -> Row | None:
    """The row on a line, or None if the line is damaged."""
    try:
        row = msgspec.json.decode(line, type=Row)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return row if isinstance(row.get("step"), int) else None


def read_rows(path: Path, *, skip_damaged: bool = False) -> list[Row]:
    """A file's rows. A last line cut short is never an error: the run is writing it, or was killed as it did."""
    try:
        lines = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}") from error
    rows = []
    for number, line in enumerate(lines, start=1):
        if row := parse_row(line):
            rows.append(row)
        elif line.strip() and number < len(lines) and not skip_damaged:
            raise UserError(f"{path}, line {number}: expected a JSON object of numbers with a `step`.")
    return rows


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_atomically(path, b"".join(msgspec.json.encode(row) + b"\n" for row in rows))


def append_row(path: Path, row: Row) -> None:
    try:
        with path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}") from error
