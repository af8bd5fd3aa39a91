"""Inside a worker process: load users' code, run the jobs that it is sent, and show that we are alive."""

import asyncio
import logging
import pickle
import random
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import uvloop
import verifiers.v1 as vf

from prime_rl.descendants import run_exit_hooks
from prime_rl.errors import MAX_LOGGED_CHARS, UserError, shortened
from prime_rl.orchestrator.client.generation import RequestFailed
from prime_rl.orchestrator.client.timeouts import TICKS
from prime_rl.orchestrator.workers.blocking import allow_blocking
from prime_rl.orchestrator.workers.forking import Pulse
from prime_rl.orchestrator.workers.interception import current_client, serving
from prime_rl.orchestrator.workers.jobs import EpisodeJob, Job, ScoringJob, current_scoring
from prime_rl.orchestrator.workers.protocol import (
    Answer,
    Ask,
    Call,
    Cancel,
    Channel,
    Close,
    Failed,
    Ready,
    Restart,
    RunEpisode,
    ScoreGroup,
    Start,
    TaskCodec,
    WorkerMessage,
    sendable,
)
from prime_rl.orchestrator.workers.rendering import Renderer
from prime_rl.orchestrator.workers.variables import limit_inheritance
from prime_rl.rollouts.episodes import Completion
from prime_rl.tasks.agents import load_agent
from prime_rl.tasks.environments import load_env
from prime_rl.tasks.functions import file_contents
from prime_rl.tasks.harness import shared_connections
from prime_rl.tasks.rewards import Rewards
from prime_rl.transport.wire import withhold_token

logger = logging.getLogger(__name__)

WHO_IS_RUNNING = signal.SIGRTMIN  # the worker answers in its pulse, unless it is in code that ignores signals
UNWIND_S = 5  # for cancelled episodes to clear their sandboxes


@dataclass
class WorkerProcess:
    """A worker's own side. It is set up in the orchestrator, and each fork then loads the sources of its `Start`."""

    renderer: Renderer
    seq_len: int
    env_timeout_s: float
    env_vars: Mapping[str, str]
    _envs: dict[int, vf.Env] = field(default_factory=dict)
    _rewards: dict[int, Rewards] = field(default_factory=dict)
    _last_task: bytes = b""
    _jobs: dict[int, Job] = field(default_factory=dict)
    _cut_off: set[int] = field(default_factory=set)  # jobs to restart
    _unfinished: set[asyncio.Task[Any]] = field(default_factory=set)
    _answers: dict[tuple[int, int], asyncio.Future[Answer]] = field(default_factory=dict)

    def main(self, connection: socket.socket, pulse: Pulse) -> None:
        signal.signal(WHO_IS_RUNNING, lambda *_: setattr(pulse, "job", self._running_job()))
        withhold_token()
        limit_inheritance(self.env_vars)
        self._channel, loop = Channel(connection), uvloop.new_event_loop()
        loop.set_default_executor(_DaemonThreads())
        messages = aiter(self._channel)
        start = loop.run_until_complete(anext(messages))  # `run` would wait for the tasks that hang
        assert isinstance(start, Start)
        try:
            self._load(start)  # between two runs of the loop, since a file may call `asyncio.run` on import
        except Exception as error:
            self._fail(error, "An environment failed to load")
            loop.run_forever()
        loop.run_until_complete(self._serve(messages, pulse))

    def _load(self, start: Start) -> None:
        file_contents.update(start.files)
        for source in start.sources:
            config = pickle.loads(source.config)
            self._envs[source.env] = env = load_env(config)
            allow_blocking(env, lambda: self._cut_off.add(self._running_job()))
            if config.agent:
                load_agent(config.agent)
            if source.columns is not None:
                self._rewards[source.env] = Rewards(config.rewards, source.columns, bool(config.agent))
        for generator in (random, np.random):
            generator.seed()  # or all workers would draw the same numbers

    def _running_job(self) -> int:
        running = current_client.get() or current_scoring.get()
        return next((number for number, job in self._jobs.items() if job is running), 0)

    async def _serve(self, messages: AsyncIterator[WorkerMessage], pulse: Pulse) -> None:
        await self._start(held := AsyncExitStack(), pulse)
        async for message in messages:
            match message:
                case RunEpisode() | ScoreGroup():
                    self._begin(message)
                case Answer() if answer := self._answers.get((message.job, message.call)):
                    if not answer.done():
                        answer.set_result(message)
                case Cancel() if job := self._jobs.get(message.job):
                    job.running.cancel()
                case Close():
                    await self._close(held)

    async def _start(self, held: AsyncExitStack, pulse: Pulse) -> None:
        try:
            await held.enter_async_context(shared_connections())
            for env in self._envs.values():
                await held.enter_async_context(serving(env))
        except Exception as error:
            self._fail(error, "An environment failed to start")
            return
        held.callback(asyncio.create_task(self._beat(pulse)).cancel)
        self._channel.send(Ready(file_contents))

    def _fail(self, error: Exception, occasion: str) -> None:
        """End the run."""
        cause = str(error)
        if not isinstance(error, UserError):
            logger.exception("%s.", occasion)
            cause = f"{occasion}: {type(error).__name__}: {shortened(cause)}"
        self._channel.send(Failed(shortened(sendable(cause), MAX_LOGGED_CHARS)))

    async def _beat(self, pulse: Pulse) -> None:
        while True:
            pulse.beats += 1
            await asyncio.sleep(self.env_timeout_s / TICKS / 2)

    def _begin(self, asked: RunEpisode | ScoreGroup) -> None:
        self._last_task = asked.task or self._last_task
        try:
            task = TaskCodec(self._envs[asked.env].taskset).decode(self._last_task)
        except UserError as error:
            self._fail(error, "A task failed to arrive")
            return
        job: Job
        if isinstance(asked, ScoreGroup):
            job = ScoringJob(asked, self._rewards[asked.env], task, self.renderer)
        else:
            call_model = partial(self._call_model, asked.job)
            job = EpisodeJob(asked, self._envs[asked.env], task, self.renderer, self.seq_len, call_model)
        self._jobs[asked.job] = job
        for each in (job.running, asyncio.create_task(self._report(job))):
            self._unfinished.add(each)
            each.add_done_callback(self._unfinished.discard)

    async def _report(self, job: Job) -> None:
        try:
            done = await job.wait(self.env_timeout_s)
            self._channel.send(Restart(job.number) if job.number in self._cut_off and not done.hung else done)
        except Exception as error:
            self._fail(error, "An episode failed outside its environment")
        finally:
            del self._jobs[job.number]
            self._cut_off.discard(job.number)

    async def _call_model(self, job: int, call: Call) -> Completion:
        waiting = self._answers[job, call.number] = asyncio.get_running_loop().create_future()
        self._channel.send(Ask(job, call))
        try:
            answer = await waiting
        finally:
            del self._answers[job, call.number]
        if answer.failure is not None:
            raise RequestFailed(answer.failure)
        token_ids, logprobs = np.frombuffer(answer.token_ids, np.int32), np.frombuffer(answer.logprobs, np.float32)
        return Completion(token_ids, logprobs.copy(), None, answer.cut_short, answer.policy_version)

    async def _close(self, held: AsyncExitStack) -> None:
        """Cancel the jobs and clear up. The process then waits to be killed, as code that hangs may keep it alive."""
        for job in self._jobs.values():
            if not job.running.cancelling():
                job.running.cancel()
        if self._unfinished:
            await asyncio.wait(self._unfinished, timeout=UNWIND_S)
        try:
            await held.aclose()
        except Exception:
            logger.exception("An environment failed to stop.")
        run_exit_hooks()
        self._channel.send(Close())


class _DaemonThreads(ThreadPoolExecutor):
    """A daemon thread for each `asyncio.to_thread`. Calls that hang would use up a pool, and keep the process alive."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return future
