"""What all commands share: help, signals, and errors without a traceback."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType

from prime_rl.configs.loading import C, load_config
from prime_rl.configs.reference import help_text
from prime_rl.configs.secrets import refuse_marks, scrub
from prime_rl.errors import MAX_LOGGED_CHARS, UserError, shortened
from prime_rl.launcher.console import Interrupted, interruptible
from prime_rl.monitors.console import printable_lines


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    print(_fit_to_print("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)


def _fit_to_print(text: str) -> str:
    return printable_lines(shortened(scrub(text), MAX_LOGGED_CHARS))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit on a user's error without a traceback. Errors may quote any text, so control characters are made safe."""
    sys.excepthook = _print_traceback
    try:
        yield
    except UserError as error:
        sys.exit(_fit_to_print(f"error: {error}"))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
            raise
        sys.exit(_fit_to_print(f"error: Can't use {error.filename or 'the run folder'}: {error.strerror}."))


def allow_bytecode() -> None:
    """uv installs no bytecode. If none may be written either, each process compiles torch and vLLM at every start."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


@contextmanager
def stoppable(advice: Callable[[], str] = str) -> Iterator[None]:
    """Plain errors, and a signal unwinds the body so that it can clear up. `advice` then says how to go on."""
    try:
        with interruptible(), plain_errors():
            yield
    except Interrupted as interrupted:
        print(printable_lines(f"Stopped. {advice()}".strip()), file=sys.stderr)
        sys.exit(128 + interrupted.args[0])


def command(
    name: str,
    summary: str,
    model: type[C],
    action: Callable[[C], object],
    advice: Callable[[C], str] | None = None,
    load: Callable[[type[C], Sequence[str]], C] = load_config,
) -> None:
    """Load the command line as a `model`, and call `action` on it. `advice` says how to go on after a signal."""
    arguments = sys.argv[1:]
    if not arguments or {"-h", "--help"} & set(arguments):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
        print(help_text(name, summary, model))
        return
    allow_bytecode()
    config: C | None = None
    with stoppable(lambda: advice(config) if advice and config else ""):
        config = load(model, arguments)
        refuse_marks(config.as_data())
        action(config)
