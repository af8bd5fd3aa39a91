"""Inside a worker: a table's reward functions, called on one whole group."""

import asyncio
from contextvars import ContextVar
from dataclasses import replace

from prime_rl.custom.rewards import Replies, Rewards, Scores, TrainerState
from prime_rl.envs.table import TableTask
from prime_rl.errors import shortened
from prime_rl.orchestrator.environments.messages import Result, ScoreGroup, sendable
from prime_rl.orchestrator.environments.playing import timed_out
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.orchestrator.groups import Dropped
from prime_rl.orchestrator.hangs import patience

current_scoring: ContextVar["Scoring | None"] = ContextVar("scoring", default=None)  # whose code is running


class Scoring:
    """Plain functions run on the main thread, as environments do: some set alarms of their own."""

    def __init__(self, rewards: Rewards, task: TableTask, asked: ScoreGroup, renderer: Renderer) -> None:
        async def run() -> Scores:
            current_scoring.set(self)
            texts = [renderer.text(ids, task) for ids in asked.token_ids]
            state = TrainerState(asked.version, asked.max_steps)
            return await rewards.score(Replies(task.example, texts, asked.token_ids, state))

        self.running = asyncio.create_task(run())

    async def result(self, env_timeout_s: float) -> Result:
        try:
            async with patience(env_timeout_s, lambda: False):
                await asyncio.wait([self.running])
        except TimeoutError:
            self.running.cancel()
            return Result(dropped=[timed_out(env_timeout_s)], hung=True)
        if self.running.cancelled():
            return Result(dropped=[Dropped("error", "a reward function was cancelled")])
        scores = self.running.result()
        each = [replace(score, fault=shortened(sendable(score.fault))) for score in scores.each]
        return Result(scores=Scores(each, {sendable(name): value for name, value in scores.metrics.items()}))
