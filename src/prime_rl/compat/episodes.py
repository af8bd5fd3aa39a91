"""`orchestrator.episode` and the interrupts of `orchestrator.hangs`, as they were released: no worker processes."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from prime_rl.configs.sampling import SamplingConfig
from prime_rl.orchestrator import groups
from prime_rl.orchestrator.environments.messages import CallModel, Result
from prime_rl.orchestrator.environments.playing import PolicyClient, timed_out
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.orchestrator.groups import Dropped, Group
from prime_rl.orchestrator.hangs import TICKS
from prime_rl.orchestrator.playing import play_episode
from prime_rl.orchestrator.servers.pool import Affinity, ServerPool

logger = logging.getLogger(__name__)
_current: ContextVar["Episode | None"] = ContextVar("episode", default=None)


@dataclass(frozen=True)
class Policy:
    pool: ServerPool
    renderer: Renderer
    seq_len: int
    env_timeout_s: float

    async def play(self, group: Group, member: int) -> list[groups.Episode | Dropped]:
        episode = Episode(self, group.source.sampling, group, member, group.affinity)
        played = await episode.play()
        group.first_version = episode.first_version if group.first_version is None else group.first_version
        return [played] if isinstance(played, Dropped) else [*played]


@dataclass(eq=False)
class Episode:
    policy: Policy
    sampling: SamplingConfig
    draw: Group
    member: int
    affinity: Affinity
    first_version: int | None = None
    _interrupted: Dropped | None = None

    async def play(self) -> list[groups.Episode] | Dropped:
        _current.set(self)
        group = replace(self.draw, source=replace(self.draw.source, sampling=self.sampling), affinity=self.affinity)
        stop_token_ids = self.policy.renderer.stop_token_ids
        results = await play_episode(self._play_here, self.policy.pool, stop_token_ids, group, self.member)
        self.first_version = group.first_version
        drops = [result for result in results if isinstance(result, Dropped)]
        return self._interrupted or [result for result in results if not isinstance(result, Dropped)] or drops[0]

    async def get_response(
        self,
        dialect: Any,
        body: dict[str, Any],
        sampling: Any,
        session_id: str | None = None,
        turn: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        return await self._client.get_response(dialect, body, sampling, session_id, turn, headers)

    async def _play_here(self, group: Group, call_model: CallModel) -> Result:
        max_tokens = self.sampling.max_completion_tokens
        self._client = PolicyClient(self.policy.renderer, self.policy.seq_len, max_tokens, call_model)
        self._client.start(group.source.env, group.task)
        try:
            return await self._client.result(self.policy.env_timeout_s)
        finally:
            self._client.running.cancel()


def interrupt_episode() -> None:
    """Raise in the running code if it is an episode's, and drop that episode even if the code catches it."""
    if (episode := _current.get()) is not None:
        episode._interrupted = timed_out(episode.policy.env_timeout_s)
        raise TimeoutError(episode._interrupted.detail)


async def interrupt_blocking_code(limit_s: float, interrupt: Callable[[], None]) -> None:
    """Until cancelled, call `interrupt` inside any task that holds the event loop for `limit_s`. It may raise.

    A signal does it, since environment code has to stay on the main thread: some of it sets alarms of its own.
    """
    loop, done, answered = asyncio.get_running_loop(), threading.Event(), threading.Event()
    beats = 0

    def on_signal(*_: object) -> None:
        answered.set()
        interrupt()

    def watch() -> None:
        last, stuck = None, 0
        while not done.wait(limit_s / TICKS):
            now = (beats, asyncio.current_task(loop))
            last, stuck = now, stuck + 1 if now == last and now[1] else 0
            if stuck >= TICKS:
                stuck = 0
                answered.clear()
                signal.pthread_kill(main_thread, signal.SIGRTMIN)
                if not answered.wait(limit_s) and not done.is_set():
                    logger.critical("The orchestrator waits for native code that ignores signals, in %s.", now[1])
                    os._exit(1)

    main_thread = threading.get_ident()
    previous = signal.signal(signal.SIGRTMIN, on_signal)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        while True:
            await asyncio.sleep(limit_s / TICKS)
            beats += 1
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGRTMIN, previous)
