"""For `bench_rollouts.py`: a taskset whose rollouts wait for long-tailed times, or whose reward computes."""

import asyncio
import random

import verifiers.v1 as vf

__all__ = ["CostlyTaskset"]

SIGMA = 0.5**0.5  # of a task's log duration, and of a rollout's around that. Together they make 1


class CostlyConfig(vf.TasksetConfig):
    median_s: float = 0
    squares: int = 0


class Costs(vf.TaskData):
    median_s: float
    squares: int


class CostlyTask(vf.Task[Costs]):
    @vf.reward
    async def chance(self, trace: vf.Trace) -> float:
        rng = random.Random(self.data.prompt + trace.last_reply)
        await asyncio.sleep(self.data.median_s * rng.lognormvariate(0, SIGMA))
        sum(number * number for number in range(self.data.squares))
        return rng.random()


class CostlyTaskset(vf.Taskset[CostlyTask, CostlyConfig]):
    def load(self):
        for number in range(1000):
            median_s = self.config.median_s * random.Random(number).lognormvariate(0, SIGMA)
            costs = Costs(prompt=f"task {number}", median_s=median_s, squares=self.config.squares)
            yield CostlyTask(costs, self.config.task)
