"""Rollouts as a person reads them, and their files: one line of JSON for each."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.files.records import Record, require_known_version


class Transcript(Record, frozen=True, kw_only=True):
    """One agent's episode, whether it was trained on or not."""

    source: str
    group: int  # rollouts of one prompt share it
    messages: list[dict[str, Any]]  # as in OpenAI's chat API
    task: dict[str, Any]  # the row's fields
    rewards: dict[str, float | None] = {}  # before their weights; None where one didn't apply
    reward: float | None = None
    advantage: float | None = None  # None in an eval, for a dropped rollout, and where rewards are not used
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


def encode_transcripts(transcripts: Iterable[Transcript]) -> bytes:
    """A task or a tool can hold any object, and none of them may cost a run its step."""
    lines, encoder = [], msgspec.json.Encoder()
    for transcript in transcripts:
        try:
            lines.append(encoder.encode(transcript))
        except (TypeError, ValueError):
            lines.append(encoder.encode(_as_json(msgspec.structs.asdict(transcript))))
    return b"\n".join([*lines, b""])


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


def write_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    write_atomically(path, encode_transcripts(transcripts))


def read_transcripts(path: Path) -> list[Transcript]:
    try:
        content = path.read_bytes()
        require_known_version(content.partition(b"\n")[0] or b"{}", path)
        return msgspec.json.Decoder(Transcript).decode_lines(content)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"Can't read the transcripts {path}: {error}") from error
