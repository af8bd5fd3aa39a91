"""The taskset that a source's `data` and `rewards` become."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.types import ToolCall

from prime_rl.configs.data import RewardConfig, TableConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.transcripts import as_text
from prime_rl.tasks.conversations import as_messages
from prime_rl.tasks.messages import Message
from prime_rl.tasks.tables import Example, Table, load_table, marks_of

__all__ = ["TableTaskset"]

logger = logging.getLogger(__name__)


class TableTasksetConfig(vf.TasksetConfig):
    data: TableConfig
    rewards: list[RewardConfig]
    agent: str | None = None


class TableTask(vf.Task[vf.TaskData]):
    """A row. It has no reward of its own: verifiers scores a rollout at a time, and reward functions take a group."""

    example: Example  # not in `data`, which must be JSON and is hashed for every rollout
    agent: str | None = None
    columns: Sequence[str] = ()  # with an agent, those of the whole table

    @property
    def key(self) -> str:
        return self.example.key


class TableTaskset(vf.Taskset[TableTask, TableTasksetConfig]):
    def __init__(self, config: TableTasksetConfig) -> None:
        super().__init__(config)
        self.unseen: set[str] = set()  # the marks of the rows that any table holds out

    @cached_property
    def table(self) -> Table:
        """Read when it is first needed. A worker is sent its tasks, and never reads it."""
        return load_table(self.config.data)

    def load(self) -> Iterator[TableTask]:
        return self._tasks(example for example in self.table.train if not example.is_among(self.unseen))

    def load_eval(self) -> Iterator[TableTask]:
        if not self.table.held_out:
            raise UserError(
                f"No row of {self.config.data.origin} is held out, so there is nothing to evaluate on. "
                "That takes two different prompts, and a `data.eval_fraction` above 0."
            )
        return self._tasks(self.table.held_out)

    def _tasks(self, examples: Iterable[Example]) -> Iterator[TableTask]:
        # Copies share their nested defaults, which take most of the time and memory of a new TaskData.
        blank = TableTask(vf.TaskData(), self.config.task)
        for example in examples:
            task = blank.with_data(**self._opening(example))
            task.example = example
            if self.config.agent:
                task.agent, task.columns = self.config.agent, self.table.columns
            yield task

    def _opening(self, example: Example) -> dict[str, Any]:
        """What verifiers and transcripts know of the prompt. Its tokens are made from `example.conversation`."""
        prompt, conversation = example.prompt, example.conversation
        added = conversation[: -len(as_messages(prompt))]
        system_prompt = "\n\n".join(message["content"] for message in added) or None
        return {
            "prompt": prompt if isinstance(prompt, str) else list(map(_for_verifiers, prompt)),
            "system_prompt": system_prompt,
        }


def _for_verifiers(message: Message) -> vf.Message:
    text = message["content"]
    match message["role"]:
        case "user":
            return vf.UserMessage(content=text)
        case "tool":
            return vf.ToolMessage(content=text, tool_call_id=str(message.get("tool_call_id", "")))
        case "assistant":
            calls = [
                ToolCall(
                    id=str(call.get("id", f"call_{number}")),
                    name=call["function"]["name"],
                    arguments=as_text(call["function"]["arguments"]),
                )
                for number, call in enumerate(message.get("tool_calls", ()))
            ]
            return vf.AssistantMessage(
                content=text, reasoning_content=message.get("reasoning_content"), tool_calls=calls or None
            )
    return vf.SystemMessage(content=text)


def keep_apart(tasksets: Iterable[vf.Taskset]) -> None:
    """Let no table train on a prompt or a row that any holds out, even if this run's evals take only some of those."""
    tables = [taskset for taskset in tasksets if isinstance(taskset, TableTaskset)]
    unseen = marks_of(example for taskset in tables for example in taskset.table.held_out)
    for taskset in tables:
        taskset.unseen = unseen
        if shared := [example for example in taskset.table.train if example.is_among(unseen)]:
            message = "%s: another table holds this prompt out for evals, so it is not trained on (%d such rows)."
            logger.warning(message, shared[0].row.place, len(shared))
