"""Reverse Text with the tags not required, so that a model with no warm start has rewards that differ."""

import verifiers.v1 as vf

from prime_rl.tasks.reverse_text.data import CLOSE_TAG, OPEN_TAG, score
from prime_rl.tasks.reverse_text.taskset import ReverseTextConfig, ReverseTextTaskset

__all__ = ["UntaggedTaskset"]


def untagged_score(text: str, reply: str) -> float:
    return score(text, OPEN_TAG + reply + CLOSE_TAG)


class UntaggedTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def similarity(self, trace: vf.Trace) -> float:
        return untagged_score(self.data.prompt_text, trace.last_reply)


class UntaggedTaskset(vf.Taskset[UntaggedTask, ReverseTextConfig]):
    def load(self) -> list[UntaggedTask]:
        return [UntaggedTask(task.data, self.config.task) for task in ReverseTextTaskset(self.config).load()]
