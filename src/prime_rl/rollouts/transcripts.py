"""Rollouts as a person reads them, and their files: one line of JSON for each."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.files.records import Record


class Transcript(Record, frozen=True, kw_only=True):
    """One agent's episode, whether it was trained on or not."""

    source: str
    group: int  # rollouts of one prompt share it
    messages: list[dict[str, Any]]  # as in OpenAI's chat API
    task: dict[str, Any]  # the row's fields
    rewards: dict[str, float | None] = {}  # before their weights; None where one didn't apply
    reward: float | None = None
    advantage: float | None = None  # None in an eval, and for a dropped rollout
    finish_reason: str | None = None  # "stop" or "length"; None if the model never answered
    policy_version: int | None = None
    dropped: str | None = None  # the reason
    detail: str = ""  # more about that reason
    episode: int | None = None  # `Rollout.episode` in the step's batch; None if it is not in the batch
    agent: str = "agent"
    sampling: str = ""  # in an eval, the name of a further sampling
    output_tokens: int = 0
    malformed_tool_calls: int = 0


def write_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    write_atomically(path, msgspec.json.Encoder().encode_lines(transcripts))


def read_transcripts(path: Path) -> list[Transcript]:
    try:
        return msgspec.json.Decoder(Transcript).decode_lines(path.read_bytes())
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"Can't read the transcripts {path}: {error}") from error
