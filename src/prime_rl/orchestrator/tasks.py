"""Which task comes next. It depends on the seed and the place in the data, and on nothing else."""

import bisect
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import verifiers.v1 as vf

from prime_rl.errors import UserError
from prime_rl.orchestrator.sources import Source

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fill [0, 1) evenly, so each batch has every source's share
MAX_HELD_OUT_IN_A_ROW = 10_000


@dataclass(frozen=True)
class Draw:
    """A task that has been picked, to be played by one group."""

    source: Source
    task: vf.Task
    seed: int
    position: dict[str, int]  # tasks taken from each source before this one

    @property
    def number(self) -> int:
        return sum(self.position.values())


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())


def eval_tasks(source: Source, count: int) -> list[vf.Task]:
    """The same tasks in every run: from the taskset's `load_eval()` if it has one, or else from its own."""
    taskset = source.env.taskset
    if hasattr(taskset, "load_eval"):
        tasks = list(itertools.islice(taskset.load_eval(), count))
        if taskset.system_prompt is not None:
            tasks = [task.with_system_prompt(taskset.system_prompt) for task in tasks]
    else:
        tasks = list((taskset.shuffle(seed=0) if taskset.bounded else taskset).take(count))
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


class TaskStream:
    """Training tasks without end, from several sources by weight."""

    def __init__(self, sources: Sequence[Source], held_out: HeldOut, seed: int, position: Mapping[str, int]) -> None:
        self._sources, self._seed = sources, seed
        self.position = {**dict.fromkeys((source.name for source in sources), 0), **position}
        self._bounds = list(itertools.accumulate(source.ratio for source in sources))
        self._tasks = {
            source.name: itertools.islice(_endless(source, held_out, seed), self.position[source.name], None)
            for source in sources
        }

    def __next__(self) -> Draw:
        position = self.position
        point = sum(position.values()) * GOLDEN_RATIO % 1 * self._bounds[-1]
        source = self._sources[bisect.bisect(self._bounds, point)]
        task, index = next(self._tasks[source.name]), position[source.name]
        self.position = {**position, source.name: index + 1}
        return Draw(source, task, derive_seed(self._seed, "train", source.name, index), position)


def _endless(source: Source, held_out: HeldOut, seed: int) -> Iterator[vf.Task]:
    if not source.env.taskset.bounded:
        return _unseen(source, held_out)
    tasks = [task for task in source.env.taskset if task not in held_out]
    if not tasks:
        raise _nothing_left(source)
    rng = random.Random(derive_seed(seed, source.name))
    return itertools.chain.from_iterable(rng.sample(tasks, len(tasks)) for _ in itertools.count())


def _unseen(source: Source, held_out: HeldOut) -> Iterator[vf.Task]:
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
        "add tasks, or lower `orchestrator.eval.num_examples`."
    )
