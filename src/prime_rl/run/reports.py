"""What each process reports about a step or an eval. The monitor joins a step's reports."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec

from prime_rl.configs.orchestrator import EvalConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now
from prime_rl.files.records import Record, read_record, write_record
from prime_rl.run.folder import RunFolder, stored_broadcasts

logger = logging.getLogger(__name__)

ReportKind = Literal["orchestrator", "trainer", "eval"]


class SampleToken(msgspec.Struct, frozen=True):
    text: str
    mask_size: int | None = None  # None when replay is off
    candidates: list[str] = []  # the text of some of the mask's ids


class Sample(msgspec.Struct, frozen=True):
    """A rollout as a person reads it."""

    source: str
    prompt: str
    answer: str
    reward: float | None
    tokens: list[SampleToken] = []


class TakenGroup(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A group that a step took. Only one of a source with a curriculum has more than its number."""

    number: int
    source: str = ""
    task: str = ""  # its key
    mean_reward: float = 0.0  # for difficulty pools
    rewards: list[float] = []  # for a custom curriculum


class EvalScores(msgspec.Struct, frozen=True):
    """What an eval gave each task of one source under one sampling, so that two evals compare task by task."""

    source: str
    sampling: str  # empty for `orchestrator.eval.sampling`, or else the name of a further one
    rewards: dict[str, list[float]]  # of the rollouts that have one, by a key that the task has in every run
    failed: dict[str, int] | None = None  # the other rollouts of each task that has any. None: they were not recorded


class Report(Record, frozen=True, kw_only=True):
    metrics: dict[str, float]
    mask_histogram: dict[int, int] = {}  # a power of two -> masks with at most that many ids, and over half as many
    samples: list[Sample] = []
    groups: list[TakenGroup] = []  # for a resumed orchestrator
    scores: list[EvalScores] = []
    prompts: list[str] = []  # the digests of those that the step has trained on


def write_report(
    folder: RunFolder,
    step: int,
    kind: ReportKind,
    metrics: Mapping[str, float],
    mask_histogram: Mapping[int, int] | None = None,
    samples: Sequence[Sample] = (),
    groups: Sequence[TakenGroup] = (),
    scores: Sequence[EvalScores] = (),
    prompts: Sequence[str] = (),
) -> None:
    """Write a report. JSON has no NaN or infinity, so such a metric is left out."""
    finite = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
    report = Report(
        metrics=finite,
        mask_histogram=dict(mask_histogram or {}),
        samples=list(samples),
        groups=list(groups),
        scores=list(scores),
        prompts=list(prompts),
    )
    write_record(folder.report(step, kind), report)


def read_report(folder: RunFolder, step: int, kind: ReportKind) -> Report | None:
    path = folder.report(step, kind)
    return read_record(path, Report) if exists_now(path) else None


def notify(folder: RunFolder, line: str) -> None:
    """Have the launcher print a line."""
    logger.warning("%s", line)
    folder.logs.mkdir(parents=True, exist_ok=True)
    with folder.notices.open("a") as file:
        print(line, file=file)


def groups_taken(folder: RunFolder, last_step: int, *, required: bool) -> Iterator[list[TakenGroup]]:
    """Yield the groups of each step up to that one. Unless they are `required`, a lost report costs a warning."""
    for step in range(1, last_step + 1):
        try:
            yield read_record(folder.report(step, "orchestrator"), Report).groups
        except UserError as error:
            if required:
                raise UserError(f"The curriculum is rebuilt from each step's report. {error}") from error
            logger.warning("Groups that step %d took out of turn may be sampled again. %s", step, error)


def metric_prefix(sampling: str) -> str:
    """Give the prefix of an eval's metrics. `sampling` names a further one, or is empty for the main one."""
    return f"eval/{sampling}" if sampling else "eval"


def overdue_evals(folder: RunFolder, evals: EvalConfig | None, start_step: int, max_steps: int, kept: int) -> list[int]:
    """List the steps before `start_step` whose eval is due, has no report, and still has weights to run on.

    An eval runs beside the next steps, so a checkpoint can be ahead of it. Step 0 has the starting weights. Batch 2
    waits for their eval, so only step 1 can overtake it, and a server that outlives the run still holds them then.
    Broadcasts from before the last `kept` are there only as the start of a chain, and no eval can be that far behind.
    """
    if evals is None:
        return []
    available = [0] * (start_step == 1) + [step for step in stored_broadcasts(folder) if step < start_step][-kept:]
    due = (step for step in available if evals.due(step, max_steps))
    return [step for step in due if not folder.report(step, "eval").exists()]
