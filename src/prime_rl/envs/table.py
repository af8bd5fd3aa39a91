"""The taskset that a source's `data` and `rewards` become."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import parse_message

from prime_rl.configs.data import TableConfig
from prime_rl.configs.rewards import RewardConfig
from prime_rl.custom.rewards import Rewards
from prime_rl.data.tables import Example, load_table, marks_of
from prime_rl.errors import UserError

__all__ = ["TableTaskset"]

logger = logging.getLogger(__name__)


class TableTasksetConfig(vf.TasksetConfig):
    data: TableConfig
    rewards: list[RewardConfig]


class TableTask(vf.Task[vf.TaskData]):
    """It has no reward of its own: verifiers scores one rollout at a time, and a reward function takes a group."""

    example: Example  # not in `data`, which must be JSON and is hashed for every rollout

    @property
    def key(self) -> str:
        return self.example.key


class TableTaskset(vf.Taskset[TableTask, TableTasksetConfig]):
    def __init__(self, config: TableTasksetConfig) -> None:
        super().__init__(config)
        self.table = load_table(config.data)
        self.rewards = Rewards(config.rewards, self.table.columns)
        self.unseen: set[str] = set()  # the marks of the rows that any table holds out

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
            yield task

    def _opening(self, example: Example) -> dict[str, Any]:
        prompt, system_prompt = example.prompt, self.config.data.system_prompt or None
        if isinstance(prompt, str):
            return {"prompt": prompt, "system_prompt": system_prompt}
        if any(message["role"] == "developer" for message in prompt):  # verifiers would make it the user's
            raise UserError(f"{example.row.place}: a prompt can't have the role `developer`. Use `system`.")
        try:
            messages = list(map(parse_message, prompt))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{example.row.place}: a message is not as in OpenAI's chat API: {error!r}") from error
        return {"prompt": messages, "system_prompt": None if prompt[0]["role"] == "system" else system_prompt}


def keep_apart(tasksets: Iterable[vf.Taskset]) -> None:
    """Let no table train on a prompt or a row that any holds out, even if this run's evals take only some of those."""
    tables = [taskset for taskset in tasksets if isinstance(taskset, TableTaskset)]
    unseen = marks_of(example for taskset in tables for example in taskset.table.held_out)
    for taskset in tables:
        taskset.unseen = unseen
        if shared := [example for example in taskset.table.train if example.is_among(unseen)]:
            message = "%s: another table holds this prompt out for evals, so it is not trained on (%d such rows)."
            logger.warning(message, shared[0].row.place, len(shared))
