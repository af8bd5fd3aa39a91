"""What passes between the orchestrator and a worker: messages, and tasks by cloudpickle. Masks never do."""

import asyncio
import functools
import io
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

import cloudpickle
import msgspec
import verifiers.v1 as vf

from prime_rl.configs.sampling import Constraints
from prime_rl.errors import UserError, shortened
from prime_rl.rollouts.episodes import Completion, Drop, Episode

LENGTH_BYTES = 4
MAX_TEXT_CHARS = 1_000_000  # of any text from a worker, such as a tool's result. An error has a lower limit


class Call(msgspec.Struct, frozen=True):
    """One call of an episode to the policy."""

    number: int  # from 1
    prompt_ids: list[int]
    max_tokens: int
    stop: tuple[str, ...]
    after: int = 0  # the number of the same agent's latest call that was answered, if it has one
    constraints: Constraints = {}


CallModel = Callable[[Call], Awaitable[Completion]]  # raises RequestFailed


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Load(msgspec.Struct, frozen=True):
    """A source for a worker to load and hold ready."""

    env: int  # what later messages call it
    config: bytes  # its `SourceConfig`, by cloudpickle
    columns: list[str] | None = None  # of its table, if the worker is to score groups and so needs the rewards


class Start(_Message, frozen=True):
    sources: list[Load]
    files: dict[str, bytes]  # users' code as the run first read it, by path


class Ready(_Message, frozen=True):
    files: dict[str, bytes]  # those of `Start`, and any that it has read itself


class RunEpisode(_Message, frozen=True):
    job: int  # from 1
    env: int
    task: bytes  # see `TaskCodec`. Empty for the same as last time, since a group's episodes come in a row
    max_tokens: int


class ScoreGroup(_Message, frozen=True):
    job: int
    env: int
    task: bytes
    token_ids: list[list[int]]
    version: int
    max_steps: int
    trajectories: list[list[dict[str, Any]]] = []  # of an agent: each episode's messages


class Ask(_Message, frozen=True):
    job: int
    call: Call


class Answer(_Message, frozen=True):
    job: int
    call: int
    token_ids: bytes = b""
    logprobs: bytes = b""
    cut_short: bool = False
    policy_version: int = 0
    failure: str | None = None


class Cancel(_Message, frozen=True):
    job: int


class Done(_Message, frozen=True):
    """The end of a job. `RunEpisode` gives an episode for each trained agent, and `ScoreGroup` one for each reply."""

    job: int
    episodes: list[Episode] = []
    metrics: dict[str, float] = {}  # what reward functions logged
    failure: Drop | None = None  # in place of the episodes, if nothing is left of them
    hung: bool = False  # some of its code may still be running


class Restart(_Message, frozen=True):
    """In place of `Done`: the job was cut off through no fault of its own, and this worker can now run it."""

    job: int


class Failed(_Message, frozen=True):
    """The run can't go on."""

    cause: str


class Close(_Message, frozen=True):
    """Asks the worker to clear up, and is its answer when it has."""


WorkerMessage = Start | Ready | RunEpisode | ScoreGroup | Ask | Answer | Cancel | Done | Restart | Failed | Close
_decoder = msgspec.msgpack.Decoder(WorkerMessage)


def sendable(text: str) -> str:
    """Cut to `MAX_TEXT_CHARS`, and with an escape for any half of a character, which UTF-8 can't hold."""
    return shortened(text.encode(errors="backslashreplace").decode(), MAX_TEXT_CHARS)


class Channel:
    """One end of a worker's socket. Sending never waits, so that neither end can be held up by the other."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._writer: asyncio.StreamWriter | None = None
        self._early = bytearray()

    def send(self, message: WorkerMessage) -> None:
        body = msgspec.msgpack.encode(message)
        frame = len(body).to_bytes(LENGTH_BYTES) + body
        if self._writer is None:
            self._early += frame
        elif not self._writer.is_closing():
            self._writer.write(frame)

    async def __aiter__(self) -> AsyncIterator[WorkerMessage]:
        """Until the other end has gone."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
        self._writer.write(bytes(self._early))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                yield _decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(LENGTH_BYTES))))

    def close(self) -> None:
        (self._writer or self._connection).close()


Name = tuple[str, ...]  # a module and its attribute, where "" is the taskset. With no attribute, the taskset itself
ADVICE = "Make that object on import, in the taskset's `__init__` or in the task's `setup`."


class TaskCodec:
    """A task is copied with all that it holds, but for its taskset and what can't be copied, such as a client.

    If the taskset or its module has a name for such an object, the task gets the worker's own object of that name.
    """

    def __init__(self, taskset: vf.Taskset) -> None:
        self._taskset = taskset
        self._names: dict[int, tuple[Name, object]] = {}  # by id. Holding each object keeps its id from being reused

    def encode(self, task: vf.Task) -> bytes:
        try:
            return self._pickled(task)
        except Exception:  # each kind of object refuses in its own way
            self._names = {id(each): (name, each) for name, each in self._named(task) if not _can_be_copied(each)}
        try:
            return self._pickled(task)
        except Exception as error:
            problem = f"can't be copied to the process that runs it: {shortened(str(error))}"
            raise UserError(f"A task of the class {type(task).__name__} {problem}. {ADVICE}") from error

    def decode(self, encoded: bytes) -> vf.Task:
        try:
            return _Unpickler(encoded, self._taskset).load()
        except Exception as error:
            problem = f"holds an object that the process which runs it can't make: {shortened(str(error))}"
            raise UserError(f"A task of {type(self._taskset).__name__} {problem}. {ADVICE}") from error

    def _pickled(self, task: vf.Task) -> bytes:
        _Pickler(encoded := io.BytesIO(), type(self._taskset), self._names).dump(task)
        return encoded.getvalue()

    def _named(self, task: vf.Task) -> Iterator[tuple[Name, object]]:
        modules = {kind.__module__: sys.modules.get(kind.__module__) for kind in (type(task), type(self._taskset))}
        for place, owner in {"": self._taskset, **modules}.items():
            yield from (((place, name), each) for name, each in getattr(owner, "__dict__", {}).items())


def _can_be_copied(each: object) -> bool:
    try:
        cloudpickle.dumps(each)
    except Exception:
        return False
    return True


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, taskset: type[vf.Taskset], names: dict[int, tuple[Name, object]]) -> None:
        super().__init__(file)
        self._taskset, self._names = taskset, names

    def persistent_id(self, each: object) -> Name | None:
        if type(each) is self._taskset:  # a view of it, such as a shuffled one, is another object
            return ("",)
        return self._names[id(each)][0] if id(each) in self._names else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, encoded: bytes, taskset: vf.Taskset) -> None:
        super().__init__(io.BytesIO(encoded))
        self._taskset = taskset

    def persistent_load(self, name: Name) -> Any:
        return functools.reduce(getattr, name[1:], sys.modules[name[0]] if name[0] else self._taskset)
