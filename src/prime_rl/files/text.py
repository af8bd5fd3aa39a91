"""Reading a user's file as text."""

import fileinput
import io
import json
import re
import zlib
from pathlib import Path

from prime_rl.errors import UserError


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    """Read a file, and decompress it if its name ends in `.gz` or `.bz2`."""
    try:
        with fileinput.hook_compressed(path.expanduser(), "rb") as file:
            return bytes(file.read())
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}") from error


def decode(content: bytes, path: Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with Unix line ends. A legacy code page can only be guessed, so it is refused."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].decode(error.encoding, "replace").splitlines())
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. It has the byte {error.object[error.start]:#04x}, "
            "as a file in a code page such as Windows-1252 may. Save the file as UTF-8, or if it is compressed with "
            "gzip, end its name in .gz."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: there is a NUL character. Remove it, and save the file as UTF-8.")
    return text


def require_whole_characters(value: object, place: str) -> None:
    """Refuse half of an emoji, which JSON can spell and no tokenizer takes."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if half := re.search("[\ud800-\udfff]", text):
        raise UserError(
            f"{place}: \\u{ord(half[0]):04x} is half of a character (a lone surrogate), "
            "as when an emoji is cut in two. Remove it."
        )
