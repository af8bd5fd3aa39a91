"""What the orchestrator and a worker say to each other. Masks never cross: they stay in the orchestrator."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import msgspec

from prime_rl.custom.rewards import Scores
from prime_rl.errors import shortened
from prime_rl.orchestrator import groups
from prime_rl.orchestrator.groups import Dropped
from prime_rl.rollouts.turns import Completion

LENGTH_BYTES = 4
MAX_TEXT_CHARS = 1_000_000  # of any text from a worker, such as a tool's result. An error has a lower limit


class Call(msgspec.Struct, frozen=True):
    """One call of an episode to the policy."""

    number: int  # from 1
    prompt_ids: list[int]
    max_tokens: int
    stop: tuple[str, ...]
    after: int = 0  # the number of the same agent's latest call that was answered, if it has one


CallModel = Callable[[Call], Awaitable[Completion]]  # raises RequestFailed


class Scored(msgspec.Struct, frozen=True):
    """An agent's episode, with the numbers of its calls in place of its turns."""

    agent: str
    reward: float | None  # None if its environment gave none
    calls: list[int]
    out_of_tokens: bool
    malformed_tool_calls: int
    messages: list[groups.Message] = []
    rewards: dict[str, float | None] = {}


class Result(msgspec.Struct, frozen=True):
    scored: list[Scored] = []
    dropped: list[Dropped] = []
    hung: bool = False  # some of its code may still be running
    scores: Scores | None = None  # the answer to `ScoreGroup`, unless it is dropped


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


class Play(_Message, frozen=True):
    episode: int  # from 1
    env: int
    task: bytes  # see `TaskCodec`. Empty for the same as last time, since a group's episodes come in a row
    max_tokens: int


class ScoreGroup(_Message, frozen=True):
    episode: int  # it is numbered, cancelled and answered as an episode is
    env: int
    task: bytes
    token_ids: list[list[int]]
    version: int
    max_steps: int


class Ask(_Message, frozen=True):
    episode: int
    call: Call


class Answer(_Message, frozen=True):
    episode: int
    call: int
    token_ids: bytes = b""
    logprobs: bytes = b""
    cut_short: bool = False
    policy_version: int = 0
    failure: str | None = None


class Cancel(_Message, frozen=True):
    episode: int


class Played(_Message, frozen=True):
    episode: int
    result: Result


class PlayAgain(_Message, frozen=True):
    """In place of `Played`: the episode was cut off through no fault of its own, and this worker can now play it."""

    episode: int


class Failed(_Message, frozen=True):
    """The run can't go on."""

    cause: str


class Close(_Message, frozen=True):
    """Asks the worker to clear up, and is its answer when it has."""


Message = Start | Ready | Play | ScoreGroup | Ask | Answer | Cancel | Played | PlayAgain | Failed | Close
_decoder = msgspec.msgpack.Decoder(Message)


def sendable(text: str) -> str:
    """Cut to `MAX_TEXT_CHARS`, and with an escape for any half of a character, which UTF-8 can't hold."""
    return shortened(text.encode(errors="backslashreplace").decode(), MAX_TEXT_CHARS)


class Channel:
    """Sending never waits, so that neither end can be held up by the other."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._writer: asyncio.StreamWriter | None = None
        self._early = bytearray()

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        frame = len(body).to_bytes(LENGTH_BYTES) + body
        if self._writer is None:
            self._early += frame
        elif not self._writer.is_closing():
            self._writer.write(frame)

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Until the other end has gone."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
        self._writer.write(bytes(self._early))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                yield _decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(LENGTH_BYTES))))

    def close(self) -> None:
        (self._writer or self._connection).close()
