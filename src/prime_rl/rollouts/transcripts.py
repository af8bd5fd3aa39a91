"""Rollouts as a person reads them: their files of JSON lines, their messages, and choosing among them."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.files.records import Record

TRANSCRIPTS_VERSION = 2
MAX_TEXT_CHARS = 100_000  # of a row's field, or of a message that the model didn't write. `seq_len` limits its own
MAX_DETAIL_CHARS = 4_000

Message = dict[str, Any]  # as in OpenAI's chat API
GroupKey = tuple[str, str, int]


class Transcript(Record, frozen=True, kw_only=True):
    """One agent's episode, whether it was trained on or not."""

    format_version: int = TRANSCRIPTS_VERSION
    source: str
    group: int  # rollouts of one prompt share it
    messages: list[Message]
    task: dict[str, Any]  # the row's fields
    rewards: dict[str, float | None] = {}  # before their weights; None where one didn't apply
    reward: float | None = None
    advantage: float | None = None  # None in an eval, for a dropped rollout, and where rewards are not used
    turn_advantages: list[float] = []  # each turn's mean, if its tokens differ. `advantage` is then the mean of all
    extra: dict[str, str] = {}  # from `log_extra`, or an environment's `trace.info`
    finish_reason: str | None = None  # "stop" or "length"; None if the model never answered
    policy_version: int | None = None
    dropped: str | None = None  # the reason
    detail: str = ""  # more about that reason, or why a rollout that was not dropped is left out of the batch
    episode: int | None = None  # `Rollout.episode` in the step's batch; None if it is not in the batch
    agent: str = "agent"
    sampling: str = ""  # in an eval, the name of a further sampling
    output_tokens: int = 0
    malformed_tool_calls: int = 0
    given_replies: int = 0  # assistant messages that came with the task, such as few-shot examples

    @property
    def group_key(self) -> GroupKey:
        return self.source, self.sampling, self.group

    def split(self) -> tuple[list[Message], list[Message]]:
        """Split the messages before the first that the model wrote."""
        replies = [index for index, each in enumerate(self.messages) if each.get("role") == "assistant"]
        first = min(replies[self.given_replies :], default=len(self.messages))
        return self.messages[:first], self.messages[first:]


class _Line(Transcript, frozen=True, kw_only=True):
    """A transcript as it is stored. From version 2, it leaves out the row and prompt of its group's first line."""

    task: dict[str, Any] = {}
    shared_task: bool = False  # its `task` is that of the group's first line
    shared_messages: int = 0  # so many of that line's messages come before its own


def write_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    write_atomically(path, encode_transcripts(transcripts))


def encode_transcripts(transcripts: Iterable[Transcript]) -> bytes:
    firsts: dict[GroupKey, Transcript] = {}
    lines = []
    for transcript in transcripts:
        lines.append(_line(transcript, firsts.get(key := transcript.group_key)))
        firsts.setdefault(key, transcript)
    return b"\n".join([*lines, b""])


def _line(transcript: Transcript, first: Transcript | None) -> bytes:
    """`first` is the first of its group, unless it is that itself."""
    line, (prompt, rest), shared = msgspec.structs.asdict(transcript), transcript.split(), 0
    if first is not None and (transcript.task is first.task or _encode(transcript.task) == _encode(first.task)):
        most = min(len(prompt), len(first.messages))
        while shared < most and prompt[shared] == first.messages[shared]:
            shared += 1
        del line["task"]
        line.update(shared_task=True, shared_messages=shared, messages=transcript.messages[shared:])
    if len(whole := _encode(line)) <= MAX_DETAIL_CHARS:  # so nothing in it can be too long
        return whole
    later = (each if each.get("role") == "assistant" else _each_limited(each) for each in rest)
    line["messages"] = [*map(_each_limited, prompt[shared:]), *later]
    line["extra"] = _each_limited(transcript.extra)
    line["detail"] = _limited(transcript.detail, MAX_DETAIL_CHARS)
    return _encode(line | {"task": _each_limited(transcript.task)} if "task" in line else line)


def _each_limited(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _limited(value, MAX_TEXT_CHARS) for name, value in fields.items()}


def _limited(value: Any, max_chars: int) -> Any:
    """Cut a value that is too long to both ends of its text or its JSON."""
    text = value if isinstance(value, str) else _encode(value).decode()
    if len(text) <= max_chars:
        return value
    half = max_chars // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters are left out of the transcript] {text[-half:]}"


def _encode(value: Any) -> bytes:
    """Encode anything: a task or a tool can hold any object, and none may cost a run its step."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError):
        return msgspec.json.encode(_as_json(value))


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_json(str(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's arrays and numbers
        return _as_json(value.tolist())
    try:
        msgspec.json.encode(value)
    except (TypeError, ValueError):  # the second is for half of a character, which UTF-8 can't hold
        return str(value).encode(errors="backslashreplace").decode()
    return value


def read_transcripts(path: Path) -> list[Transcript]:
    """Read a file's transcripts, each with its row and all its messages."""
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(io.BytesIO(content).readline().strip() or b"{}", type=Record).format_version
        if version > TRANSCRIPTS_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer prime_rl. Upgrade to open it.")
        lines = msgspec.json.Decoder(_Line).decode_lines(content)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"Can't read the transcripts {path}: {error}") from error
    if len(transcripts := list(_whole(lines))) < len(lines):
        raise UserError(f"Can't read the transcripts {path}: a group's first line, which has its row, is missing.")
    return transcripts


def salvage_transcripts(path: Path) -> list[Transcript]:
    """Read those that are still whole in a file that `read_transcripts` refuses."""
    lines, decoder = [], msgspec.json.Decoder(_Line)
    with suppress(OSError):
        for line in path.read_bytes().split(b"\n"):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                lines.append(decoder.decode(line))
    return list(_whole(line for line in lines if line.format_version <= TRANSCRIPTS_VERSION))


def _whole(lines: Iterable[_Line]) -> Iterator[Transcript]:
    """Put back what the lines share. One whose group has lost its first line is left out."""
    firsts: dict[GroupKey, _Line] = {}
    for line in lines:
        fields = msgspec.structs.asdict(line)
        del fields["shared_task"], fields["shared_messages"]
        if not line.shared_task:
            firsts.setdefault(line.group_key, line)
            yield Transcript(**fields)
        elif first := firsts.get(line.group_key):
            fields.update(task=first.task, messages=first.messages[: line.shared_messages] + line.messages)
            yield Transcript(**fields)


# An escaped backslash, or JSON's escapes of characters beyond ASCII.
ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, call: Any) -> Self:
        """Read a call. OpenAI nests the name and the arguments under `function`, and verifiers does not."""
        fields = call if isinstance(call, dict) else {"arguments": call}
        if isinstance(fields.get("function"), dict):
            fields = fields | fields["function"]
        id, name, arguments = ("" if fields.get(key) is None else as_text(fields[key]) for key in cls.__struct_fields__)
        return cls(id, name, ESCAPES.sub(_unescaped, arguments))

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


class ShownMessage(msgspec.Struct, frozen=True):
    role: str
    name: str  # of a tool's answer: the tool, and the call that it answers
    reasoning: str
    content: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, message: dict[str, Any]) -> Self:
        content, calls = message.get("content") or "", message.get("tool_calls") or []
        parts = [part.get("text", part) if isinstance(part, dict) else part for part in _listed(content)]
        return cls(
            role=as_text(message.get("role", "")),
            name=" · ".join(as_text(message[key]) for key in ("name", "tool_call_id") if message.get(key)),
            reasoning=as_text(message.get("reasoning_content") or ""),
            content=("" if all(isinstance(part, str) for part in parts) else "\n").join(map(as_text, parts)),
            calls=list(map(ToolCall.of, _listed(calls))),
        )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _unescaped(escapes: re.Match[str]) -> str:
    """Undo escapes. Half of a character stays one, since UTF-8 can't hold it."""
    if escapes[0] == "\\\\":
        return escapes[0]
    return json.loads(f'"{escapes[0]}"').encode(errors="backslashreplace").decode()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
    yield from (Passage(f"extra {name}", text) for name, text in transcript.extra.items())
    yield Passage("dropped" if transcript.dropped else "left out", transcript.detail)
    yield Passage("dropped", transcript.dropped or "")


def _values(data: Any) -> Iterator[str]:
    """Yield the text of everything in nested data but the keys, which every transcript has."""
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values(item)
    elif data is not None:
        yield str(data)
