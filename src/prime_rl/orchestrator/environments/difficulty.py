"""Difficulty pools: a source's tasks, each drawn as often as its last reward says."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import verifiers.v1 as vf

from prime_rl.algorithm.curriculum import pool_of, task_weight
from prime_rl.configs.curriculum import PoolConfig
from prime_rl.errors import UserError


class DifficultyPools:
    def __init__(self, source: str, tasks: Sequence[vf.Task], pools: Mapping[str, PoolConfig]) -> None:
        self._source, self._tasks, self._pools = source, tasks, pools
        self._places = {task.key: place for place, task in enumerate(tasks)}
        self._weights = np.full(len(tasks), task_weight(None, pools))
        self._bounds: np.ndarray | None = None
        self._members: dict[int, str] = {}

    def note(self, key: str, mean_reward: float) -> None:
        if (place := self._places.get(key)) is not None:  # the data may have changed since an earlier launch
            self._weights[place], self._bounds = task_weight(mean_reward, self._pools), None
            self._members[place] = pool_of(mean_reward, self._pools)

    def draw(self, seed: int) -> vf.Task:
        if self._bounds is None:
            self._bounds = self._weights.cumsum()
        if not self._bounds[-1]:
            raise UserError(f"Every task of the source {self._source!r} is in a difficulty pool of weight 0.")
        return self._tasks[self._bounds.searchsorted(random.Random(seed).random() * self._bounds[-1], "right")]

    def fractions(self) -> dict[str, float]:
        """Each pool's fraction of all the tasks, sampled or not."""
        counts = Counter(self._members.values())
        return {name: counts[name] / len(self._tasks) for name in self._pools}
