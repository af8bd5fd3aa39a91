"""The launcher's side of the terminal: its messages, and Ctrl-C, SIGTERM and SIGHUP as one exception."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from prime_rl.monitors.console import printable_lines


def log(text: str) -> None:
    print(printable_lines(text), flush=True)


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """Its argument is the signal's number."""


def _stop(number: int, frame: FrameType | None) -> None:
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)  # a second Ctrl-C must not cut the checkpoint short
    raise Interrupted(number)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` in the body at the first signal, and afterwards put the caller's own handlers back."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        if number != signal.SIGHUP or previous[number] != signal.SIG_IGN:  # leave nohup be
            signal.signal(number, _stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
