"""Starting, watching and stopping the processes of a run, and keeping their output."""

import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from prime_rl.configs.secrets import scrub
from prime_rl.errors import UserError
from prime_rl.files.atomic import PRIVATE_MODE, exists_now, file_version
from prime_rl.run.folder import RunFolder

KEPT_BYTES = 2**20
MAX_CAUSES = 5
MAX_CAUSE_LINES = 4
MAX_LINE_CHARS = 1000
DRAIN_S = 2  # the pipe stays open if a process has escaped its keeper
OUR_ERROR = "error: "
TRACEBACK = "Traceback (most recent call last):"
# What torch puts before a rank's lines, and vLLM before those of its processes and its logger.
PREFIX = re.compile(r"(\[rank\d+\]: ?)?(\(\S+ pid=\d+\) ?)*(?P<logged>[A-Z]+ \d\d-\d\d [\d:]+ \[\S+\] ?)?")


class Log:
    def __init__(self, path: Path, output: IO[bytes]) -> None:
        with suppress(OSError):  # as on a file system without modes
            path.chmod(PRIVATE_MODE)  # vLLM logs its arguments, and users' code prints what it likes
        self._path = path
        self._chunks: deque[bytes] = deque()
        self._unwritable: OSError | None = None
        self._copier = threading.Thread(target=self._copy, args=(output,), daemon=True)
        self._copier.start()

    def drain(self) -> None:
        """Wait for the last output of a process that has ended."""
        self._copier.join(DRAIN_S)

    def lines(self) -> list[str]:
        """The last of them, as others may see them."""
        self.drain()
        text = scrub(b"".join(self._chunks.copy()).decode(errors="replace"))
        return [line[:MAX_LINE_CHARS] for line in text.splitlines()]

    def tail(self, count: int) -> str:
        """The last lines, and the errors that lie further back."""
        lines = self.lines()
        tail = lines[-count:]
        earlier = [cause for cause in causes(lines) if cause.split("\n")[0] not in "\n".join(tail)][-MAX_CAUSES:]
        title = f"The end of {self._path}:"
        if self._unwritable:
            title = f"{self._path} could not be written: {self._unwritable.strerror}. The end of the output:"
        shown = [title, *_indented(tail)]
        return "\n".join([*shown, "Errors before that, oldest first:", *_indented(earlier)] if earlier else shown)

    def _copy(self, output: IO[bytes]) -> None:
        kept = 0
        with output:
            while chunk := os.read(output.fileno(), 2**16):
                self._chunks.append(chunk)
                kept += len(chunk)
                while kept > KEPT_BYTES:
                    kept -= len(self._chunks.popleft())
                try:
                    with self._path.open("ab") as file:
                        file.write(chunk)
                except OSError as error:
                    self._unwritable = error


def causes(lines: Sequence[str]) -> list[str]:
    """Our own error messages, or else the exceptions of all tracebacks: each once, oldest first."""
    return list(dict.fromkeys([line for line in lines if line.startswith(OUR_ERROR)] or _exceptions(lines)))


def _exceptions(lines: Sequence[str]) -> Iterator[str]:
    """Several processes write at once, so a traceback is followed by the prefix of its lines."""
    by_writer: dict[str, list[str]] = {}  # the message that its indented lines continue
    found: list[list[str]] = []
    in_traceback: set[str] = set()
    for line in lines:
        prefix = PREFIX.match(line)
        assert prefix is not None  # all its parts are optional
        writer, text = line[: prefix.start("logged") if prefix["logged"] else prefix.end()], line[prefix.end() :]
        if (prefix["logged"] or "").startswith("WARNING") or not text.strip():
            continue
        if text == TRACEBACK:
            in_traceback.add(writer)
            by_writer.pop(writer, None)
        elif text[0].isspace():
            by_writer.get(writer, []).append(text)
        elif writer in in_traceback:
            in_traceback.remove(writer)
            found.append([text])
            by_writer[writer] = found[-1]
        else:
            by_writer.pop(writer, None)
    return ("\n".join(message[:MAX_CAUSE_LINES]) for message in found)


def _indented(texts: Sequence[str]) -> list[str]:
    return [f"    {line}" for text in texts for line in text.split("\n")]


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
    may_start: Callable[[], bool] = lambda: True  # it waits for this too, and so does each restart
    remote: bool = False  # the user runs the command, on another host
    takes_signals: bool = True  # or else only the stop request tells it to stop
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
        if self.process.takes_signals and self.process.command[0] != "srun":  # which would answer by killing its tasks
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
        elif (process.after and not any(map(exists_now, process.after))) or not process.may_start():
            self._children.pop(process.name, None)
            self._delayed.append(process)
        else:
            self._children[process.name] = Child(process, self._folder)

    @property
    def done(self) -> bool:
        """Servers never finish, so they don't count."""
        return all(each.is_server for each in self._delayed) and all(each.exit_code == 0 for each in self._workers())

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
        progress, progressed_at = file_version(self._folder.finishing), asked_at
        while True:
            if progress != (progress := file_version(self._folder.finishing)):
                progressed_at = time.monotonic()
            idle_s = time.monotonic() - progressed_at
            busy = [each for each in self._workers() if each.running and idle_s < each.process.grace_s]
            if not busy or time.monotonic() - asked_at > limit_s:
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
