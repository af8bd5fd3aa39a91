"""Ctrl-C and SIGTERM, put off until the weights are in a state that can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prime_rl.files.polling import exists_now
from prime_rl.trainer.ranks import Ranks


class Stopped(SystemExit):
    """Ends the process with the code that a shell gives for the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    def __init__(self, ranks: Ranks, file: Path) -> None:
        self.ranks, self.file, self.received = ranks, file, 0

    @property
    def signal(self) -> int:
        """The signal that this rank has had, or 0. The file counts as a SIGTERM."""
        return self.received or (signal.SIGTERM if exists_now(self.file) else 0)

    def check(self) -> None:
        """Raise `Stopped` on all ranks if any has had a signal."""
        if number := self.ranks.max(self.signal):
            raise Stopped(number)


@contextmanager
def deferring_signals(ranks: Ranks, file: Path) -> Iterator[StopRequest]:
    request = StopRequest(ranks, file)

    def note(number: int, _frame: object) -> None:
        request.received = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
