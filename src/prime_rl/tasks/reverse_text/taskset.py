"""The `reverse-text` taskset."""

from collections.abc import Iterator

import verifiers.v1 as vf

from prime_rl.configs.data import REVERSE_TEXT_INSTRUCTION, PromptsConfig
from prime_rl.rewards import final_answer
from prime_rl.tasks.datasets import Split
from prime_rl.tasks.reverse_text.data import load_prompts, score

__all__ = ["ReverseTextTaskset"]


class ReverseTextConfig(vf.TasksetConfig):
    prompts: PromptsConfig = PromptsConfig()
    instruction: str = REVERSE_TEXT_INSTRUCTION


class ReverseTextTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def similarity(self, trace: vf.Trace) -> float:
        return score(self.data.prompt_text, final_answer(trace.last_reply) or "")


class ReverseTextTaskset(vf.Taskset[ReverseTextTask, ReverseTextConfig]):
    def load(self) -> Iterator[ReverseTextTask]:
        return self._tasks("train")

    def load_eval(self) -> Iterator[ReverseTextTask]:
        """The prompts that neither RL nor the warm start ever sees."""
        return self._tasks("eval")

    def _tasks(self, split: Split) -> Iterator[ReverseTextTask]:
        # Copies share their nested defaults, which take most of the time and memory of a new TaskData.
        blank = ReverseTextTask(vf.TaskData(system_prompt=self.config.instruction or None), self.config.task)
        return (blank.with_data(prompt=text) for text in load_prompts(self.config.prompts, split))
