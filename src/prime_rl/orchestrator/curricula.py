"""Choosing a source's tasks by past rewards. A resume rebuilds a curriculum from the groups that each step took."""

import copy
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from prime_rl.algorithm.curriculum import pool_of, task_weight
from prime_rl.configs.algorithm import PoolConfig, TaskSamplerConfig
from prime_rl.errors import UserError
from prime_rl.run.reports import TakenGroup
from prime_rl.tasks.functions import LoadedFunction

Task = Any  # verifiers' own


class DifficultyPools:
    def __init__(self, source: str, tasks: Sequence[Task], pools: Mapping[str, PoolConfig]) -> None:
        self._source, self._tasks, self._pools = source, tasks, pools
        self._places = {task.key: place for place, task in enumerate(tasks)}
        self._weights = np.full(len(tasks), task_weight(None, pools))
        self._bounds: np.ndarray | None = None
        self._members: dict[int, str] = {}

    def note(self, taken: Sequence[TakenGroup]) -> None:
        for group in taken:
            if (place := self._places.get(group.task)) is not None:  # the data may have changed since an earlier launch
                self._weights[place], self._bounds = task_weight(group.mean_reward, self._pools), None
                self._members[place] = pool_of(group.mean_reward, self._pools)

    def draw(self, seed: int) -> Task:
        if self._bounds is None:
            self._bounds = self._weights.cumsum()
        if not self._bounds[-1]:
            raise UserError(f"Every task of the source {self._source!r} is in a difficulty pool of weight 0.")
        return self._tasks[self._bounds.searchsorted(random.Random(seed).random() * self._bounds[-1], "right")]

    def metrics(self) -> dict[str, float]:
        """Each pool's fraction of all the tasks, sampled or not."""
        counts = Counter(self._members.values())
        return {f"pools/{name}": counts[name] / len(self._tasks) for name in self._pools}


class CustomCurriculum:
    """A user's class. A resume repeats the calls of `choose` too, so whatever state it keeps comes back unsaved."""

    def __init__(
        self,
        config: TaskSamplerConfig,
        tasks: Sequence[Task],
        fields: Iterable[dict[str, Any]],
        seed_of: Callable[[int], int],
        start: int,
    ) -> None:
        """`seed_of` seeds each draw by its number, and earlier launches have made `start` of them."""
        self._class = LoadedFunction(f"curriculum `{config.import_path}`", config.import_path or "")
        self._tasks, self._seed_of, self._start, self._drawn = tasks, seed_of, start, 0
        self._places = {task.key: place for place, task in enumerate(tasks)}
        with self._class.blamed():
            self._own = self._class.function(copy.deepcopy(list(fields)), **config.kwargs or {})
        for name, arguments in (("choose", ["rng"]), ("update", ["index", "rewards"])):
            if not callable(method := getattr(self._own, name, None)):
                raise self._class.fault(
                    f"needs the methods `choose(rng)` and `update(index, rewards)`, and has no `{name}`"
                )
            self._class.require_signature(method, name, arguments, {})

    def note(self, taken: Sequence[TakenGroup]) -> None:
        for _ in range(min(len(taken), self._start - self._drawn)):
            self._choose()
        for group in taken:
            if group.rewards and (place := self._places.get(group.task)) is not None:
                with self._class.blamed():
                    self._own.update(place, list(group.rewards))

    def draw(self, number: int) -> Task:
        while self._drawn < number:
            self._choose()
        return self._choose()

    def metrics(self) -> dict[str, float]:
        with self._class.blamed():
            return {f"curriculum/{name}": float(value) for name, value in getattr(self._own, "metrics", dict)().items()}

    def _choose(self) -> Task:
        with self._class.blamed():
            index = self._own.choose(random.Random(self._seed_of(self._drawn)))
        self._drawn += 1
        if not hasattr(index, "__index__") or not 0 <= operator.index(index) < len(self._tasks):
            raise self._class.wrong_result(index, f"from `choose` a task's index, from 0 to {len(self._tasks) - 1}")
        return self._tasks[index]
