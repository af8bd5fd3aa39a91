"""Writing down every episode that a step or an eval has played."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from prime_rl.configs.secrets import scrub, scrub_values
from prime_rl.configs.transcripts import TranscriptsConfig
from prime_rl.errors import UserError
from prime_rl.monitors.reading import PROMPT_FIELDS, glimpse, rollouts_command
from prime_rl.orchestrator.batching import Batcher, Weighed
from prime_rl.orchestrator.collecting import Collector
from prime_rl.orchestrator.environments.tasks import fields_of
from prime_rl.orchestrator.groups import Dropped, Episode, Group
from prime_rl.rollouts.selection import sample
from prime_rl.rollouts.transcripts import Transcript, encode_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.retention import TranscriptFiles

SHOWN_AT_A_STOP = 3  # the launcher shows twenty lines of a log
UNFINISHED = "the run stopped before its group was done"


class Transcriber:
    """Each method goes around the playing of groups, and writes what was played, also if that ends in an error."""

    def __init__(self, config: TranscriptsConfig, folder: RunFolder) -> None:
        self._folder = folder
        self._files = TranscriptFiles(folder, config.max_bytes) if config.max_bytes else None

    @contextmanager
    def step(self, step: int, collector: Collector, batcher: Batcher) -> Iterator[None]:
        try:
            yield
        except UserError as error:  # there will be no batch
            raise self._with_rollouts(error, step, _so_far(collector, batcher.weighed), is_eval=False) from error
        if self._files:
            places = {weighed: place for place, (_, weighed) in enumerate(batcher.in_batch(collector.taken))}
            transcripts = _transcripts(collector.taken, batcher.weighed, places)
            self._files.add(step, encode_transcripts(transcripts), is_eval=False)

    @contextmanager
    def eval(self, version: int, collector: Collector) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise self._with_rollouts(error, version, _so_far(collector, {}), is_eval=True) from error
        if self._files:
            self._files.add(version, encode_transcripts(_transcripts(collector.taken, {}, {})), is_eval=True)

    def _with_rollouts(self, error: UserError, step: int, played: list[Transcript], *, is_eval: bool) -> UserError:
        if not played:
            return UserError(str(error))
        rest = "To keep them all, set `orchestrator.transcripts.max_bytes` above 0."
        if self._files:
            rest = f"To read them all: {rollouts_command(self._folder, '--step', step, *['--eval'] * is_eval)}"
            try:
                self._files.add(step, encode_transcripts(played), is_eval=is_eval)
            except UserError as unwritten:  # it must not hide why the run stops
                rest = str(unwritten)
        shown = sample(played, SHOWN_AT_A_STOP)
        lines = [line for each in shown for line in glimpse(each)]
        return UserError("\n".join([str(error), f"{len(shown)} of its {len(played)} rollouts:", *lines, rest]))


def _so_far(collector: Collector, weighed: Mapping[Group, list[Weighed]]) -> list[Transcript]:
    played = list(_transcripts(collector.taken, weighed, {}))
    for group, task in collector.under_way.items():
        for each in _transcripts([group], {}, {}):
            if unscored := each.reward is not None and math.isnan(each.reward):  # its rewards need the whole group
                each = replace(each, reward=None)
            is_done = each.dropped or (task.done() and not unscored)
            played.append(each if is_done else replace(each, dropped="unfinished", detail=UNFINISHED))
    return played


def _transcripts(
    groups: Iterable[Group], weighed: Mapping[Group, list[Weighed]], places: Mapping[Weighed, int]
) -> Iterator[Transcript]:
    """`places` are those in the batch."""
    for group in groups:
        source, task = group.source, _without_secrets(fields_of(group.task))
        line = partial(_transcript, source=source.name, sampling=source.sampling_name, group=group.number, task=task)
        line = partial(line, given_replies=sum(message["role"] == "assistant" for message in group.opening))
        weights = {id(each.episode): each for each in weighed.get(group, [])}
        for episode in group.episodes:
            known: dict[str, Any] = {}
            if weight := weights.get(id(episode)):
                advantage = float(weight.advantage) if source.algo.uses_rewards else None
                known = {"advantage": advantage, "detail": weight.left_out, "episode": places.get(weight)}
            yield line(episode, reward=episode.reward, **known)
        yield from (line(dropped, dropped=dropped.reason, detail=scrub(dropped.detail)) for dropped in group.drops)


def _without_secrets(fields: dict[str, Any]) -> dict[str, Any]:
    """Others can read transcripts, and a taskset may copy a key from its config into each task."""
    texts = {name: value for name, value in fields.items() if isinstance(value, str) and name not in PROMPT_FIELDS}
    return fields | {name: scrub_values(text) for name, text in texts.items()}


def _transcript(played: Episode | Dropped, **fields: Any) -> Transcript:
    return Transcript(
        messages=played.messages,
        rewards=played.rewards,
        finish_reason=played.finish_reason,
        policy_version=played.policy_version,
        agent=played.agent,
        output_tokens=played.output_tokens,
        malformed_tool_calls=played.malformed_tool_calls,
        **fields,
    )
