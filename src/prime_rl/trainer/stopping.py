"""Ctrl-C and SIGTERM, put off until the weights are in a state that can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prime_rl.trainer.ranks import Ranks


class Stopped(SystemExit):
    """Ends the process with the code that a shell gives for the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.signal = ranks, 0

    def check(self) -> None:
        """Raise `Stopped` on all ranks if any has had a signal."""
        if number := self.ranks.max(self.signal):
            raise Stopped(number)


@contextmanager
def deferring_signals(ranks: Ranks) -> Iterator[StopRequest]:
    request = StopRequest(ranks)

    def note(number: int, _frame: object) -> None:
        request.signal = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
