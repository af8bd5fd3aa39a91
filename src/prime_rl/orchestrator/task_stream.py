"""Which task comes next. It depends on the seed, the place in the data and, with difficulty pools, past rewards."""

import bisect
import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import verifiers.v1 as vf

from prime_rl.algorithm.curriculum import pool_of, task_weight
from prime_rl.configs.algorithm import PoolConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.run.reports import TakenGroup
from prime_rl.tasks.table_taskset import TableTask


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


GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fill [0, 1) evenly, so each batch has every source's share
MAX_HELD_OUT_IN_A_ROW = 10_000
ENDLESS = 50_000  # an endless taskset whose `load_eval()` gives this many is taken never to stop


def prompt_of(task: vf.Task) -> str:
    return task.data.prompt_text


def fields_of(task: vf.Task) -> dict[str, Any]:
    """What a transcript says about its task."""
    if isinstance(task, TableTask):
        return task.example.row.cells
    return task.data.model_dump(exclude=vf.TaskData.model_fields.keys() - task.data.model_fields_set, warnings=False)


def is_row(task: vf.Task) -> bool:
    """Whether it is from a table, whose reward functions take a whole group."""
    return isinstance(task, TableTask)


def place_of(task: vf.Task) -> str:
    """The file and line of a row. An environment's task has none."""
    return task.example.row.place if isinstance(task, TableTask) else ""


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())


def eval_tasks(source: Source, count: int | None) -> list[vf.Task]:
    """The same tasks in every run: from the taskset's `load_eval()` if it has one, or else from its own.

    A `count` of None takes them all. Each task's `key` is the same in every run too, whatever the seed.
    """
    taskset = source.env.taskset
    if count is None and not taskset.bounded:
        if hasattr(taskset, "load_eval") and len(tasks := eval_tasks(source, ENDLESS)) < ENDLESS:
            return tasks
        raise UserError(f"The source {source.name!r} is endless, so an eval can't take all of it. Set `num_examples`.")
    if hasattr(taskset, "load_eval"):
        tasks = list(itertools.islice(taskset.load_eval(), count))
        if taskset.system_prompt is not None:
            tasks = [task.with_system_prompt(taskset.system_prompt) for task in tasks]
    else:
        tasks = list(itertools.islice(taskset.shuffle(seed=0) if taskset.bounded else taskset, count))
    if not tasks:
        raise UserError(f"The source {source.name!r} has no tasks to evaluate on.")
    return tasks


class HeldOut:
    """Recognises eval tasks, in whichever source they turn up.

    A task is known by its prompt. Where eval tasks share a prompt, as in a game with a hidden answer, the prompt
    can't be what they test, so they are known by all their data.
    """

    def __init__(self, tasks_by_source: Iterable[Sequence[vf.Task]] = ()) -> None:
        self._prompts: set[str] = set()
        self._contents: set[str] = set()
        for tasks in tasks_by_source:
            prompts, contents = {task.data.prompt_text for task in tasks}, set(map(_content, tasks))
            if len(prompts) == len(contents) and "" not in prompts:
                self._prompts |= prompts
            else:
                self._contents |= contents

    def __contains__(self, task: vf.Task) -> bool:
        return task.data.prompt_text in self._prompts or (bool(self._contents) and _content(task) in self._contents)


def _content(task: vf.Task) -> str:
    return task.data.model_dump_json(exclude={"idx", "id", "name", "description"})


class TaskStream(Iterator[Group]):
    """Groups to run, without end, from several sources by weight."""

    def __init__(self, sources: Sequence[Source], held_out: HeldOut, seed: int, position: Mapping[str, int]) -> None:
        self._sources, self._seed = sources, seed
        self.position = {**dict.fromkeys((source.name for source in sources), 0), **position}
        self._bounds = list(itertools.accumulate(source.ratio for source in sources))
        self._pools: dict[str, DifficultyPools] = {}
        self._taken_ahead: set[int] = set()
        self._tasks = {source.name: self._endless(source, held_out) for source in sources}

    def __next__(self) -> Group:
        while True:
            position = self.position
            point = sum(position.values()) * GOLDEN_RATIO % 1 * self._bounds[-1]
            source = self._sources[bisect.bisect(self._bounds, point)]
            task, index = next(self._tasks[source.name]), position[source.name]
            self.position = {**position, source.name: index + 1}
            group = Group(source, task, derive_seed(self._seed, "train", source.name, index), position)
            if group.number not in self._taken_ahead:
                return group

    @property
    def has_pools(self) -> bool:
        return bool(self._pools)

    def record(self, group: Group) -> TakenGroup:
        """What a step's report keeps of a group, for `note` after a resume."""
        if group.source.name not in self._pools or not (rewards := group.rewards):
            return TakenGroup(group.number)
        return TakenGroup(group.number, group.source.name, group.task.key, fmean(rewards))

    def note(self, taken: Iterable[TakenGroup]) -> None:
        """Learn which groups steps have taken. An earlier launch may have taken some out of turn, beyond `position`."""
        start = sum(self.position.values())
        for group in taken:
            if group.number >= start:
                self._taken_ahead.add(group.number)
            if group.source in self._pools:
                self._pools[group.source].note(group.task, group.mean_reward)

    def pool_metrics(self) -> dict[str, float]:
        return {
            f"train/{source}/pools/{name}": fraction
            for source, pools in self._pools.items()
            for name, fraction in pools.fractions().items()
        }

    def _endless(self, source: Source, held_out: HeldOut) -> Iterator[vf.Task]:
        """The source's tasks from its position on. Pools take over after one pass, which gives each task a reward."""
        start, pools = self.position[source.name], source.curriculum.sampler.pools
        if not source.env.taskset.bounded:
            if pools:
                raise UserError(f"The source {source.name!r} is endless, and difficulty pools need tasks that recur.")
            return itertools.islice(_not_held_out(source, held_out), start, None)
        if not (tasks := [task for task in source.env.taskset if task not in held_out]):
            raise _nothing_left(source)
        rng = random.Random(derive_seed(self._seed, source.name))
        passes = (rng.sample(tasks, len(tasks)) for _ in itertools.count())
        if not pools:
            return itertools.islice(itertools.chain.from_iterable(passes), start, None)
        self._pools[source.name] = DifficultyPools(source.name, tasks, pools)
        seeds = (derive_seed(self._seed, "pools", source.name, n) for n in itertools.count(max(start, len(tasks))))
        return itertools.chain(next(passes)[start:], map(self._pools[source.name].draw, seeds))


def _not_held_out(source: Source, held_out: HeldOut) -> Iterator[vf.Task]:
    skipped = 0
    for task in source.env.taskset:
        skipped = skipped + 1 if task in held_out else 0
        if not skipped:
            yield task
        elif skipped > MAX_HELD_OUT_IN_A_ROW:
            break
    raise _nothing_left(source)


def _nothing_left(source: Source) -> UserError:
    return UserError(
        f"The source {source.name!r} has no tasks left to train on. Eval tasks are never trained on: "
        "add tasks, or lower `orchestrator.eval.num_examples` or, for a table, `data.eval_fraction`."
    )
