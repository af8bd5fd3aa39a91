"""Writing down every episode of a step or an eval."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from prime_rl.configs.orchestrator import TranscriptsConfig
from prime_rl.configs.secrets import scrub, scrub_values
from prime_rl.errors import UserError
from prime_rl.monitors.transcript_text import PROMPT_FIELDS, glimpse, rollouts_command
from prime_rl.orchestrator.groups import Group
from prime_rl.orchestrator.schedulers import STALE, Scheduler
from prime_rl.orchestrator.task_stream import fields_of
from prime_rl.rollouts.transcripts import Transcript, encode_transcripts, sample
from prime_rl.run.folder import RunFolder, TranscriptFiles

SHOWN_AT_A_STOP = 3  # the launcher shows twenty lines of a log
UNFINISHED = "the run stopped before its group was done"


class Transcriber:
    def __init__(self, config: TranscriptsConfig, folder: RunFolder) -> None:
        self._folder = folder
        self._files = TranscriptFiles(folder, config.max_bytes) if config.max_bytes else None

    @contextmanager
    def recording(self, step: int, scheduler: Scheduler, *, is_eval: bool = False) -> Iterator[None]:
        """Write the groups that are taken within it. After an error, write the running ones too, and quote a few."""
        try:
            yield
        except UserError as error:
            raise self._with_rollouts(error, step, _so_far(scheduler), is_eval=is_eval) from error
        if self._files:
            transcripts = _transcripts(scheduler.taken, batch_numbers=itertools.count())
            self._files.add(step, encode_transcripts(transcripts), is_eval=is_eval)

    def _with_rollouts(self, error: UserError, step: int, so_far: list[Transcript], *, is_eval: bool) -> UserError:
        if not so_far:
            return UserError(str(error))
        rest = "To keep them all, set `orchestrator.transcripts.max_bytes` above 0."
        if self._files:
            rest = f"To read them all: {rollouts_command(self._folder, '--step', step, *['--eval'] * is_eval)}"
            try:
                self._files.add(step, encode_transcripts(so_far), is_eval=is_eval)
            except UserError as unwritten:  # it must not hide why the run stops
                rest = str(unwritten)
        shown = sample(so_far, SHOWN_AT_A_STOP)
        lines = [line for each in shown for line in glimpse(each)]
        return UserError("\n".join([str(error), f"{len(shown)} of its {len(so_far)} rollouts:", *lines, rest]))


def _so_far(scheduler: Scheduler) -> list[Transcript]:
    """The transcripts of a step that will have no batch."""
    return [
        replace(each, dropped="unfinished", detail=UNFINISHED)
        if group in scheduler.running and group not in scheduler.finished and not each.dropped
        else each
        for group in (*scheduler.taken, *scheduler.running)
        for each in _transcripts([group], batch_numbers=itertools.repeat(None))
    ]


def _transcripts(groups: Iterable[Group], batch_numbers: Iterator[int | None]) -> Iterator[Transcript]:
    for group in groups:
        source, task = group.source, _without_secrets(fields_of(group.task))
        given_replies = sum(message["role"] == "assistant" for message in group.opening)
        for episode in sorted(group.episodes, key=lambda episode: episode.dropped is not None):
            finish_reason, version = None, group.first_version if episode.dropped is STALE else None
            if episode.turns:
                finish_reason, version = "length" if episode.truncated else "stop", episode.policy_version
            yield Transcript(
                source=source.name,
                sampling=source.sampling_name,
                group=group.number,
                task=task,
                given_replies=given_replies,
                agent=episode.agent,
                messages=episode.messages,
                finish_reason=finish_reason,
                policy_version=version,
                output_tokens=episode.output_tokens,
                malformed_tool_calls=episode.malformed_tool_calls,
                rewards=episode.rewards,
                reward=episode.reward,
                advantage=episode.advantage if source.algo.uses_rewards else None,
                turn_advantages=episode.turn_advantages,
                extra={name: scrub_values(text) for name, text in episode.extra.items()},
                dropped=episode.dropped.reason if episode.dropped else None,
                detail=scrub(episode.dropped.detail) if episode.dropped else episode.left_out,
                episode=next(batch_numbers) if episode.in_batch else None,
            )


def _without_secrets(fields: dict[str, Any]) -> dict[str, Any]:
    """Scrub a task's fields: others can read transcripts, and a taskset may copy a key from its config into a task."""
    texts = {name: value for name, value in fields.items() if isinstance(value, str) and name not in PROMPT_FIELDS}
    return fields | {name: scrub_values(text) for name, text in texts.items()}
