"""The orchestrator's nouns: a source has tasks, a task is played as a group of episodes, and an episode has turns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from prime_rl.algorithm.advantages import Advantage, grpo
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.curriculum import CurriculumConfig
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.orchestrator.servers.pool import Affinity
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.turns import Turn, join_turns

DropReason = Literal["error", "timeout", "too_long", "stale", "by_env", "no_reward"]
Message = dict[str, Any]  # as in OpenAI's chat API


@dataclass(frozen=True)
class Source:
    """An environment, and how its groups are played and weighed."""

    name: str
    ratio: float
    env: Any  # this and a group's task are verifiers' own, which only `environments` looks into
    group_size: int = 1
    sampling: SamplingConfig = field(default_factory=SamplingConfig, hash=False)
    advantage: Advantage = grpo
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig, hash=False)
    sampling_name: str = ""  # in an eval, that of a further sampling
    algo: AlgoConfig = field(default_factory=AlgoConfig, hash=False)  # in an eval, the default
    config: SourceConfig | None = field(default=None, hash=False)  # from which a worker loads its own copy of `env`


@dataclass(frozen=True)
class Episode:
    """What one agent did in one play of a task, and what it earned. Most tasks have one agent."""

    source: str
    agent: str
    prompt: str
    reward: float | None  # in a table, NaN until `score_group` has given it. None only if its source uses no rewards
    turns: list[Turn]
    out_of_tokens: bool = False  # a limit on its length ended it between two turns
    malformed_tool_calls: int = 0
    messages: list[Message] = field(default_factory=list)
    rewards: dict[str, float | None] = field(default_factory=dict)  # the parts of `reward`, before their weights
    taught: list[Rollout] = field(default_factory=list)  # with a served teacher: its rollouts, with their scores

    @property
    def policy_version(self) -> int:
        return min(turn.completion.policy_version for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.out_of_tokens or self.turns[-1].completion.cut_short

    @property
    def finish_reason(self) -> str:
        return "length" if self.truncated else "stop"

    @property
    def output_tokens(self) -> int:
        return sum(len(turn.completion.token_ids) for turn in self.turns)

    def dropped(self, reason: DropReason, detail: str) -> "Dropped":
        said = self.messages, self.rewards, self.finish_reason, self.policy_version
        return Dropped(reason, detail, *said, self.agent, self.output_tokens, self.malformed_tool_calls)


@dataclass(frozen=True)
class Dropped:
    """Stands in the place of an episode that can't be used."""

    reason: DropReason
    detail: str
    messages: list[Message] = field(default_factory=list)  # as far as it got
    rewards: dict[str, float | None] = field(default_factory=dict)
    finish_reason: str | None = None  # this and the next are None if the model never answered
    policy_version: int | None = None
    agent: str = "agent"
    output_tokens: int = 0
    malformed_tool_calls: int = 0


@dataclass(eq=False)
class Group:
    """One task, played `source.group_size` times."""

    source: Source
    task: Any
    seed: int
    position: dict[str, int]  # tasks taken from each source before this one
    episodes: list[Episode] = field(default_factory=list)
    drops: list[Dropped] = field(default_factory=list)
    first_version: int | None = None  # asked of the servers when it first called the model
    affinity: Affinity = field(default_factory=Affinity)
    opening: list[Message] = field(default_factory=list)  # the task's own messages, once it is being played
    metrics: dict[str, float] = field(default_factory=dict)  # what its reward functions logged
    in_eval: bool = False

    @property
    def number(self) -> int:
        return sum(self.position.values())

    @property
    def name(self) -> str:
        """An eval's groups are numbered apart from those of training, which may be under way beside them."""
        return f"{self.source.name}-{'eval' if self.in_eval else ''}{self.number}"

    @property
    def is_stale(self) -> bool:
        return any(dropped.reason == "stale" for dropped in self.drops)

    @property
    def is_too_long(self) -> bool:
        """Whether its prompt left no room for a reply."""
        return not self.episodes and any(dropped.reason == "too_long" for dropped in self.drops)


def rollouts_of(group: Group, episode: Episode, number: int = 0, advantage: float = 0.0) -> list[Rollout]:
    """`number` is the episode's place in its batch."""
    if episode.taught:
        return [replace(rollout, episode=number, advantage=advantage) for rollout in episode.taught]
    return join_turns(
        episode.turns,
        episode=number,
        group=group.number,
        source=episode.source,
        temperature=group.source.sampling.temperature,
        advantage=advantage,
        reward=math.nan if episode.reward is None else episode.reward,
        policy_version=episode.policy_version,
    )


def rewards_of(episodes: Iterable[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def plays_of(groups: Iterable[Group]) -> int:
    return sum(group.source.group_size for group in groups)


def describe_drops(groups: Iterable[Group]) -> list[str]:
    details: dict[DropReason, list[str]] = {}
    for group in groups:
        for dropped in group.drops:
            details.setdefault(dropped.reason, []).append(dropped.detail)
    return [f"{len(each)} dropped as {reason}; the last: {each[-1]}" for reason, each in details.items()]
