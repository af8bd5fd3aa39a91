"""Forking workers that have the libraries already imported, and ending them with all that they started."""

import atexit
import ctypes
import gc
import mmap
import multiprocessing.process
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

import psutil

from prime_rl.descendants import adopt_orphans, die_with_parent, kill_all_below

KILL_S = 1


class Pulse(ctypes.Structure):
    """Memory that a worker shares with the orchestrator, which can read it whatever the worker is doing."""

    _fields_ = [("pid", ctypes.c_int64), ("beats", ctypes.c_int64), ("job", ctypes.c_int64)]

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
    """A copy of this process as it is now, which forks on request.

    Make it before this process has an event loop, connections or any of the user's code, whose threads a copy lacks.
    """

    def __init__(self, main: Callable[[socket.socket, Pulse], None]) -> None:
        self._requests, theirs = socket.socketpair()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()  # or each copy would write out what it holds once more
        self._pid = os.fork()
        if not self._pid:
            self._requests.close()
            _as_child(lambda: _serve(theirs, main))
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


def _serve(requests: socket.socket, main: Callable[[socket.socket, Pulse], None]) -> None:
    def keep(connection: int, shared: int) -> None:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        adopt_orphans()
        if not (worker := os.fork()):
            _as_child(lambda: work(socket.socket(fileno=connection), Pulse.at(shared)))
        with suppress(ChildProcessError):
            while True:
                if os.wait()[0] == worker:  # a pool that it forked still holds the connection, which would hide that
                    socket.socket(fileno=connection).shutdown(socket.SHUT_RDWR)

    def work(connection: socket.socket, pulse: Pulse) -> None:
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        connection.set_inheritable(False)
        pulse.pid = os.getpid()
        main(connection, pulse)

    # The exit hooks and the children are the original's, and so is the main script, which a spawned pool would run.
    atexit._clear()
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    sys.modules["__main__"] = ModuleType("__main__")
    gc.freeze()  # or each copy's collections would touch, and so duplicate, every page
    signal.signal(signal.SIGTERM, lambda *_: None)  # if a whole job gets one, the orchestrator ends us in order
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if not (pid := os.fork()):
            _as_child(lambda: keep(*descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
        requests.sendall(pid.to_bytes(4))


def _as_child(main: Callable[[], None]) -> NoReturn:
    """Run `main` in a fork that dies with its parent, hears no Ctrl-C, and never returns into its parent's code."""
    try:
        die_with_parent()
        os.setsid()
        main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
