"""A transcript as the page shows it: whole, or in a line."""

import re
from typing import Any

import msgspec

from prime_rl.dashboard.steps import Step
from prime_rl.monitors.console import shortened
from prime_rl.monitors.reading import split
from prime_rl.rollouts.messages import ShownMessage, as_text
from prime_rl.rollouts.selection import Selection
from prime_rl.rollouts.transcripts import Transcript

LINE_CHARS = 100
BRIEF_CHARS = 60
CHARS_BEFORE_MATCH = 24


class Brief(msgspec.Struct, frozen=True):
    """A rollout in a list."""

    index: int  # its line in the step's file, from 0
    reward: float | None
    advantage: float | None
    finish_reason: str | None
    dropped: str | None
    malformed_tool_calls: int
    agent: str
    reply: str = ""
    matches: bool = True


class Conversation(msgspec.Struct, frozen=True):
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


def conversation(step: Step, index: int) -> Conversation:
    chosen = step.transcript(index)
    group = [(at, each) for at, each in enumerate(step.transcripts) if group_key(each) == group_key(chosen)]
    group.sort(key=lambda pair: Selection(order="best").rank(pair[1]))
    return Conversation(
        row=brief(index, chosen),
        group=[brief(at, each, reply=excerpt(each, chars=BRIEF_CHARS)) for at, each in group],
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
    )


def source_name(transcript: Transcript) -> str:
    """An eval can play one source under several samplings, whose rewards don't belong together."""
    return f"{transcript.source} ({transcript.sampling})" if transcript.sampling else transcript.source


def group_key(transcript: Transcript) -> tuple[str, int]:
    return source_name(transcript), transcript.group


def brief(index: int, transcript: Transcript, *, reply: str = "", matches: bool = True) -> Brief:
    shared = {name: getattr(transcript, name) for name in Brief.__struct_fields__ if hasattr(transcript, name)}
    return Brief(index, **shared, reply=reply, matches=matches)


def prompt_line(transcript: Transcript) -> str:
    """The last thing said before the model first spoke."""
    given, _ = split(transcript)
    return _line(shortened(_said(given[-1]) if given else as_text(transcript.task), LINE_CHARS))


def excerpt(transcript: Transcript, query: str = "", chars: int = LINE_CHARS) -> str:
    """The text around a match, looking in the replies first. With no match, both ends of the last reply."""
    replies = [_said(message) for message in reversed(transcript.messages) if message.get("role") == "assistant"]
    if query:
        fields = (f"{name}: {as_text(value)}" for name, value in transcript.task.items())
        for text in (*replies, *map(_said, transcript.messages), *fields, transcript.detail):
            if match := re.search(re.escape(query), text, re.IGNORECASE):
                start = max(match.start() - CHARS_BEFORE_MATCH, 0)
                return "…" * (start > 0) + _line(text[start : start + 2 * chars])
    return _line(shortened(replies[0], chars)) if replies else ""


def _line(text: str) -> str:
    return text.replace("\n", " ↵ ")


def _said(message: dict[str, Any]) -> str:
    shown = ShownMessage.of(message)
    return " ".join(filter(None, (shown.content, *map(str, shown.calls), shown.reasoning)))
