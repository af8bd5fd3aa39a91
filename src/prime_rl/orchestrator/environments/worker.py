"""Inside a worker process: load users' code, play the episodes that it is sent, and show that we are alive."""

import asyncio
import logging
import pickle
import random
import signal
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import uvloop
import verifiers.v1 as vf

from prime_rl.custom import files
from prime_rl.custom.rewards import Rewards
from prime_rl.descendants import run_exit_hooks
from prime_rl.envs.in_process import shared_connections
from prime_rl.envs.loading import load_env
from prime_rl.errors import MAX_LOGGED_CHARS, UserError, shortened
from prime_rl.orchestrator.environments.blocking import allow_blocking
from prime_rl.orchestrator.environments.forking import Pulse
from prime_rl.orchestrator.environments.interception import current_client, serving
from prime_rl.orchestrator.environments.messages import (
    Answer,
    Ask,
    Call,
    Cancel,
    Channel,
    Close,
    Failed,
    Message,
    Play,
    PlayAgain,
    Played,
    Ready,
    ScoreGroup,
    Start,
    sendable,
)
from prime_rl.orchestrator.environments.playing import PolicyClient
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.orchestrator.environments.scoring import Scoring, current_scoring
from prime_rl.orchestrator.environments.task_codec import TaskCodec
from prime_rl.orchestrator.environments.variables import limit_inheritance
from prime_rl.orchestrator.hangs import TICKS, DaemonThreads
from prime_rl.orchestrator.servers.generation import RequestFailed
from prime_rl.rollouts.turns import Completion
from prime_rl.transport.wire import withhold_token

logger = logging.getLogger(__name__)

WHO_IS_RUNNING = signal.SIGRTMIN  # the worker answers in its pulse, unless it is in code that ignores signals
UNWIND_S = 5  # for cancelled episodes to clear their sandboxes


@dataclass
class WorkerProcess:
    """Set up in the orchestrator, and inherited by each fork. That then loads the sources that `Start` names."""

    renderer: Renderer
    seq_len: int
    env_timeout_s: float
    env_vars: Mapping[str, str]
    _envs: dict[int, vf.Env] = field(default_factory=dict)
    _rewards: dict[int, Rewards] = field(default_factory=dict)
    _last_task: bytes = b""
    _playing: dict[int, PolicyClient | Scoring] = field(default_factory=dict)
    _cut_off: set[int] = field(default_factory=set)  # episodes to play again
    _unfinished: set[asyncio.Task[Any]] = field(default_factory=set)
    _answers: dict[tuple[int, int], asyncio.Future[Answer]] = field(default_factory=dict)

    def main(self, connection: socket.socket, pulse: Pulse) -> None:
        signal.signal(WHO_IS_RUNNING, lambda *_: setattr(pulse, "episode", self._running_episode()))
        withhold_token()
        limit_inheritance(self.env_vars)
        self._channel, loop = Channel(connection), uvloop.new_event_loop()
        loop.set_default_executor(DaemonThreads())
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
        files.contents.update(start.files)
        for source in start.sources:
            config = pickle.loads(source.config)
            self._envs[source.env] = env = load_env(config)
            allow_blocking(env, lambda: self._cut_off.add(self._running_episode()))
            if source.columns is not None:
                self._rewards[source.env] = Rewards(config.rewards, source.columns)
        for generator in (random, np.random):
            generator.seed()  # or all workers would draw the same numbers

    def _running_episode(self) -> int:
        running = current_client.get() or current_scoring.get()
        return next((number for number, job in self._playing.items() if job is running), 0)

    async def _serve(self, messages: AsyncIterator[Message], pulse: Pulse) -> None:
        await self._start(held := AsyncExitStack(), pulse)
        async for message in messages:
            match message:
                case Play() | ScoreGroup():
                    self._begin(message)
                case Answer() if answer := self._answers.get((message.episode, message.call)):
                    if not answer.done():
                        answer.set_result(message)
                case Cancel() if job := self._playing.get(message.episode):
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
        self._channel.send(Ready(files.contents))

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

    def _begin(self, asked: Play | ScoreGroup) -> None:
        self._last_task = asked.task or self._last_task
        try:
            task = TaskCodec(self._envs[asked.env].taskset).decode(self._last_task)
        except UserError as error:
            self._fail(error, "A task failed to arrive")
            return
        job: PolicyClient | Scoring
        if isinstance(asked, ScoreGroup):
            job = Scoring(self._rewards[asked.env], task, asked, self.renderer)
        else:
            job = PolicyClient(self.renderer, self.seq_len, asked.max_tokens, partial(self._call_model, asked.episode))
            job.start(self._envs[asked.env], task)
        self._playing[asked.episode] = job
        for each in (job.running, asyncio.create_task(self._report(asked.episode, job))):
            self._unfinished.add(each)
            each.add_done_callback(self._unfinished.discard)

    async def _report(self, episode: int, job: PolicyClient | Scoring) -> None:
        try:
            result = await job.result(self.env_timeout_s)
            if episode in self._cut_off and not result.hung:
                self._channel.send(PlayAgain(episode))
            else:
                dropped = [replace(each, detail=shortened(each.detail)) for each in result.dropped]
                self._channel.send(Played(episode, msgspec.structs.replace(result, dropped=dropped)))
        except Exception as error:
            self._fail(error, "An episode failed outside its environment")
        finally:
            del self._playing[episode]
            self._cut_off.discard(episode)

    async def _call_model(self, episode: int, call: Call) -> Completion:
        waiting = self._answers[episode, call.number] = asyncio.get_running_loop().create_future()
        self._channel.send(Ask(episode, call))
        try:
            answer = await waiting
        finally:
            del self._answers[episode, call.number]
        if answer.failure is not None:
            raise RequestFailed(answer.failure)
        token_ids, logprobs = np.frombuffer(answer.token_ids, np.int32), np.frombuffer(answer.logprobs, np.float32)
        return Completion(token_ids, logprobs.copy(), None, answer.cut_short, answer.policy_version)

    async def _close(self, held: AsyncExitStack) -> None:
        """The process then waits to be killed, since code that hangs may keep it from ending by itself."""
        for job in self._playing.values():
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
