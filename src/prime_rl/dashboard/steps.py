"""What a run has kept of a step or an eval: its transcripts, or else the few samples in its report."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.rollouts.transcripts import Transcript, read_transcripts, salvage_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Report, Sample

STEPS_IN_MEMORY = 3
FILE_NAME = re.compile(r"^step_(\d+)\.(?:jsonl|orchestrator\.json|(eval)\.jsonl?)$", re.MULTILINE)


class Place(msgspec.Struct, frozen=True, order=True):
    """A training step, or the eval of the weights after it."""

    step: int
    is_eval: bool = False

    def __str__(self) -> str:
        return f"the eval at step {self.step}" if self.is_eval else f"step {self.step}"


@dataclass(frozen=True)
class Step:
    transcripts: list[Transcript] = field(default_factory=list)
    notice: str = ""  # what is missing, and why
    samples: list[Sample] = field(default_factory=list)  # if the transcripts were made from these

    def transcript(self, index: int) -> Transcript:
        if index >= len(self.transcripts):
            raise UserError(f"There is no rollout {index} among these {len(self.transcripts)}. {self.notice}".strip())
        return self.transcripts[index]


def places(folder: RunFolder) -> list[Place]:
    """All that have transcripts or a report, in order. A long run has too many files to make a `Path` of each."""
    names = []
    for directory in (folder.transcripts, folder.reports):
        with suppress(OSError):
            names += os.listdir(directory)
    found = {(int(step), bool(is_eval)) for step, is_eval in FILE_NAME.findall("\n".join(names))}
    return [Place(*each) for each in sorted(found)]


def file_of(folder: RunFolder, place: Place) -> Path:
    transcripts = folder.transcript(place.step, is_eval=place.is_eval)
    return transcripts if os.path.exists(transcripts) else _report_file(folder, place)


def report_of(folder: RunFolder, place: Place) -> Report:
    """Empty if the step or the eval has not ended, or its report is lost."""
    with suppress(UserError):
        return read_record(_report_file(folder, place), Report)
    return Report(metrics={})


def _report_file(folder: RunFolder, place: Place) -> Path:
    return folder.report(place.step, "eval" if place.is_eval else "orchestrator")


def edition(path: Path) -> tuple[int, ...] | None:
    """Changes when the file does, as when a resume plays a step again. None if there is no such file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def read_step(folder: RunFolder, place: Place) -> Step:
    path = file_of(folder, place)
    if not (current := edition(path)):
        return Step(notice=f"This run has no rollouts of {place}.")
    return _read(path, current)


@lru_cache(STEPS_IN_MEMORY)
def _read(path: Path, edition: object) -> Step:
    if path.suffix == ".json":
        return _from_report(path)
    try:
        return Step(read_transcripts(path))
    except UserError as error:
        whole = salvage_transcripts(path)
        return Step(whole, f"{str(error).rstrip('.')}. Shown are the {len(whole)} rollouts that can be read.")


def _from_report(path: Path) -> Step:
    try:
        samples = read_record(path, Report).samples
    except UserError as error:
        return Step(notice=str(error))
    transcripts = [
        Transcript(
            source=sample.source,
            group=number,
            messages=[{"role": "user", "content": sample.prompt}, {"role": "assistant", "content": sample.answer}],
            task={},
            reward=sample.reward,
        )
        for number, sample in enumerate(samples)
    ]
    notice = (
        f"There are no transcripts of this step{', only the samples in its report' if samples else ''}. "
        "A run keeps those of its evals and its newest steps, within `orchestrator.transcripts.max_bytes`."
    )
    return Step(transcripts, notice, samples)
