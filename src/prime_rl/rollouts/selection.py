"""Choosing transcripts, and putting them in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from prime_rl.rollouts.messages import ShownMessage
from prime_rl.rollouts.transcripts import Transcript

Order = Literal["sampled", "worst", "best"]


@dataclass(frozen=True)
class Passage:
    """One of a transcript's texts."""

    label: str  # what it is, such as "prompt" or "reply"
    text: str
    message: int | None = None  # the index of the message that it is part of


@dataclass(frozen=True)
class Selection:
    """What is left unset selects everything."""

    source: str | None = None
    group: int | None = None
    text: str = ""  # in a message, a field of the task or the reason for a drop, in upper or lower case
    only_dropped: bool = False
    order: Order = "sampled"
    only_truncated: bool = False
    only_malformed: bool = False

    def holds(self, transcript: Transcript) -> bool:
        return (
            self.source in (None, transcript.source)
            and self.group in (None, transcript.group)
            and not (self.only_dropped and transcript.dropped is None)
            and not (self.only_truncated and transcript.finish_reason != "length")
            and not (self.only_malformed and not transcript.malformed_tool_calls)
            and (not self.text or find(transcript, self.text) is not None)
        )

    def rank(self, transcript: Transcript) -> tuple[bool, float]:
        """Give a key to sort by. A rollout with no reward is neither bad nor good, so it comes last in both orders."""
        if self.order == "sampled":
            return False, 0.0
        if transcript.reward is None:
            return True, 0.0
        return False, transcript.reward if self.order == "worst" else -transcript.reward


def sample(transcripts: Sequence[Transcript], count: int) -> list[Transcript]:
    """Pick a few that span the rest: the worst, the best, one that was dropped, and others evenly between."""
    ranked = sorted((each for each in transcripts if not each.dropped), key=Selection(order="worst").rank)
    dropped = sorted((each for each in transcripts if each.dropped), key=lambda each: each.dropped != "error")
    scored = min(len(ranked), count - bool(dropped and count > 1))
    places = (round(number * (len(ranked) - 1) / max(1, scored - 1)) for number in range(scored))
    return [*(ranked[place] for place in places), *dropped[: count - scored]]


def find(transcript: Transcript, text: str) -> Passage | None:
    """Find the first passage that has the text in upper or lower case. What the model wrote is searched first."""
    folded = text.casefold()
    return next((each for each in _passages(transcript) if folded in each.text.casefold()), None)


def _passages(transcript: Transcript) -> Iterator[Passage]:
    given, others = len(transcript.split()[0]), list[Passage]()
    for index, message in reversed(list(enumerate(map(ShownMessage.of, transcript.messages)))):
        texts = [("reply", message.content), *(("tool call", str(call)) for call in message.calls)]
        texts += [("reasoning", message.reasoning), ("reply", message.name)]
        if index >= given and message.role == "assistant":
            yield from (Passage(label, text, index) for label, text in texts)
        else:
            label = "prompt" if index < given else {"tool": "tool result"}.get(message.role, message.role)
            others += (Passage(label, text, index) for _, text in texts)
    yield from others
    for name, value in transcript.task.items():
        yield from (Passage(f"field {name}", text) for text in _values(value))
    yield Passage("dropped" if transcript.dropped else "left out", transcript.detail)
    yield Passage("dropped", transcript.dropped or "")


def _values(data: Any) -> Iterator[str]:
    """Yield the text of everything in nested data but the keys, which every transcript has."""
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values(item)
    elif data is not None:
        yield str(data)
