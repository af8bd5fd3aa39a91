"""A process's output: copied to its log, and kept in memory too, since a full disk may be what it has to tell."""

import os
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from prime_rl.configs.secrets import scrub
from prime_rl.files.atomic import PRIVATE_MODE

KEPT_BYTES = 2**20
MAX_CAUSES = 5
MAX_CAUSE_LINES = 4
MAX_LINE_CHARS = 1000
DRAIN_S = 2  # the pipe stays open if a process has escaped its keeper
OUR_ERROR = "error: "
TRACEBACK = "Traceback (most recent call last):"
# What torch puts before a rank's lines, and vLLM before those of its processes and its logger.
PREFIX = re.compile(r"(\[rank\d+\]: ?)?(\(\S+ pid=\d+\) ?)*(?P<logged>[A-Z]+ \d\d-\d\d [\d:]+ \[\S+\] ?)?")


class Log:
    def __init__(self, path: Path, output: IO[bytes]) -> None:
        with suppress(OSError):  # as on a file system without modes
            path.chmod(PRIVATE_MODE)  # vLLM logs its arguments, and users' code prints what it likes
        self._path = path
        self._chunks: deque[bytes] = deque()
        self._unwritable: OSError | None = None
        self._copier = threading.Thread(target=self._copy, args=(output,), daemon=True)
        self._copier.start()

    def drain(self) -> None:
        """Wait for the last output of a process that has ended."""
        self._copier.join(DRAIN_S)

    def lines(self) -> list[str]:
        """The last of them, as others may see them."""
        self.drain()
        text = scrub(b"".join(self._chunks.copy()).decode(errors="replace"))
        return [line[:MAX_LINE_CHARS] for line in text.splitlines()]

    def tail(self, count: int) -> str:
        """The last lines, and the errors that lie further back."""
        lines = self.lines()
        tail = lines[-count:]
        earlier = [cause for cause in causes(lines) if cause.split("\n")[0] not in "\n".join(tail)][-MAX_CAUSES:]
        title = f"The end of {self._path}:"
        if self._unwritable:
            title = f"{self._path} could not be written: {self._unwritable.strerror}. The end of the output:"
        shown = [title, *_indented(tail)]
        return "\n".join([*shown, "Errors before that, oldest first:", *_indented(earlier)] if earlier else shown)

    def _copy(self, output: IO[bytes]) -> None:
        kept = 0
        with output:
            while chunk := os.read(output.fileno(), 2**16):
                self._chunks.append(chunk)
                kept += len(chunk)
                while kept > KEPT_BYTES:
                    kept -= len(self._chunks.popleft())
                try:
                    with self._path.open("ab") as file:
                        file.write(chunk)
                except OSError as error:
                    self._unwritable = error


def causes(lines: Sequence[str]) -> list[str]:
    """Our own error messages, or else the exceptions of all tracebacks: each once, oldest first."""
    return list(dict.fromkeys([line for line in lines if line.startswith(OUR_ERROR)] or _exceptions(lines)))


def _exceptions(lines: Sequence[str]) -> Iterator[str]:
    """Several processes write at once, so a traceback is followed by the prefix of its lines."""
    by_writer: dict[str, list[str]] = {}  # the message that its indented lines continue
    found: list[list[str]] = []
    in_traceback: set[str] = set()
    for line in lines:
        prefix = PREFIX.match(line)
        assert prefix is not None  # all its parts are optional
        writer, text = line[: prefix.start("logged") if prefix["logged"] else prefix.end()], line[prefix.end() :]
        if (prefix["logged"] or "").startswith("WARNING") or not text.strip():
            continue
        if text == TRACEBACK:
            in_traceback.add(writer)
            by_writer.pop(writer, None)
        elif text[0].isspace():
            by_writer.get(writer, []).append(text)
        elif writer in in_traceback:
            in_traceback.remove(writer)
            found.append([text])
            by_writer[writer] = found[-1]
        else:
            by_writer.pop(writer, None)
    return ("\n".join(message[:MAX_CAUSE_LINES]) for message in found)


def _indented(texts: Sequence[str]) -> list[str]:
    return [f"    {line}" for text in texts for line in text.split("\n")]
