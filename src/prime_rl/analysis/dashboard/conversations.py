"""A transcript as the page shows it, whole or in a line, and searching a run's transcripts."""

import re
import time
from bisect import bisect_right
from pathlib import Path
from typing import Any

import msgspec

from prime_rl.analysis.steps import Place, StepRollouts, file_of, places, read_step
from prime_rl.errors import shortened
from prime_rl.rollouts.transcripts import Selection, ShownMessage, Transcript, as_text, find
from prime_rl.run.folder import RunFolder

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
    turn_advantages: list[float]
    extra: dict[str, str]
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
        turn_advantages=chosen.turn_advantages,
        extra=chosen.extra,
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


SLICE_S = 0.3
STEPS_A_SLICE = 10  # with matches
QUOTED = 3


class Matches(msgspec.Struct, frozen=True):
    place: Place
    matches: int
    first: list[Brief]


class Slice(msgspec.Struct, frozen=True):
    steps: list[Matches]
    left: int  # steps and evals not searched yet
    total: int
    incomplete: int  # of the steps and evals in this slice, those whose transcripts are pruned or can't be read
    before: int | None  # where the next slice starts; None at the end


def search(folder: RunFolder, query: str, before: int | None) -> Slice:
    kept, selection = places(folder), Selection(text=query)
    left = [place for place in kept if before is None or _position(place) < before]
    found, incomplete, deadline = list[Matches](), 0, time.monotonic() + SLICE_S
    while left:
        place = left.pop()
        path = file_of(folder, place)
        step = read_step(folder, place) if _may_hold(path, query) else StepRollouts()
        incomplete += path.parent == folder.reports or bool(step.notice)
        if hits := [(index, each) for index, each in enumerate(step.transcripts) if selection.holds(each)]:
            first = [brief(index, each, excerpt=excerpt(each, query)) for index, each in hits[:QUOTED]]
            found.append(Matches(place, len(hits), first))
        if left and (len(found) == STEPS_A_SLICE or time.monotonic() > deadline):
            return Slice(found, len(left), len(kept), incomplete, _position(place))
    return Slice(found, 0, len(kept), incomplete, None)


def _position(place: Place) -> int:
    """Number the steps and evals in a way that, unlike an index, holds while the run adds and prunes them."""
    return 2 * place.step + place.is_eval


def _may_hold(path: Path, query: str) -> bool:
    """Rule a file out by looking through its text, which is many times quicker than decoding it."""
    try:
        content = path.read_text("utf-8")
    except (OSError, UnicodeDecodeError):  # `read_step` knows what is left of the step, and why
        return True
    if not content.endswith("}\n") and path.suffix == ".jsonl":  # likewise for a file that is cut short
        return True
    # Only words are sure to be stored as they are shown, and in a tool call's escaped arguments only ASCII ones.
    words = re.findall(r"\w+", query.casefold())
    folded, has_escapes = content.casefold(), "\\\\u" in content
    return all(word in folded or (has_escapes and not word.isascii()) for word in words)
