"""Inside a worker process: play the episodes that the orchestrator sends, and show that we are alive."""

import asyncio
import logging
import signal
import socket
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import uvloop
import verifiers.v1 as vf

from prime_rl.envs.in_process import shared_connections
from prime_rl.errors import UserError
from prime_rl.orchestrator.environments.forking import Pulse, run_exit_hooks
from prime_rl.orchestrator.environments.interception import current_client, serving
from prime_rl.orchestrator.environments.messages import (
    Answer,
    Ask,
    Call,
    Cancel,
    Channel,
    Close,
    Failed,
    Play,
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
from prime_rl.orchestrator.hangs import TICKS, DaemonThreads
from prime_rl.orchestrator.servers.generation import RequestFailed
from prime_rl.rollouts.turns import Completion

logger = logging.getLogger(__name__)

WHO_IS_RUNNING = signal.SIGRTMIN  # the worker answers in its pulse, unless it is in code that ignores signals
UNWIND_S = 5  # for cancelled episodes to clear their sandboxes


@dataclass
class WorkerProcess:
    """Set up in the orchestrator, and inherited by each fork."""

    envs: Mapping[int, vf.Env]
    tasks: TaskCodec
    renderer: Renderer
    seq_len: int
    env_timeout_s: float
    _playing: dict[int, PolicyClient | Scoring] = field(default_factory=dict)
    _unfinished: set[asyncio.Task[Any]] = field(default_factory=set)
    _answers: dict[tuple[int, int], asyncio.Future[Answer]] = field(default_factory=dict)

    def main(self, connection: socket.socket, pulse: Pulse) -> None:
        def name_the_episode(*_: object) -> None:
            running = current_client.get() or current_scoring.get()
            pulse.episode = next((number for number, job in self._playing.items() if job is running), 0)

        signal.signal(WHO_IS_RUNNING, name_the_episode)
        self._channel, loop = Channel(connection), uvloop.new_event_loop()
        loop.set_default_executor(DaemonThreads())
        loop.run_until_complete(self._serve(pulse))  # `run` would wait for the tasks that hang

    async def _serve(self, pulse: Pulse) -> None:
        held = AsyncExitStack()
        async for message in self._channel:
            match message:
                case Start():
                    await self._start(message, held, pulse)
                case Play():
                    self._begin(message.episode, self._client(message))
                case ScoreGroup():
                    taskset, task = self.envs[message.env].taskset, self.tasks.decode(message.task)
                    self._begin(message.episode, Scoring(taskset, task, message, self.renderer))
                case Answer() if answer := self._answers.get((message.episode, message.call)):
                    if not answer.done():
                        answer.set_result(message)
                case Cancel() if job := self._playing.get(message.episode):
                    job.running.cancel()
                case Close():
                    await self._close(held)

    async def _start(self, start: Start, held: AsyncExitStack, pulse: Pulse) -> None:
        try:
            await held.enter_async_context(shared_connections())
            for env in start.envs:
                await held.enter_async_context(serving(self.envs[env]))
        except Exception as error:
            logger.exception("An environment failed to start.")
            self._channel.send(Failed(sendable(f"An environment failed to start: {type(error).__name__}: {error}")))
            return
        held.callback(asyncio.create_task(self._beat(pulse)).cancel)
        self._channel.send(Ready())

    async def _beat(self, pulse: Pulse) -> None:
        while True:
            pulse.beats += 1
            await asyncio.sleep(self.env_timeout_s / TICKS / 2)

    def _client(self, play: Play) -> PolicyClient:
        client = PolicyClient(self.renderer, self.seq_len, play.max_tokens, partial(self._call_model, play.episode))
        client.start(self.envs[play.env], self.tasks.decode(play.task))
        return client

    def _begin(self, episode: int, job: PolicyClient | Scoring) -> None:
        self._playing[episode] = job
        for task in (job.running, asyncio.create_task(self._report(episode, job))):
            self._unfinished.add(task)
            task.add_done_callback(self._unfinished.discard)

    async def _report(self, episode: int, job: PolicyClient | Scoring) -> None:
        try:
            self._channel.send(Played(episode, await job.result(self.env_timeout_s)))
        except Exception as error:
            if not isinstance(error, UserError):
                logger.exception("An episode failed outside its environment.")
            self._channel.send(Failed(sendable(str(error) if isinstance(error, UserError) else repr(error))))
        finally:
            del self._playing[episode]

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
