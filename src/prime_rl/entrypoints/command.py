"""What all commands share: help, signals, and errors without a traceback."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from prime_rl.configs.loading import C, load_config
from prime_rl.configs.reference import help_text
from prime_rl.errors import UserError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(KeyboardInterrupt):
    """A signal asked us to stop."""


def _stop(number: int, frame: FrameType | None) -> None:
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)  # a second Ctrl-C must not cut the checkpoint short
    raise Stopped(number)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
            raise
        sys.exit(f"error: Can't use {error.filename or 'the run folder'}: {error.strerror}.")


def allow_bytecode() -> None:
    """uv installs no bytecode. If none may be written either, each process compiles torch and vLLM at every start."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def command(name: str, summary: str, model: type[C], action: Callable[[C], object]) -> None:
    arguments = sys.argv[1:]
    if not arguments or {"-h", "--help"} & set(arguments):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
        print(help_text(name, summary, model))
        return
    allow_bytecode()
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # leave nohup be
            signal.signal(number, _stop)
    try:
        with plain_errors():
            action(load_config(model, arguments))
    except Stopped as stopped:
        print("Stopped." + (" Add --resume to go on." if "resume" in model.model_fields else ""), file=sys.stderr)
        sys.exit(128 + stopped.args[0])
