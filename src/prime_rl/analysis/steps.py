"""What a run has kept of a step or an eval: its transcripts, or else the few samples in its report."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import file_version
from prime_rl.files.records import read_record
from prime_rl.rollouts.transcripts import Transcript, read_transcripts, salvage_transcripts
from prime_rl.run.folder import RunFolder, steps_with_rollouts
from prime_rl.run.reports import Report, ReportKind, Sample

STEPS_IN_MEMORY = 3


class Place(msgspec.Struct, frozen=True, order=True):
    """A training step, or the eval of the weights after it."""

    step: int
    is_eval: bool = False

    @property
    def report_kind(self) -> ReportKind:
        return "eval" if self.is_eval else "orchestrator"

    def __str__(self) -> str:
        return f"the eval at step {self.step}" if self.is_eval else f"step {self.step}"


@dataclass(frozen=True)
class StepRollouts:
    transcripts: list[Transcript] = field(default_factory=list)
    notice: str = ""  # what is missing, and why
    samples: list[Sample] = field(default_factory=list)  # if the transcripts were made from these

    def transcript(self, index: int) -> Transcript:
        if index >= len(self.transcripts):
            raise UserError(f"There is no rollout {index} among these {len(self.transcripts)}. {self.notice}".strip())
        return self.transcripts[index]


def places(folder: RunFolder) -> list[Place]:
    return [Place(*each) for each in steps_with_rollouts(folder.transcripts, folder.reports)]


def file_of(folder: RunFolder, place: Place) -> Path:
    transcripts = folder.transcript(place.step, is_eval=place.is_eval)
    return transcripts if os.path.exists(transcripts) else folder.report(place.step, place.report_kind)


def read_step(folder: RunFolder, place: Place) -> StepRollouts:
    path = file_of(folder, place)
    if not (current := file_version(path)):
        return StepRollouts(notice=f"This run has no rollouts of {place}.")
    return _read(path, current)


@lru_cache(STEPS_IN_MEMORY)
def _read(path: Path, file_version: object) -> StepRollouts:
    if path.suffix == ".json":
        return _from_report(path)
    try:
        return StepRollouts(read_transcripts(path))
    except UserError as error:
        whole = salvage_transcripts(path)
        return StepRollouts(whole, f"{str(error).rstrip('.')}. Shown are the {len(whole)} rollouts that can be read.")


def _from_report(path: Path) -> StepRollouts:
    try:
        samples = read_record(path, Report).samples
    except UserError as error:
        return StepRollouts(notice=str(error))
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
    return StepRollouts(transcripts, notice, samples)
