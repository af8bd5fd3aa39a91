"""Environments run in worker processes, since only a process can be stopped whatever its code is doing.

Each worker loads users' code itself, so the threads, pools and clients that it makes on import are that worker's own.
The orchestrator loads tasksets too, for their tasks, but never a table's reward functions.

A group stays on one worker, so its prompt is rendered once, and a slow reward holds up no other worker's groups.
An episode that has timed out may have left threads or processes behind, so its worker takes no more, and is ended once
the rest are done. A worker that freezes or dies is ended at once. The episode to blame, if known, is dropped, and each
other is run again alone in a worker, where there can be no doubt.

verifiers' `EnvServerPool` would not do. It neither ends nor replaces a worker that hangs or dies, and its workers make
their own clients from a config, so masks, load balancing and retries would have to leave the orchestrator.
"""

import asyncio
import itertools
import logging
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import cloudpickle
import msgspec

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.client.generation import RequestFailed
from prime_rl.orchestrator.client.timeouts import TICKS
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.workers.forking import Fork, Forker
from prime_rl.orchestrator.workers.interception import require_supported_verifiers
from prime_rl.orchestrator.workers.jobs import timed_out
from prime_rl.orchestrator.workers.protocol import (
    Answer,
    Ask,
    CallModel,
    Cancel,
    Channel,
    Close,
    Done,
    Failed,
    Load,
    Ready,
    Restart,
    RunEpisode,
    ScoreGroup,
    Start,
    TaskCodec,
)
from prime_rl.orchestrator.workers.rendering import Renderer
from prime_rl.orchestrator.workers.worker import WHO_IS_RUNNING, WorkerProcess
from prime_rl.rollouts.episodes import Drop, Episode
from prime_rl.run.run import Run
from prime_rl.tasks.functions import file_contents
from prime_rl.tasks.table_taskset import TableTaskset

logger = logging.getLogger(__name__)

MAX_ALONE = 16  # workers with one job each
HURRIED_CLOSE_S = 8  # for clearing up after an error or a signal


class WorkerLost(Exception):
    def __init__(self, failure: Drop) -> None:
        self.failure = failure  # what becomes of a job that is to blame


class Workers:
    """The pool of workers. Make it before users' code is loaded or a loop starts, and use it within `running`."""

    def __init__(self, config: OrchestratorConfig, renderer: Renderer, run: Run) -> None:
        require_supported_verifiers()
        self._config = config
        self._seq_len, self._max_steps, self._start_timeout_s = run.seq_len, run.max_steps, run.wait_timeout_s
        self._forker = Forker(WorkerProcess(renderer, run.seq_len, config.env_timeout_s, config.env_vars).main)
        self._job_numbers, self._alive = itertools.count(1), set[_Worker]()
        self._loads: dict[int, Load] = {}  # this and the next by the id of a source's environment
        self._codecs: dict[int, TaskCodec] = {}
        self._tasks: WeakKeyDictionary[Group, bytes] = WeakKeyDictionary()
        self._places: WeakKeyDictionary[Group, int] = WeakKeyDictionary()  # among the shared workers
        self._alone, self._restarts = asyncio.Semaphore(MAX_ALONE), 0
        self._lone_workers: dict[_Worker, Load] = {}

    @asynccontextmanager
    async def running(self, sources: Iterable[Source]) -> AsyncIterator[None]:
        """Start the workers, which load these sources, and end them afterwards."""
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

    async def run_episode(self, group: Group, call_model: CallModel) -> Done:
        """Run the group's task once in its environment."""
        max_tokens = group.source.sampling.max_completion_tokens or self._seq_len
        return await self._run(group, RunEpisode(*self._address(group), max_tokens), call_model)

    async def score(self, group: Group, episodes: Sequence[Episode]) -> Done:
        """Call a table's reward functions on these episodes' replies, under the same watch as an episode."""
        replies = [episode.turns[-1].completion.token_ids.tolist() for episode in episodes]
        version = min(episode.policy_version for episode in episodes)
        trajectories = [episode.messages for episode in episodes if group.task.agent]
        return await self._run(
            group, ScoreGroup(*self._address(group), replies, version, self._max_steps, trajectories)
        )

    def _address(self, group: Group) -> tuple[int, int, bytes]:
        env = id(group.source.env)
        if group not in self._tasks:
            self._tasks[group] = self._codecs[env].encode(group.task)
        return next(self._job_numbers), env, self._tasks[group]

    async def _run(self, group: Group, request: RunEpisode | ScoreGroup, call_model: CallModel | None = None) -> Done:
        """Run the job on its group's worker, and if that is lost, once more alone."""
        with suppress(WorkerLost):
            return await self._worker_of(group).run(request, call_model)
        self._restarts += 1
        try:
            async with self._alone:
                return await self._lone_worker(request).run(request, call_model)
        except WorkerLost as lost:
            return Done(request.job, failure=lost.failure)
        finally:
            self._restarts -= 1
            while self._lone_workers and not self._restarts:
                self._lone_workers.popitem()[0].retire()

    def _lone_worker(self, request: RunEpisode | ScoreGroup) -> "_Worker":
        """A worker with nothing else to do. It loads only what it needs, and is reused, since loading may be slow."""
        load = self._loads[request.env]
        load = load if isinstance(request, ScoreGroup) else Load(load.env, load.config)
        for worker, loaded in self._lone_workers.items():
            if loaded == load and not worker.num_jobs and not worker.retired:
                return worker
        self._lone_workers[worker := self._start([load])] = load
        return worker

    def _worker_of(self, group: Group) -> "_Worker":
        """The group's worker. A new group goes to the one with the least to do."""
        if group not in self._places:
            self._places[group] = min(range(len(self._shared)), key=lambda place: self._shared[place].num_jobs)
        if self._shared[place := self._places[group]].retired:
            self._shared[place] = self._start(self._loads.values())
        return self._shared[place]

    def _start(self, sources: Iterable[Load]) -> "_Worker":
        start = Start(list(sources), file_contents)
        worker = _Worker(self._forker.fork(), start, self._config.env_timeout_s, self._start_timeout_s)
        self._alive.add(worker)
        worker.life.add_done_callback(lambda _: self._alive.discard(worker))
        return worker


@dataclass
class _PendingJob:
    request: RunEpisode | ScoreGroup
    call_model: CallModel | None
    result: asyncio.Future[Done] = field(default_factory=asyncio.Future)
    calls: set[asyncio.Task[None]] = field(default_factory=set)

    def end(self, result: Done | Exception) -> None:
        if not self.result.done():
            self.result.set_exception(result) if isinstance(result, Exception) else self.result.set_result(result)

    def cancel_calls(self) -> None:
        for call in self.calls:
            call.cancel()


class _Worker:
    """The orchestrator's side of one worker process."""

    def __init__(self, fork: Fork, start: Start, env_timeout_s: float, start_timeout_s: float) -> None:
        self._fork, self._env_timeout_s, self._start_timeout_s = fork, env_timeout_s, start_timeout_s
        self._channel, self._ready = Channel(fork.connection), asyncio.Event()
        self._jobs: dict[int, _PendingJob] = {}
        self._fate: Exception = WorkerLost(Drop("error", "its environment ended the process that it ran in"))
        self._culprit = 0  # the job whose code held the event loop when last asked, if that is known
        self._last_task = b""
        self.retired = False
        self._channel.send(start)
        self.life = asyncio.create_task(self._live())

    @property
    def num_jobs(self) -> int:
        return len(self._jobs)

    async def until_ready(self) -> None:
        await asyncio.wait([ready := asyncio.create_task(self._ready.wait()), self.life], return_when="FIRST_COMPLETED")
        ready.cancel()
        if self.life.done():
            lost = isinstance(self._fate, WorkerLost)
            raise UserError("An environment ended its process as it started.") if lost else self._fate

    async def run(self, request: RunEpisode | ScoreGroup, call_model: CallModel | None) -> Done:
        job = self._jobs[request.job] = _PendingJob(request, call_model)
        self._send(request)
        try:
            return await job.result
        except BaseException:
            self._channel.send(Cancel(request.job))
            raise
        finally:
            job.cancel_calls()
            del self._jobs[request.job]
            self._close_if_done()

    def _send(self, request: RunEpisode | ScoreGroup) -> None:
        self._channel.send(msgspec.structs.replace(request, task=b"") if request.task is self._last_task else request)
        self._last_task = request.task

    def retire(self) -> None:
        self.retired = True
        self._close_if_done()

    async def close(self, limit_s: float) -> None:
        self._channel.send(Close())
        with suppress(TimeoutError):
            await asyncio.wait_for(self.life, limit_s)

    def _close_if_done(self) -> None:
        if self.retired and not self._jobs:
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
        if isinstance(self._fate, WorkerLost) and self._jobs:
            logger.warning("Lost a worker with %d episodes: %s.", len(self._jobs), self._fate.failure.detail)
            if self._culprit in self._jobs:
                self._jobs[self._culprit].end(Done(self._culprit, failure=self._fate.failure))
        for job in self._jobs.values():
            job.end(self._fate)

    async def _listen(self) -> None:
        async for message in self._channel:
            match message:
                case Ready():
                    file_contents.update(message.files | file_contents)
                    self._ready.set()
                case Ask() if job := self._jobs.get(message.job):
                    job.calls.add(call := asyncio.create_task(self._answer(message, job)))
                    call.add_done_callback(job.calls.discard)
                case Done():
                    self.retired |= message.hung
                    if job := self._jobs.get(message.job):
                        job.end(message)
                    self._close_if_done()
                case Restart() if job := self._jobs.get(message.job):
                    job.cancel_calls()
                    self._send(job.request)
                case Failed():
                    raise UserError(message.cause)
                case Close():
                    return

    async def _answer(self, ask: Ask, job: _PendingJob) -> None:
        assert job.call_model is not None
        address = ask.job, ask.call.number
        try:
            reply = await job.call_model(ask.call)
            tokens = reply.token_ids.tobytes(), reply.logprobs.tobytes()
            self._channel.send(Answer(*address, *tokens, reply.cut_short, reply.policy_version))
        except RequestFailed as error:
            self._channel.send(Answer(*address, failure=str(error)))
        except Exception as error:
            job.end(error)

    async def _watch(self) -> None:
        """Watch the worker's pulse, and raise once the same code has held its event loop for `env_timeout_s`."""
        try:
            await asyncio.wait_for(self._ready.wait(), self._start_timeout_s)
        except TimeoutError:
            limit = f"{self._start_timeout_s:g} s (`wait_timeout_s`)"
            raise UserError(f"An environment took over {limit} to start.") from None
        pulse, beats, holder, stuck = self._fork.pulse, 0, 0, 0
        while stuck <= TICKS:
            await asyncio.sleep(self._env_timeout_s / TICKS)
            self._culprit, pulse.job = pulse.job, 0
            if pulse.beats != beats:
                beats, holder, stuck = pulse.beats, 0, 0
                continue
            if self._culprit not in (0, holder):
                holder, stuck = self._culprit, 0
            stuck += 1
            with suppress(ProcessLookupError):
                os.kill(pulse.pid, WHO_IS_RUNNING)
        raise WorkerLost(timed_out(self._env_timeout_s))
