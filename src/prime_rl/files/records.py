"""Small versioned JSON files."""

from pathlib import Path
from typing import TypeVar

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically

RECORD_VERSION = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = RECORD_VERSION


R = TypeVar("R", bound=Record)


def write_record(path: Path, record: Record) -> None:
    write_atomically(path, msgspec.json.encode(record))


def require_known_version(record: bytes, path: Path) -> None:
    if (version := msgspec.json.decode(record, type=Record).format_version) > RECORD_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer prime_rl. Upgrade to open it.")


def read_record(path: Path, kind: type[R]) -> R:
    try:
        require_known_version(content := path.read_bytes(), path)
        return msgspec.json.decode(content, type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
