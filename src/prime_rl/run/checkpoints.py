"""The checkpoint folder: what is known about it without loading a tensor."""

from collections.abc import Mapping
from pathlib import Path
from typing import get_args

import msgspec

from prime_rl.configs.shared import CheckpointConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now, flush, publishing, remove
from prime_rl.files.crc import file_checksum
from prime_rl.files.records import Record, read_record, write_record
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import ReportKind

INFO_FILE = "checkpoint.json"
TIMED_KEPT = 2  # so that there is one to fall back on if the newest is damaged


class CheckpointInfo(Record, frozen=True, kw_only=True):
    step: int
    run_id: str
    data_position: dict[str, int]
    checksums: dict[str, int]  # CRC-32 of every other file, by relative path
    timed: bool = False  # only the clock asked for it, so newer ones replace it


def seal_checkpoint(
    directory: Path,
    step: int,
    run_id: str,
    data_position: dict[str, int],
    *,
    timed: bool = False,
    known: Mapping[str, int] | None = None,
) -> None:
    """Describe the files in `directory`. Call it last, inside `publishing`. Files of `known` checksum are not read."""
    checksums = dict(known or {})
    for path in sorted(directory.rglob("*")):
        if (name := str(path.relative_to(directory))) not in checksums and path.is_file():
            checksums[name] = file_checksum(path)
    info = CheckpointInfo(step=step, run_id=run_id, data_position=data_position, checksums=checksums, timed=timed)
    write_record(directory / INFO_FILE, info)


def verify_checkpoint(directory: Path, known: Mapping[str, int] | None = None) -> CheckpointInfo:
    """Check each file against its checksum. `known` has those of files that have just been read."""
    info, found = read_record(directory / INFO_FILE, CheckpointInfo), dict(known or {})
    for name, checksum in info.checksums.items():
        if name not in found and (directory / name).is_file():
            found[name] = file_checksum(directory / name)
        if found.get(name) != checksum:
            raise UserError(f"The checkpoint {directory} is damaged: {name} is missing or has changed.")
    return info


def keep_checkpoint(directory: Path) -> None:
    """Make a timed checkpoint an ordinary one."""
    if _is_timed(directory):
        info = read_record(directory / INFO_FILE, CheckpointInfo)
        with publishing(directory / INFO_FILE, durable=True) as scratch:
            write_record(scratch, msgspec.structs.replace(info, timed=False))


def flush_reports(folder: RunFolder, step: int) -> None:
    """Flush the reports up to a checkpoint's step: a resume reads them, so they too must outlive a power cut."""
    flushed = max((saved for saved in steps_in(folder.checkpoints) if saved < step), default=0)
    reports = (folder.report(each, kind) for each in range(flushed, step + 1) for kind in get_args(ReportKind))
    for path in (*reports, folder.reports):
        if exists_now(path):
            flush(path)


def prune_checkpoints(folder: RunFolder, config: CheckpointConfig) -> None:
    steps = steps_in(folder.checkpoints)
    timed = {step for step in steps[:-1] if _is_timed(folder.checkpoint(step))}
    if config.keep_last is None:
        surplus = [step for step in steps[:-TIMED_KEPT] if step in timed]
    else:
        surplus = sorted(steps, key=lambda step: step not in timed)[: -config.keep_last]
    for step in surplus:
        if config.keep_interval is None or step % config.keep_interval:
            remove(folder.checkpoint(step))


def _is_timed(directory: Path) -> bool:
    try:
        return read_record(directory / INFO_FILE, CheckpointInfo).timed
    except UserError:  # a resume reports the damage; until then it is no reason to delete, or to stop
        return False
