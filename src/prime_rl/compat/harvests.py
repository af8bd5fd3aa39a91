"""The orchestrator's `collector`, `evals`, `batching` and `summary` as they were released, around a `Harvest`."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from prime_rl.compat.episodes import Policy
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import SamplingConfig, TrainSamplingConfig
from prime_rl.orchestrator import collecting, groups, metrics
from prime_rl.orchestrator import samples as sampled
from prime_rl.orchestrator.batching import Batcher
from prime_rl.orchestrator.environments.tasks import TaskStream
from prime_rl.orchestrator.evals import Evals
from prime_rl.orchestrator.groups import Dropped, DropReason, Episode, Source
from prime_rl.rollouts.batch import Rollout
from prime_rl.run.reports import Sample
from prime_rl.run.run import Run

logger = logging.getLogger(__name__)


@dataclass
class Harvest:
    groups: dict[int, list[Episode]] = field(default_factory=dict)
    dropped: Counter[DropReason] = field(default_factory=Counter)
    details: dict[DropReason, str] = field(default_factory=dict)

    @property
    def attempts(self) -> list[Episode]:
        return [attempt for group in self.groups.values() for attempt in group]

    def drop(self, dropped: Dropped, count: int = 1) -> None:
        self.dropped[dropped.reason] += count
        self.details[dropped.reason] = dropped.detail

    def describe_drops(self) -> Iterator[str]:
        return (f"{self.dropped[why]} dropped as {why}; the last: {detail}" for why, detail in self.details.items())


def _reap(played: Sequence[groups.Group], harvest: Harvest) -> Harvest:
    for group in played:
        if not group.is_stale:
            harvest.groups[group.number] = group.episodes
        for dropped in group.drops:
            harvest.drop(dropped)
    return harvest


def _groups(episodes: Mapping[int, Sequence[Episode]], sampling: SamplingConfig | None = None) -> list[groups.Group]:
    source = Source("", 1, cast(Any, None), sampling=sampling or SamplingConfig())
    return [groups.Group(source, None, 0, {"": number}, list(each)) for number, each in episodes.items()]


def _with_drops(harvest: Harvest) -> list[groups.Group]:
    (losses,) = _groups({0: []})
    losses.drops = [Dropped(reason, "") for reason in harvest.dropped.elements()]
    return [*_groups(harvest.groups), losses]


def _sized(draw: groups.Group, size: int, sampling: SamplingConfig) -> groups.Group:
    return groups.Group(replace(draw.source, group_size=size, sampling=sampling), draw.task, draw.seed, draw.position)


@dataclass(eq=False)
class Group:
    draw: groups.Group
    episodes: list[Any]
    playing: asyncio.Task[Any]


class _OneRound(collecting.Collector):
    round_size = 0

    def _failures_and_plays(self, latest: groups.Group) -> tuple[int, int]:
        return super()._failures_and_plays(latest)[0], self.round_size


class Player:
    def __init__(self, config: OrchestratorConfig, policy: Policy, sampling: SamplingConfig, round_size: int) -> None:
        self._collector, self._sampling = _OneRound(config, policy.play, iter(())), sampling
        self._collector.round_size = round_size
        self.harvest = Harvest()

    @property
    def groups(self) -> list[Group]:
        return [Group(group, group.episodes, task) for group, task in self._collector.under_way.items()]

    def start(self, draw: Any, size: int) -> None:
        self._collector.start(_sized(draw, size, self._sampling))

    async def gather(self, count: int) -> None:
        _reap(await self._collector.take(count), self.harvest)

    def take_harvest(self, title: str) -> Harvest:
        harvest, self.harvest = self.harvest, Harvest()
        for line in harvest.describe_drops():
            logger.warning("%s: %s", title, line)
        return harvest

    async def cancel(self, groups: list[Group]) -> None:
        await self._collector.cancel([group.draw for group in groups])


class Collector(collecting.Collector):
    def __init__(self, config: OrchestratorConfig, policy: Policy, tasks: TaskStream) -> None:
        sized = (_sized(draw, config.group_size, config.train.sampling) for draw in tasks)
        super().__init__(config, policy.play, sized, config.concurrency.spare_groups)
        self._config, self._tasks = config, tasks

    @property
    def data_position(self) -> dict[str, int]:
        return next((group.position for group in self.under_way), self._tasks.position)

    async def collect(self, step: int, oldest_version: int) -> Harvest:
        return _reap(await self.play_rounds(Batcher(self._config, step).wanted, oldest_version), Harvest())


class Evaluator(Evals):
    def __init__(self, config: OrchestratorConfig, run: Run, policy: Policy, sources: Sequence[Source]) -> None:
        once = [replace(source, group_size=1, sampling=config.eval.sampling) for source in sources if config.eval]
        super().__init__(config, run, once, policy.renderer.tokenizer)
        self._policy = policy

    async def evaluate_if_due(self, version: int) -> None:
        if self.is_due(version):
            await self.evaluate(version, self._policy.play)
            await self._policy.pool.take_metrics()


def advantages(group: Sequence[Episode]) -> list[tuple[Episode, float]]:
    return Batcher(OrchestratorConfig(), 0).trained(*_groups({0: group}))


def has_signal(group: Sequence[Episode]) -> bool:
    return bool(advantages(group))


def make_rollouts(groups: Mapping[int, Sequence[Episode]], temperature: float) -> list[Rollout]:
    sampling = TrainSamplingConfig.model_construct(temperature=temperature)
    return Batcher(OrchestratorConfig(), 0).rollouts(_groups(groups, sampling))


def reward_metrics(harvest: Harvest, prefix: str, overall: str) -> dict[str, float]:
    return metrics.reward_metrics(_with_drops(harvest), prefix, overall)


def rollout_metrics(harvest: Harvest, newest_version: int) -> dict[str, float]:
    return metrics.rollout_metrics(_with_drops(harvest), newest_version, lambda group: has_signal(group.episodes))


def mask_metrics(harvest: Harvest, sampling: SamplingConfig) -> tuple[dict[str, float], dict[int, int]]:
    return metrics.mask_metrics(_groups(harvest.groups, sampling))


def samples(harvest: Harvest, tokenizer: Any) -> list[Sample]:
    return sampled.samples(_groups(harvest.groups), tokenizer)
