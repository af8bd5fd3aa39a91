"""Every wait between processes has a name and an end."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder

POLL_S = 0.01
LONGEST_POLL_S = 0.25


@contextmanager
def waiting(folder: RunFolder, role: str, what: str) -> Iterator[None]:
    """Note what a process waits for, such as "batch 3 from the orchestrator". The launcher shows it on a failure."""
    with suppress(OSError):  # the note is a courtesy: a full disk is reported by the write that matters
        folder.logs.mkdir(parents=True, exist_ok=True)
        folder.status(role).write_text(what)
    yield
    folder.status(role).unlink(missing_ok=True)


def waited_too_long(role: str, what: str, timeout_s: float) -> UserError:
    return UserError(f"The {role} waited {timeout_s:g} s for {what}. The limit is `wait_timeout_s`.")


def wait_until(ready: Callable[[], bool], folder: RunFolder, role: str, what: str, timeout_s: float) -> None:
    """Block until `ready()`, which may raise to end the wait."""
    started = time.monotonic()
    with waiting(folder, role, what):
        while not ready():
            if (waited_s := time.monotonic() - started) > timeout_s:
                raise waited_too_long(role, what, timeout_s)
            time.sleep(min(max(POLL_S, waited_s / 100), LONGEST_POLL_S))  # every rank asks the file server each time
