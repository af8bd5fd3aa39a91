"""Seeing to it that no process outlives the one that started it, even from a session of its own. Linux only."""

import atexit
import ctypes
import gc
import io
import itertools
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
POOLS_S = 2  # for process pools to end in order, since a process that is killed leaves its semaphores behind


def adopt_orphans() -> None:
    """Make this process a subreaper, which stays the ancestor of all that its children start."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def removing(folder: Path) -> Iterator[None]:
    """Delete the folder after the body, even if this process is killed. Its death closes a pipe that a shell reads."""
    command = ["sh", "-c", 'read -r _; rm -rf -- "$0"', str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        assert shell.stdin is not None
        os.register_at_fork(after_in_child=shell.stdin.close)
        yield


def kill_all_below(ancestor: psutil.Process) -> bool:
    """Returns whether there were any. If so, one of them may have started another meanwhile."""
    descendants = ancestor.children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(descendants)


def run_exit_hooks() -> None:
    """Do what Python does as it exits, but don't wait for threads and processes: a user's may never end."""
    if pools := sys.modules.get("concurrent.futures.process"):
        (ending := threading.Thread(target=pools._python_exit, daemon=True)).start()
        ending.join(POOLS_S)
    end_multiprocessing = multiprocessing.util._exit_function  # type: ignore[attr-defined]
    atexit.unregister(end_multiprocessing)
    atexit._run_exitfuncs()
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.kill()
    end_multiprocessing()  # which removes the pools' semaphores and folders
    flush_files()


def flush_files() -> None:
    objects = gc.get_objects()  # without those of the libraries' imports, which are frozen
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    for file in (sys.stdout, sys.stderr, *itertools.compress(objects, map(kinds.__contains__, map(type, objects)))):
        with suppress(OSError, ValueError):  # closed, or not for writing
            file.flush()


@contextmanager
def exiting() -> Iterator[None]:
    """End the process with the body, with Python's usual message and exit code, whatever threads are still running."""
    code = 1
    try:
        yield
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())  # type: ignore[arg-type]
    finally:
        try:
            run_exit_hooks()
        finally:
            os._exit(code)
