"""A transcript as the page shows it: whole, or in a line."""

from bisect import bisect_right
from typing import Any

import msgspec

from prime_rl.dashboard.steps import StepRollouts
from prime_rl.errors import shortened
from prime_rl.rollouts.messages import ShownMessage, as_text
from prime_rl.rollouts.selection import Selection, find
from prime_rl.rollouts.transcripts import Transcript

LINE_CHARS = 100
BRIEF_CHARS = 60
CHARS_BEFORE_MATCH = 24


class Excerpt(msgspec.Struct, frozen=True):
    label: str  # where in the rollout it is from
    text: str


class Brief(msgspec.Struct, frozen=True):
    """A rollout in a list."""

    index: int  # its line in the step's file, from 0
    reward: float | None
    advantage: float | None
    finish_reason: str | None
    dropped: str | None
    malformed_tool_calls: int
    agent: str
    excerpt: Excerpt | None = None
    matches: bool = True


class RolloutPage(msgspec.Struct, frozen=True):
    row: Brief
    group: list[Brief]  # the best first
    source: str
    number: int  # of the group
    messages: list[ShownMessage]
    task: dict[str, str]  # as text, since JavaScript would round a long integer. Quotes tell "12" from 12
    rewards: dict[str, float | None]
    output_tokens: int
    policy_version: int | None
    detail: str
    notice: str
    is_sample: bool  # if so, a link from before the transcripts were pruned meant another rollout
    found_in: int | None  # the message that a search quotes


def rollout_page(step: StepRollouts, index: int, query: str = "") -> RolloutPage:
    chosen = step.transcript(index)
    group = [(at, each) for at, each in enumerate(step.transcripts) if each.group_key == chosen.group_key]
    group.sort(key=lambda pair: Selection(order="best").rank(pair[1]))
    found = find(chosen, query) if query else None
    return RolloutPage(
        row=brief(index, chosen),
        group=[brief(at, each, excerpt=excerpt(each, chars=BRIEF_CHARS)) for at, each in group],
        source=source_name(chosen),
        number=chosen.group,
        messages=list(map(ShownMessage.of, chosen.messages)),
        task={name: f'"{value}"' if isinstance(value, str) else as_text(value) for name, value in chosen.task.items()},
        rewards=chosen.rewards,
        output_tokens=chosen.output_tokens,
        policy_version=chosen.policy_version,
        detail=chosen.detail,
        notice=step.notice,
        is_sample=bool(step.samples),
        found_in=found.message if found else None,
    )


def source_name(transcript: Transcript) -> str:
    """Name its source with its sampling: an eval may have several, whose rewards don't belong together."""
    return f"{transcript.source} ({transcript.sampling})" if transcript.sampling else transcript.source


def brief(index: int, transcript: Transcript, *, excerpt: Excerpt | None = None, matches: bool = True) -> Brief:
    shared = {name: getattr(transcript, name) for name in Brief.__struct_fields__ if hasattr(transcript, name)}
    return Brief(index, **shared, excerpt=excerpt, matches=matches)


def prompt_line(transcript: Transcript) -> str:
    """Quote the prompt's last message."""
    given, _ = transcript.split()
    return _line(shortened(_message_text(given[-1]) if given else as_text(transcript.task), LINE_CHARS))


def excerpt(transcript: Transcript, query: str = "", chars: int = LINE_CHARS) -> Excerpt:
    """Quote the text around a match, or with no match both ends of the last reply."""
    if query and (found := find(transcript, query)):
        start = max(_start_of_match(found.text, query) - CHARS_BEFORE_MATCH, 0)
        return Excerpt(found.label, "…" * (start > 0) + _line(found.text[start : start + 2 * chars]))
    replies = [message for message in transcript.split()[1] if message.get("role") == "assistant"]
    return Excerpt("reply", _line(shortened(_message_text(replies[-1]), chars)) if replies else "")


def _start_of_match(text: str, query: str) -> int:
    """Find where the query starts. Folding the case can lengthen a text, as it turns ß into ss."""
    folded_start = text.casefold().index(query.casefold())
    return bisect_right(range(len(text)), folded_start, key=lambda end: len(text[:end].casefold())) - 1


def _line(text: str) -> str:
    return text.replace("\n", " ↵ ")


def _message_text(message: dict[str, Any]) -> str:
    shown = ShownMessage.of(message)
    return " ".join(filter(None, (shown.content, *map(str, shown.calls), shown.reasoning)))
