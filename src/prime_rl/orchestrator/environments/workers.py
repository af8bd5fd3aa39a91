"""Environments run in worker processes, since only a process can be stopped whatever its code is doing.

Each worker loads users' code itself, so the threads, pools and clients that it makes on import are that worker's own.
The orchestrator loads tasksets too, for their tasks, but never a table's reward functions.

A group stays on one worker, so its prompt is rendered once, and a slow reward holds up no other worker's groups.
An episode that has timed out may have left threads or processes behind, so its worker takes no more, and is ended once
the rest are done. A worker that freezes or dies is ended at once. The episode to blame, if known, is dropped, and each
other is played again alone in a worker, where there can be no doubt.

verifiers' `EnvServerPool` would not do. It neither ends nor replaces a worker that hangs or dies, and its workers make
their own clients from a config, so masks, routing and retries would have to leave the orchestrator.
"""

import asyncio
import itertools
import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import cloudpickle
import msgspec

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.custom import files
from prime_rl.envs.table import TableTaskset
from prime_rl.errors import UserError
from prime_rl.orchestrator.environments.conversation import opening_of
from prime_rl.orchestrator.environments.forking import Fork, Forker
from prime_rl.orchestrator.environments.interception import require_supported_verifiers
from prime_rl.orchestrator.environments.messages import (
    Answer,
    Ask,
    Call,
    CallModel,
    Cancel,
    Channel,
    Close,
    Failed,
    Load,
    Play,
    PlayAgain,
    Played,
    Ready,
    Result,
    ScoreGroup,
    Start,
)
from prime_rl.orchestrator.environments.playing import timed_out
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.orchestrator.environments.task_codec import TaskCodec
from prime_rl.orchestrator.environments.worker import WHO_IS_RUNNING, WorkerProcess
from prime_rl.orchestrator.groups import Dropped, Group, Source
from prime_rl.orchestrator.hangs import TICKS
from prime_rl.orchestrator.servers.generation import RequestFailed
from prime_rl.rollouts.turns import Completion
from prime_rl.run.run import Run

logger = logging.getLogger(__name__)

MAX_ALONE = 16  # workers with one episode each
HURRIED_CLOSE_S = 8  # for clearing up after an error or a signal


class WorkerLost(Exception):
    def __init__(self, dropped: Dropped) -> None:
        self.dropped = dropped  # what becomes of an episode that is to blame


class Workers:
    """Make it before any of the user's code is loaded or an event loop starts, and use it within `running`."""

    def __init__(self, config: OrchestratorConfig, renderer: Renderer, run: Run) -> None:
        require_supported_verifiers()
        self._config, self._renderer = config, renderer
        self._seq_len, self._max_steps, self._start_timeout_s = run.seq_len, run.max_steps, run.wait_timeout_s
        self._forker = Forker(WorkerProcess(renderer, run.seq_len, config.env_timeout_s, config.env_vars).main)
        self._episodes, self._alive = itertools.count(1), set[_Worker]()
        self._loads: dict[int, Load] = {}  # this and the next by the id of a source's environment
        self._codecs: dict[int, TaskCodec] = {}
        self._tasks: WeakKeyDictionary[Group, bytes] = WeakKeyDictionary()
        self._places: WeakKeyDictionary[Group, int] = WeakKeyDictionary()  # among the shared workers
        self._alone, self._replays = asyncio.Semaphore(MAX_ALONE), 0
        self._lone_workers: dict[_Worker, Load] = {}

    @asynccontextmanager
    async def running(self, sources: Iterable[Source]) -> AsyncIterator[None]:
        close_s: float = HURRIED_CLOSE_S
        try:
            for source in sources:
                env, taskset = id(source.env), source.env.taskset
                columns = taskset.table.columns if isinstance(taskset, TableTaskset) else None
                self._loads[env] = Load(env, cloudpickle.dumps(source.config), columns)
                self._codecs[env] = TaskCodec(taskset)
            self._shared = [self._start(self._loads.values()) for _ in range(self._config.concurrency.env_workers)]
            for worker in self._shared:
                await worker.until_ready()
            yield
            close_s = self._config.env_timeout_s
        finally:
            try:
                await asyncio.gather(*(worker.close(close_s) for worker in self._alive))
            finally:
                self._forker.close()

    async def play(self, group: Group, call_model: CallModel) -> Result:
        replies: dict[int, Completion] = {}  # by number, since an episode may be played again

        async def remembering(call: Call) -> Completion:
            replies[call.number] = await call_model(call)
            return replies[call.number]

        play = Play(*self._address(group), group.source.sampling.max_completion_tokens or self._seq_len)
        result = await self._run(group, play, remembering)
        if not result.dropped or result.dropped[0].messages:
            return result
        # No model call was made, or the conversation was lost with its worker.
        texts = (self._renderer.text(reply.token_ids.tolist()) for reply in replies.values())
        said = [{"role": "assistant", "content": text} for text in texts]
        return Result(dropped=[replace(result.dropped[0], messages=[*opening_of(group.task), *said])], hung=result.hung)

    async def score(self, group: Group, token_ids: list[list[int]], version: int) -> Result:
        """Call a table's reward functions on the replies of one group, under the same watch as an episode."""
        return await self._run(group, ScoreGroup(*self._address(group), token_ids, version, self._max_steps))

    def _address(self, group: Group) -> tuple[int, int, bytes]:
        env = id(group.source.env)
        if group not in self._tasks:
            self._tasks[group] = self._codecs[env].encode(group.task)
        return next(self._episodes), env, self._tasks[group]

    async def _run(self, group: Group, play: Play | ScoreGroup, call_model: CallModel | None = None) -> Result:
        with suppress(WorkerLost):
            return await self._worker_of(group).play(play, call_model)
        self._replays += 1
        try:
            async with self._alone:
                return await self._lone_worker(play).play(play, call_model)
        except WorkerLost as lost:
            return Result(dropped=[lost.dropped])
        finally:
            self._replays -= 1
            while self._lone_workers and not self._replays:
                self._lone_workers.popitem()[0].retire()

    def _lone_worker(self, play: Play | ScoreGroup) -> "_Worker":
        """One with nothing else to do. It loads no more than it needs, and is used again, since loading may be slow."""
        load = self._loads[play.env]
        load = load if isinstance(play, ScoreGroup) else Load(load.env, load.config)
        for worker, loaded in self._lone_workers.items():
            if loaded == load and not worker.load and not worker.retired:
                return worker
        self._lone_workers[worker := self._start([load])] = load
        return worker

    def _worker_of(self, group: Group) -> "_Worker":
        """A new group goes to the one with the least to do."""
        if group not in self._places:
            self._places[group] = min(range(len(self._shared)), key=lambda place: self._shared[place].load)
        if self._shared[place := self._places[group]].retired:
            self._shared[place] = self._start(self._loads.values())
        return self._shared[place]

    def _start(self, sources: Iterable[Load]) -> "_Worker":
        start = Start(list(sources), files.contents)
        worker = _Worker(self._forker.fork(), start, self._config.env_timeout_s, self._start_timeout_s)
        self._alive.add(worker)
        worker.life.add_done_callback(lambda _: self._alive.discard(worker))
        return worker


@dataclass
class _Playing:
    request: Play | ScoreGroup
    call_model: CallModel | None
    result: asyncio.Future[Result] = field(default_factory=asyncio.Future)
    calls: set[asyncio.Task[None]] = field(default_factory=set)

    def end(self, result: Result | Exception) -> None:
        if not self.result.done():
            self.result.set_exception(result) if isinstance(result, Exception) else self.result.set_result(result)

    def cancel_calls(self) -> None:
        for call in self.calls:
            call.cancel()


class _Worker:
    def __init__(self, fork: Fork, start: Start, env_timeout_s: float, start_timeout_s: float) -> None:
        self._fork, self._env_timeout_s, self._start_timeout_s = fork, env_timeout_s, start_timeout_s
        self._channel, self._ready = Channel(fork.connection), asyncio.Event()
        self._playing: dict[int, _Playing] = {}
        self._fate: Exception = WorkerLost(Dropped("error", "its environment ended the process that it ran in"))
        self._culprit = 0  # the episode whose code held the event loop when last asked, if that is known
        self._last_task = b""
        self.retired = False
        self._channel.send(start)
        self.life = asyncio.create_task(self._live())

    @property
    def load(self) -> int:
        return len(self._playing)

    async def until_ready(self) -> None:
        await asyncio.wait([ready := asyncio.create_task(self._ready.wait()), self.life], return_when="FIRST_COMPLETED")
        ready.cancel()
        if self.life.done():
            lost = isinstance(self._fate, WorkerLost)
            raise UserError("An environment ended its process as it started.") if lost else self._fate

    async def play(self, play: Play | ScoreGroup, call_model: CallModel | None) -> Result:
        playing = self._playing[play.episode] = _Playing(play, call_model)
        self._send(play)
        try:
            return await playing.result
        except BaseException:
            self._channel.send(Cancel(play.episode))
            raise
        finally:
            playing.cancel_calls()
            del self._playing[play.episode]
            self._close_if_done()

    def _send(self, play: Play | ScoreGroup) -> None:
        self._channel.send(msgspec.structs.replace(play, task=b"") if play.task is self._last_task else play)
        self._last_task = play.task

    def retire(self) -> None:
        self.retired = True
        self._close_if_done()

    async def close(self, limit_s: float) -> None:
        self._channel.send(Close())
        with suppress(TimeoutError):
            await asyncio.wait_for(self.life, limit_s)

    def _close_if_done(self) -> None:
        if self.retired and not self._playing:
            self._channel.send(Close())

    async def _live(self) -> None:
        duties = [asyncio.create_task(duty) for duty in (self._listen(), self._watch())]
        try:
            done, _ = await asyncio.wait(duties, return_when="FIRST_COMPLETED")
            done.pop().result()
        except Exception as error:
            self._fate = error
        finally:
            self.retired = True
            for duty in duties:
                duty.cancel()
            self._fork.kill()
            self._channel.close()
        if isinstance(self._fate, WorkerLost) and self._playing:
            logger.warning("Lost a worker with %d episodes: %s.", len(self._playing), self._fate.dropped.detail)
            if self._culprit in self._playing:
                self._playing[self._culprit].end(Result(dropped=[self._fate.dropped]))
        for playing in self._playing.values():
            playing.end(self._fate)

    async def _listen(self) -> None:
        async for message in self._channel:
            match message:
                case Ready():
                    files.contents.update(message.files | files.contents)
                    self._ready.set()
                case Ask() if playing := self._playing.get(message.episode):
                    playing.calls.add(call := asyncio.create_task(self._answer(message, playing)))
                    call.add_done_callback(playing.calls.discard)
                case Played():
                    self.retired |= message.result.hung
                    if playing := self._playing.get(message.episode):
                        playing.end(message.result)
                    self._close_if_done()
                case PlayAgain() if playing := self._playing.get(message.episode):
                    playing.cancel_calls()
                    self._send(playing.request)
                case Failed():
                    raise UserError(message.cause)
                case Close():
                    return

    async def _answer(self, ask: Ask, playing: _Playing) -> None:
        assert playing.call_model is not None
        address = ask.episode, ask.call.number
        try:
            reply = await playing.call_model(ask.call)
            tokens = reply.token_ids.tobytes(), reply.logprobs.tobytes()
            self._channel.send(Answer(*address, *tokens, reply.cut_short, reply.policy_version))
        except RequestFailed as error:
            self._channel.send(Answer(*address, failure=str(error)))
        except Exception as error:
            playing.end(error)

    async def _watch(self) -> None:
        """Raises once the same code has held the worker's event loop for `env_timeout_s`."""
        try:
            await asyncio.wait_for(self._ready.wait(), self._start_timeout_s)
        except TimeoutError:
            limit = f"{self._start_timeout_s:g} s (`wait_timeout_s`)"
            raise UserError(f"An environment took over {limit} to start.") from None
        pulse, beats, holder, stuck = self._fork.pulse, 0, 0, 0
        while stuck <= TICKS:
            await asyncio.sleep(self._env_timeout_s / TICKS)
            self._culprit, pulse.episode = pulse.episode, 0
            if pulse.beats != beats:
                beats, holder, stuck = pulse.beats, 0, 0
                continue
            if self._culprit not in (0, holder):
                holder, stuck = self._culprit, 0
            stuck += 1
            with suppress(ProcessLookupError):
                os.kill(pulse.pid, WHO_IS_RUNNING)
        raise WorkerLost(timed_out(self._env_timeout_s))
