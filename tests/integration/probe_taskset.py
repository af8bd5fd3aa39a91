"""A taskset on which a random model's rewards differ, and whose prompts can each bring on a fault."""

import asyncio
import math
import time

import verifiers.v1 as vf

__all__ = ["ProbeTaskset"]


class ProbeConfig(vf.TasksetConfig):
    prompts: tuple[str, ...] = tuple(f"prompt number {index:02} of the probe" for index in range(40))


class ProbeTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def letters(self, trace: vf.Trace) -> float:
        match self.data.prompt:
            case "raise":
                raise ZeroDivisionError("the reward broke")
            case "nan":
                return math.nan
            case "await":
                await asyncio.sleep(3600)
            case "block":
                time.sleep(3600)
            case "thread":
                await asyncio.to_thread(time.sleep, 3600)
            case "flat":
                return 0.1
        return sum(map(ord, trace.last_reply)) % 1009 / 1009


class ProbeTaskset(vf.Taskset[ProbeTask, ProbeConfig]):
    def load(self):
        return (ProbeTask(vf.TaskData(prompt=prompt), self.config.task) for prompt in self.config.prompts)
