"""Seeing to it that no process outlives the one that started it, even from a session of its own. Linux only."""

import ctypes
import signal
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Make this process a subreaper, which stays the ancestor of all that its children start."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_all_below(ancestor: psutil.Process) -> bool:
    """Returns whether there were any. If so, one of them may have started another meanwhile."""
    descendants = ancestor.children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(descendants)
