"""Forking workers that have the environments already loaded, and ending them with all that they started."""

import atexit
import ctypes
import gc
import io
import itertools
import logging
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import psutil

from prime_rl.descendants import adopt_orphans, die_with_parent, kill_all_below

logger = logging.getLogger(__name__)

KILL_S = 1


class Pulse(ctypes.Structure):
    """Memory that a worker shares with the orchestrator, which can read it whatever the worker is doing."""

    _fields_ = [("pid", ctypes.c_int64), ("beats", ctypes.c_int64), ("episode", ctypes.c_int64)]

    @classmethod
    def at(cls, descriptor: int) -> "Pulse":
        pulse = cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))
        os.close(descriptor)
        return pulse


@dataclass(frozen=True)
class Fork:
    keeper: psutil.Process  # the worker's parent. As a subreaper, it stays the ancestor of all that the worker starts
    connection: socket.socket
    pulse: Pulse

    def kill(self) -> None:
        deadline = time.monotonic() + KILL_S
        with suppress(psutil.NoSuchProcess):
            while kill_all_below(self.keeper):  # the keeper ends with the last of them
                if time.monotonic() > deadline:  # one that waits on a disk dies only when that returns
                    break
            self.keeper.kill()


class Forker:
    """A copy of this process as it is now, before it has an event loop or connections, which forks on request."""

    def __init__(self, main: Callable[[socket.socket, Pulse], None]) -> None:
        self._requests, theirs = socket.socketpair()
        _flush(files := instances_of(io.IOBase))  # or each copy would write out what they hold once more
        if others := [each.name for each in threading.enumerate()[1:] if each.name != "tqdm_monitor"]:
            logger.warning(
                "A worker has none of the threads that loading has started (%s). Code that counts on one will time "
                "out: start pools and clients in `Env.start`, or where they are first used.",
                ", ".join(others),
            )
        self._pid = os.fork()
        if not self._pid:
            self._requests.close()
            _as_child(lambda: _serve(theirs, main, files))
        theirs.close()

    def fork(self) -> Fork:
        ours, theirs = socket.socketpair()
        shared = os.memfd_create("pulse")
        os.ftruncate(shared, ctypes.sizeof(Pulse))
        with theirs:
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), shared])
        if not (pid := int.from_bytes(self._requests.recv(4))):
            raise ChildProcessError("The process that starts the environments' workers has died.")
        return Fork(psutil.Process(pid), ours, Pulse.at(shared))

    def close(self) -> None:
        self._requests.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def instances_of(*kinds: type) -> list[Any]:
    """Among the objects that the garbage collector still tracks, which leaves out those of the libraries' imports."""
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return list(itertools.compress(objects, map(wanted.__contains__, map(type, objects))))


def run_exit_hooks() -> None:
    """In a worker, do what Python would as it exits. The hooks from before the fork are the orchestrator's to run."""
    atexit._run_exitfuncs()
    _flush(instances_of(io.IOBase))


def _flush(files: list[io.IOBase]) -> None:
    for file in (sys.stdout, *files):
        with suppress(OSError, ValueError):  # closed, or not for writing
            file.flush()


def _serve(requests: socket.socket, main: Callable[[socket.socket, Pulse], None], files: list[io.IOBase]) -> None:
    def keep(connection: int, shared: int) -> None:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        adopt_orphans()
        if not os.fork():
            _as_child(lambda: work(socket.socket(fileno=connection), Pulse.at(shared)))
        os.close(connection)
        with suppress(ChildProcessError):
            while True:
                os.wait()

    def work(connection: socket.socket, pulse: Pulse) -> None:
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        connection.set_inheritable(False)
        pulse.pid = os.getpid()
        main(connection, pulse)

    atexit._clear()
    atexit.register(_flush, files)
    gc.freeze()  # or each copy's collections would touch, and so duplicate, every page
    signal.signal(signal.SIGTERM, lambda *_: None)  # if a whole job gets one, the orchestrator ends us in order
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if not (pid := os.fork()):
            _as_child(lambda: keep(*descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
        np.random.seed()  # or all workers would draw the same numbers. Python's `random` sees to that itself
        requests.sendall(pid.to_bytes(4))


def _as_child(main: Callable[[], None]) -> NoReturn:
    """It dies with its parent, hears no Ctrl-C, and never returns into its parent's code."""
    try:
        die_with_parent()
        os.setsid()
        main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
