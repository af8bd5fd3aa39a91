"""Finding the transcripts that `rollouts` is asked for, and printing them."""

import heapq
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from prime_rl.errors import UserError
from prime_rl.monitors.console import printable
from prime_rl.monitors.transcript_text import rollout_lines, task_lines
from prime_rl.rollouts.transcripts import Selection, Transcript, read_transcripts
from prime_rl.run.folder import RunFolder, stored_transcripts

MAX_BYTES = "`orchestrator.transcripts.max_bytes`"


@dataclass(frozen=True)
class TranscriptRange:
    folder: RunFolder
    steps: list[int]  # ascending, and at least one
    is_eval: bool

    def __str__(self) -> str:
        return f"the eval{'s' * (len(self.steps) > 1)} of {_span(self.steps)}" if self.is_eval else _span(self.steps)


def choose_files(folder: RunFolder, wanted: range | None, *, is_eval: bool) -> TranscriptRange:
    """Choose the `wanted` steps, or the newest. Step 0 and the folders of `evals` can only mean evals."""
    if not (stored := stored_transcripts(folder)):
        raise UserError(_why_none(folder))
    is_eval = is_eval or wanted == range(1) or all(its_eval for _, its_eval in stored)
    if not (kept := [step for step, its_eval in stored if its_eval == is_eval]):
        raise UserError(f"{folder.path} has no transcripts of evals. `[orchestrator.eval]` turns evals on.")
    if steps := kept[-1:] if wanted is None else [step for step in kept if step in wanted]:
        return TranscriptRange(folder, steps, is_eval)
    assert wanted is not None
    kind = "eval" if is_eval else "orchestrator"
    took_place = wanted[0] < kept[-1] and folder.report(wanted[0], kind).exists()
    why = f" They were deleted to keep within {MAX_BYTES}, or none were written then." if took_place else ""
    missing = TranscriptRange(folder, sorted({wanted[0], wanted[-1]}), is_eval)
    raise UserError(
        f"{folder.path} has no transcripts of {missing}.{why} "
        + (f"It has evals of steps {', '.join(map(str, kept))}." if is_eval else f"It has {_span(kept)}.")
    )


def _why_none(folder: RunFolder) -> str:
    if not folder.path.is_dir():
        return f"{folder.path} is not a folder. Give that of a run, such as outputs/NAME."
    inner = sorted(path.parent for depth in ("*", "*/*") for path in folder.path.glob(f"{depth}/transcripts"))
    if inner:
        return f"{folder.path} holds several runs. Give one of them: {', '.join(map(str, inner))}"
    if not folder.marker.exists():
        return f"{folder.path} is not a run's folder: it has no {folder.marker.name}."
    if any(folder.reports.glob("step_*.orchestrator.json")):
        return (
            f"{folder.path} has no transcripts: it is from a version that wrote none, or {MAX_BYTES} was 0. "
            f"Its reports in {folder.reports} hold a few samples of each step."
        )
    return f"{folder.path} has no transcripts, since it has sampled no rollouts so far."


def _span(steps: list[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def print_json(files: TranscriptRange, selection: Selection, limit: int | None) -> None:
    for step, transcript in itertools.islice(_chosen(files, selection, limit), limit):
        print(json.dumps({"step": step, **msgspec.to_builtins(transcript)}))  # ASCII, so safe on a terminal


def print_text(files: TranscriptRange, selection: Selection, limit: int | None) -> None:
    """Print each rollout, and its task wherever that changes."""
    chosen, count, shown_task = _chosen(files, selection, limit), 0, None
    for step, transcript in itertools.islice(chosen, limit):
        sampling = f", sampling {transcript.sampling}" if transcript.sampling else ""
        title = f"{'Eval of step' if files.is_eval else 'Step'} {step}, group {transcript.group}"
        task = [printable(f"== {title}, source {transcript.source}{sampling}"), *task_lines(transcript)]
        if task != shown_task:
            print(*task, "", sep="\n")
        print(*rollout_lines(transcript), "", sep="\n")
        count, shown_task = count + 1, task
    more = " There are more: --limit 0 prints all." if next(chosen, None) else ""
    print(f"{count or 'No'} rollout{'s' * (count != 1)} {'from' if count else 'match in'} {files}.{more}")


def _chosen(files: TranscriptRange, selection: Selection, limit: int | None) -> Iterator[tuple[int, Transcript]]:
    """Yield the matches in order, at least one more than `limit`. With a limit, one file is in memory at a time."""
    matches = _matches(files, selection)
    if selection.order == "sampled":
        return matches
    count = sys.maxsize if limit is None else limit + 1
    return iter(heapq.nsmallest(count, matches, key=lambda match: selection.rank(match[1])))


def _matches(files: TranscriptRange, selection: Selection) -> Iterator[tuple[int, Transcript]]:
    sources: set[str] = set()
    for step in files.steps:
        path = files.folder.transcript(step, is_eval=files.is_eval)
        try:
            transcripts = read_transcripts(path)
        except UserError as error:
            if len(files.steps) == 1:
                raise
            if path.exists():  # otherwise a run that is still going has just deleted it
                print(printable(f"Warning: step {step} is skipped. {error}"), file=sys.stderr)
            continue
        sources.update(each.source for each in transcripts)
        yield from ((step, each) for each in transcripts if selection.holds(each))
    if selection.source is not None and selection.source not in sources:
        raise UserError(f"There is no source {selection.source!r} in {files}, only: {', '.join(sorted(sources))}.")
