"""A source has tasks, and each task is sampled as a group of episodes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from prime_rl.algorithm.advantages import Advantage, grpo
from prime_rl.configs.algorithm import AlgoConfig, CurriculumConfig
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.orchestrator.client.client import Affinity
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.episodes import Drop, DropReason, Episode
from prime_rl.rollouts.transcripts import Message


@dataclass(frozen=True)
class Source:
    """An environment, with the settings by which its groups are sampled and get their advantages."""

    name: str
    ratio: float
    env: Any  # this and a group's task are verifiers' own
    group_size: int = 1
    sampling: SamplingConfig = field(default_factory=SamplingConfig, hash=False)
    advantage: Advantage = grpo
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig, hash=False)
    sampling_name: str = ""  # in an eval, that of a further sampling
    algo: AlgoConfig = field(default_factory=AlgoConfig, hash=False)  # in an eval, the default
    config: SourceConfig | None = field(default=None, hash=False)  # from which a worker loads its own copy of `env`


@dataclass(eq=False)
class Group:
    """One task, run `size` times. Each of these members gives an episode for every agent that is trained."""

    source: Source
    task: Any
    seed: int
    position: dict[str, int]  # tasks taken from each source before this one
    episodes: list[Episode] = field(default_factory=list)  # the dropped ones too
    first_version: int | None = None  # asked of the servers when it first called the model
    affinity: Affinity = field(default_factory=Affinity)
    opening: list[Message] = field(default_factory=list)  # the task's own messages, once it is running
    metrics: dict[str, float] = field(default_factory=dict)  # what its reward functions logged
    in_eval: bool = False

    @property
    def size(self) -> int:
        return self.source.group_size

    @property
    def number(self) -> int:
        return sum(self.position.values())

    @property
    def name(self) -> str:
        """Its name in requests. An eval's groups are numbered apart from training's, which may run beside them."""
        return f"{self.source.name}-{'eval' if self.in_eval else ''}{self.number}"

    @property
    def kept(self) -> list[Episode]:
        return [episode for episode in self.episodes if not episode.dropped]

    @property
    def drops(self) -> list[Drop]:
        return [episode.dropped for episode in self.episodes if episode.dropped]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward for episode in self.kept if episode.reward is not None]

    @property
    def is_stale(self) -> bool:
        return any(drop.reason == "stale" for drop in self.drops)

    @property
    def is_too_long(self) -> bool:
        """Whether its prompt left no room for a reply."""
        return not self.kept and any(drop.reason == "too_long" for drop in self.drops)

    def rollouts(self, episode: Episode, number: int = 0) -> list[Rollout]:
        """One of its episodes as the trainer gets it. `number` is the episode's place in its batch."""
        return episode.rollouts(number, self.number, self.source.name, self.source.sampling.temperature)


def kept_episodes(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.kept]


def total_size(groups: Iterable[Group]) -> int:
    return sum(group.size for group in groups)


def describe_drops(groups: Iterable[Group]) -> list[str]:
    details: dict[DropReason, list[str]] = {}
    for group in groups:
        for drop in group.drops:
            details.setdefault(drop.reason, []).append(drop.detail)
    return [f"{len(each)} dropped as {reason}; the last: {each[-1]}" for reason, each in details.items()]
