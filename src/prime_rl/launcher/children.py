"""Starting, watching and stopping the processes of a run."""

import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from prime_rl.configs.secrets import scrub
from prime_rl.errors import UserError
from prime_rl.files.polling import exists_now
from prime_rl.launcher.logs import OUR_ERROR, Log, causes
from prime_rl.run.folder import RunFolder

GRACE_S = 10  # to stop, for a process with nothing large to save; with the wait for W&B, all is gone within 15
PATIENT_S = 3  # a stop that takes longer is explained
POLL_S = 0.1
TAIL_LINES = 20


@dataclass(frozen=True)
class Process:
    name: str  # "trainer", "orchestrator", "inference", "inference_1"...
    command: list[str]
    env: Mapping[str, str] = field(default_factory=dict)
    grace_s: float = GRACE_S  # from being asked to stop until it is killed
    after: Sequence[Path] = ()  # if there are any, it starts once one of these files exists
    remote: bool = False  # the user runs the command, on another host
    holder: socket.socket | None = None  # of a server's port, which is its own for as long as this is open

    @property
    def is_server(self) -> bool:
        return self.name.startswith("inference")

    @property
    def part(self) -> str:
        """The part of the run whose `env_vars` it gets."""
        return "inference" if self.is_server else "orchestrator" if self.name == "orchestrator" else "trainer"


class Remote:
    """A process on another host, known only by the files that it leaves."""

    def __init__(self, process: Process, folder: RunFolder) -> None:
        self.process, self._folder = process, folder

    @property
    def running(self) -> bool:
        return exists_now(self._folder.joined(self.process.name))

    @property
    def exit_code(self) -> int | None:
        return 0 if exists_now(self._folder.done(self.process.name)) else None


class Child:
    def __init__(self, process: Process, folder: RunFolder) -> None:
        self.process = process
        self.log = folder.logs / f"{process.name}.log"
        folder.logs.mkdir(exist_ok=True)
        self.log.touch()
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", "prime_rl.launcher.keeper", *process.command],
            env={**os.environ, **process.env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the rest in order
        )
        assert self._keeper.stdin is not None and self._keeper.stdout is not None
        os.register_at_fork(after_in_child=self._keeper.stdin.close)  # or a script's forked pool would keep it open
        self._output = Log(self.log, self._keeper.stdout)

    @property
    def running(self) -> bool:
        return self.exit_code is None

    @property
    def exit_code(self) -> int | None:
        return self._keeper.poll()

    def terminate(self) -> None:
        if self.process.command[0] != "srun":  # which would answer by killing its tasks
            self._keeper.terminate()

    def kill(self) -> None:
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()  # tells the keeper to kill them all
        self._keeper.wait()
        if self._keeper.returncode < 0:  # the keeper itself was killed
            with suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
        self._output.drain()

    def cause(self) -> str:
        """The error that its end began with, if it wrote one."""
        return next(iter(causes(self._output.lines())), "")

    def fate(self) -> str:
        code = self.exit_code or 0
        number = code - 128 if code > 128 else -code
        if number not in signal.valid_signals():
            return f"The {self.process.name} process exited with code {code}"
        hint = ", which is what the kernel does when memory runs out" if number == signal.SIGKILL else ""
        return f"The {self.process.name} process was ended by signal {number} ({signal.strsignal(number)}){hint}"

    def log_tail(self) -> str:
        return self._output.tail(TAIL_LINES)


class Children:
    def __init__(self, folder: RunFolder, wait_timeout_s: float, max_server_restarts: int) -> None:
        self._folder = folder
        self._restarts_left = max_server_restarts
        self._patience_s = 2 * wait_timeout_s  # a process that waits for another gives up first, and knows more
        self._step, self._step_seen_at = -1, time.monotonic()
        self._children: dict[str, Child] = {}
        self._remote: list[Remote] = []
        self._delayed: list[Process] = []
        self._false_starts: set[str] = set()
        self._news: list[str] = []

    def start(self, process: Process) -> None:
        """Or, for a process that is delayed or remote, see to it that it will be started."""
        self._folder.status(process.name).unlink(missing_ok=True)
        if process.remote:
            self._remote.append(Remote(process, self._folder))
            self._news.append(f"On its host, start: {shlex.join(process.command)}")
        elif process.after and not any(map(exists_now, process.after)):
            self._delayed.append(process)
        else:
            self._children[process.name] = Child(process, self._folder)

    @property
    def done(self) -> bool:
        """Servers never finish, so they don't count."""
        return not self._delayed and all(each.exit_code == 0 for each in self._workers())

    def check(self, step: int, *, servers_have_worked: bool = False) -> list[str]:
        """Start what is due and restart servers that died, and return the lines to tell the user.

        Any other death ends the run, and so does a standstill.
        """
        self._require_progress(step)
        delayed, self._delayed = self._delayed, []
        for process in delayed:
            self.start(process)
        for child in list(self._children.values()):
            if not child.running and (child.exit_code or child.process.is_server):
                self._restart(child, servers_have_worked)
        news, self._news = self._news, []
        return news

    def _restart(self, child: Child, servers_have_worked: bool) -> None:
        child.kill()
        worth_a_try = child.process.is_server and (servers_have_worked or self._may_yet_start(child))
        if not worth_a_try or self._restarts_left == 0:
            limit = ", and `deployment.max_server_restarts` is used up" if worth_a_try else ""
            raise UserError("\n".join([f"{child.fate()}{limit}.", *self._waits(child), child.log_tail()]))
        self._restarts_left -= 1
        self.start(child.process)
        cause = f" ({child.cause()})" if child.cause() else ""
        self._news.append(f"{child.fate()}{cause}. Restarting it; {self._restarts_left} restarts are left.")

    def _may_yet_start(self, server: Child) -> bool:
        """A server whose engine was killed exits just as one that can't start does, so each gets one more try."""
        if not 0 <= (server.exit_code or 0) <= 128:  # a signal
            return True
        is_first = server.process.name not in self._false_starts
        self._false_starts.add(server.process.name)
        return is_first and not server.cause().startswith(OUR_ERROR)  # what we refuse, we would refuse again

    def _workers(self) -> list[Child | Remote]:
        return [*(child for child in self._children.values() if not child.process.is_server), *self._remote]

    def _require_progress(self, step: int) -> None:
        if step != self._step:
            self._step, self._step_seen_at = step, time.monotonic()
        elif time.monotonic() - self._step_seen_at > self._patience_s:
            busy = [name for name, child in self._children.items() if child.exit_code is None]
            message = (
                f"The launcher waited {self._patience_s:g} s for the run to get past step {step}, with "
                f"{', '.join(busy) or 'nothing of its own'} still running. The limit is twice `wait_timeout_s`."
            )
            raise UserError("\n".join([message, *self._waits()]))

    def _waits(self, dead: Child | None = None) -> Iterator[str]:
        for name, child in self._children.items():
            with suppress(OSError):
                if child is not dead and (what := self._folder.status(name).read_text()):
                    yield f"The {name} was waiting for {scrub(what)}."

    def stop(self, log: Callable[[str], None] = lambda text: None) -> None:
        """The trainer has a step to save, and the orchestrator sandboxes to clear. The servers go at once."""
        asked_at = time.monotonic()
        for child in self._children.values():
            if not child.process.is_server:
                child.terminate()
        try:
            for child in self._children.values():
                if child.process.is_server:
                    child.kill()
            for worker in self._await_workers(asked_at, PATIENT_S):
                log(f"Waiting up to {worker.process.grace_s:.0f} s for the {worker.process.name} to stop.")
        finally:  # neither Ctrl-C nor a terminal that has gone may cut a checkpoint short
            self._await_workers(asked_at, math.inf)
            trainer_is_late = any(each.running and each.process.name == "trainer" for each in self._workers())
            for child in self._children.values():
                child.kill()
        if trainer_is_late:
            log("The trainer did not stop in time, so its last steps may be unsaved. The limit is `stop_timeout_s`.")

    def _await_workers(self, asked_at: float, limit_s: float) -> list[Child | Remote]:
        """Wait until each has stopped or used up its grace. Returns those that had not by `limit_s`."""
        while True:
            waited_s = time.monotonic() - asked_at
            busy = [each for each in self._workers() if each.running and waited_s < each.process.grace_s]
            if not busy or waited_s > limit_s:
                return busy
            time.sleep(0.02)


@contextmanager
def supervising(
    folder: RunFolder,
    wait_timeout_s: float,
    max_server_restarts: int = 0,
    log: Callable[[str], None] = lambda text: None,
) -> Iterator[Children]:
    children = Children(folder, wait_timeout_s, max_server_restarts)
    try:
        yield children
    except BaseException:
        with suppress(OSError):
            folder.stop_request.touch()
        raise
    finally:
        children.stop(log)
