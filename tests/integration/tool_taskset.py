"""A taskset with a real tool server."""

import asyncio
import os
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["ToolTaskset"]


class Adder(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    async def add(self, a: int, b: int, city: str = "") -> str:
        """Adds."""
        return f"The sum is {a + b}."


def _is_held():
    """A test keeps a run at its second step for as long as the file `hold` is beside the run's folder."""
    run = os.environ.get("HELD_RUN")
    return run and Path(run).with_name("hold").exists() and Path(run, "transcripts/step_1.jsonl").exists()


class ToolTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def letters(self, trace: vf.Trace) -> float:
        while _is_held():
            await asyncio.sleep(0.1)
        return sum(map(ord, trace.last_reply)) % 1009 / 1009


class ToolTaskset(vf.Taskset[ToolTask]):
    def load(self):
        yield ToolTask(vf.TaskData(prompt="Add."), self.config.task)
        if "HELD_RUN" in os.environ:
            yield ToolTask(vf.TaskData(prompt="Slip."), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Adder.run()
