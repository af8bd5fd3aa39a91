"""Which task comes next. It depends on the seed, the place in the data and, with a curriculum, past rewards."""

import bisect
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import verifiers.v1 as vf

from prime_rl.errors import UserError
from prime_rl.orchestrator.curricula import CustomCurriculum, DifficultyPools
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.run.reports import TakenGroup
from prime_rl.tasks.table_taskset import TableTask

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
        self._curricula: dict[str, DifficultyPools | CustomCurriculum] = {}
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
    def has_curricula(self) -> bool:
        return bool(self._curricula)

    def record(self, group: Group) -> TakenGroup:
        """What a step's report keeps of a group, for `note` after a resume."""
        rewards, curriculum = group.rewards, self._curricula.get(group.source.name)
        if isinstance(curriculum, CustomCurriculum):
            return TakenGroup(group.number, group.source.name, group.task.key, rewards=rewards)
        if curriculum is None or not rewards:
            return TakenGroup(group.number)
        return TakenGroup(group.number, group.source.name, group.task.key, fmean(rewards))

    def note(self, taken: Sequence[TakenGroup]) -> None:
        """Learn which groups a step has taken. An earlier launch may have taken some out of turn, beyond `position`."""
        start = sum(self.position.values())
        self._taken_ahead.update(group.number for group in taken if group.number >= start)
        for source, curriculum in self._curricula.items():
            curriculum.note([group for group in taken if group.source == source])

    def metrics(self) -> dict[str, float]:
        return {
            f"train/{source}/{name}": value
            for source, curriculum in self._curricula.items()
            for name, value in curriculum.metrics().items()
        }

    def try_curricula(self) -> None:
        """Take each custom one through a made-up step, so that a mistake shows. The stream is of no use afterwards."""
        for source, curriculum in self._curricula.items():
            if isinstance(curriculum, CustomCurriculum):
                curriculum.note([TakenGroup(0, source, next(self._tasks[source]).key, rewards=[0.0, 1.0])])
                curriculum.metrics()

    def _endless(self, source: Source, held_out: HeldOut) -> Iterator[vf.Task]:
        """The source's tasks from its position on. Pools take over after one pass, which gives each task a reward."""
        start, sampler = self.position[source.name], source.curriculum.sampler
        if not source.env.taskset.bounded:
            if sampler.type != "standard":
                raise UserError(f"The source {source.name!r} is endless, and a curriculum needs tasks that recur.")
            return itertools.islice(_not_held_out(source, held_out), start, None)
        if not (tasks := [task for task in source.env.taskset if task not in held_out]):
            raise _nothing_left(source)
        seed_of = partial(derive_seed, self._seed, "pools", source.name)
        if sampler.import_path:
            self._curricula[source.name] = custom = CustomCurriculum(
                sampler, tasks, map(fields_of, tasks), seed_of, start
            )
            return map(custom.draw, itertools.count(start))
        rng = random.Random(derive_seed(self._seed, source.name))
        passes = (rng.sample(tasks, len(tasks)) for _ in itertools.count())
        if not sampler.pools:
            return itertools.islice(itertools.chain.from_iterable(passes), start, None)
        self._curricula[source.name] = pools = DifficultyPools(source.name, tasks, sampler.pools)
        seeds = map(seed_of, itertools.count(max(start, len(tasks))))
        return itertools.chain(next(passes)[start:], map(pools.draw, seeds))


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
