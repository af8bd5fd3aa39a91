"""From played groups to a batch: their advantages, which of them are trained on, and whether there are enough."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from prime_rl.algorithm import curriculum
from prime_rl.algorithm.advantages import Outcome
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Episode, Group, describe_drops, episodes_of, plays_of, rewards_of, rollouts_of
from prime_rl.rollouts.batch import Rollout

logger = logging.getLogger(__name__)

ROUNDING = 1e-9  # the means of equal rewards can differ
NO_SIGNAL = "no signal: every advantage in its group is zero"
GATED = "its group was rejected by `curriculum.gates`"


@dataclass(frozen=True, eq=False)
class Weighed:
    """An episode with its advantage."""

    episode: Episode
    advantage: float
    left_out: str = ""  # why it is not trained on


class Batcher:
    """The batch of one step. With `keep_all`, the loss learns from groups whose advantages are all zero too.

    If no group has signal because rewards have risen above `first_reward`, that of step 1, the model has learnt what
    the tasks can teach. The step is then the run's last, and `early_finish` says why.
    """

    def __init__(
        self, config: OrchestratorConfig, step: int, keep_all: bool = False, first_reward: float = math.inf
    ) -> None:
        self._config, self._step, self._keep_all, self._first_reward = config, step, keep_all, first_reward
        self.weighed: dict[Group, list[Weighed]] = {}  # of the groups that it has looked at
        self.early_finish = ""

    def wanted(self, groups: Sequence[Group]) -> int:
        """How many more episodes to play. None once there is something to train on, or with `refill` a whole batch."""
        size = self._config.batch_size
        budget = (1 + self._config.max_top_ups) * size - plays_of([group for group in groups if not group.is_stale])
        any_trained = any(map(self.trained, groups))
        if not any_trained and budget <= 0:
            self._finish(groups)
            return 0
        if not self._config.refill:
            if not any_trained:
                return size
            fitting = plays_of([group for group in groups if not (group.is_stale or group.is_too_long)])
            return min(size - fitting, budget) if any(group.is_too_long for group in groups) else 0
        missing = size - plays_of([group for group in groups if self.has_signal(group)])
        if missing > 0 >= budget:
            logger.warning(
                "Step %d is %d rollouts short of a refill (`orchestrator.max_top_ups`).", self._step, missing
            )
        return min(missing, budget)

    def has_signal(self, group: Group) -> bool:
        """From its advantages, or from a teacher."""
        advantages = [advantage for _, advantage in self.trained(group)]
        return bool(advantages) if group.source.algo.learns_without_signal else curriculum.has_signal(advantages)

    def rollouts(self, groups: Sequence[Group]) -> list[Rollout]:
        return [
            rollout
            for number, (group, weighed) in enumerate(self.in_batch(groups))
            for rollout in rollouts_of(group, weighed.episode, number, weighed.advantage)
        ]

    def in_batch(self, groups: Sequence[Group]) -> list[tuple[Group, Weighed]]:
        """An episode's place in this list is its `Rollout.episode`."""
        return [(group, weighed) for group in groups for weighed in self._weigh(group) if not weighed.left_out]

    def trained(self, group: Group) -> list[tuple[Episode, float]]:
        """With their advantages."""
        return [(weighed.episode, weighed.advantage) for _, weighed in self.in_batch([group])]

    def _weigh(self, group: Group) -> list[Weighed]:
        """Each agent is measured against the same agent in the rest of the group."""
        if group in self.weighed:
            return self.weighed[group]
        rivals, weighed = defaultdict(list), []
        for episode in group.episodes:
            rivals[episode.agent].append(episode)
        for episodes in rivals.values():
            advantages, left_out = group.source.advantage([_outcome(episode) for episode in episodes]), ""
            if not (self._keep_all or group.source.algo.learns_without_signal or curriculum.has_signal(advantages)):
                left_out = NO_SIGNAL
            elif not curriculum.passes_gates(advantages, group.source.curriculum.gates.values()):
                left_out = GATED
            weighed += [Weighed(*each, left_out) for each in zip(episodes, advantages, strict=True)]
        return self.weighed.setdefault(group, weighed)

    def _finish(self, groups: Sequence[Group]) -> None:
        """The last batch holds one group, whose advantages are zero, so that the step ends as any other does."""
        scored = [group for group in groups if group.episodes]
        mean = fmean(rewards_of(episodes_of(scored)) or [-math.inf])
        if mean <= self._first_reward + ROUNDING or any(map(_rewards_differ, scored)):
            raise UserError(self._nothing_to_learn(groups))
        self.weighed[scored[0]] = [replace(each, left_out="") for each in self._weigh(scored[0])]
        self.early_finish = (
            f"nothing is left to learn: in each of {len(scored)} groups all rewards were equal, "
            f"and their mean has risen from {self._first_reward:.3g} to {mean:.3g}"
        )

    def _nothing_to_learn(self, groups: Sequence[Group]) -> str:
        findings, scored = describe_drops(groups), [group for group in groups if group.episodes]
        episodes = episodes_of(groups)
        if any(map(_rewards_differ, scored)):
            findings.append("Rewards differ, but every advantage is zero or is rejected by `curriculum.gates`")
        elif scored:
            mean = fmean(rewards_of(episodes))
            findings.append(
                f"In each of {len(scored)} groups all rewards were equal (mean {mean:.3g}), so every advantage is "
                "zero. The task may be too hard or too easy for the model, the sampling too narrow, or a reward wrong"
            )
        if cut_off := sum(episode.truncated for episode in episodes):
            findings.append(f"{cut_off} of {len(episodes)} were cut off by `max_completion_tokens` or `seq_len`")
        if malformed := sum(episode.malformed_tool_calls for episode in episodes):
            findings.append(f"{malformed} tool calls could not be parsed")
        return f"Step {self._step} has nothing to learn from (`orchestrator.max_top_ups`). {'. '.join(findings)}."


def _rewards_differ(group: Group) -> bool:
    return len({(each.agent, each.reward) for each in group.episodes}) > len({each.agent for each in group.episodes})


def _outcome(episode: Episode) -> Outcome:
    """A turn's input is the part of its prompt after the tokens that it has in common with the turn before."""
    input_tokens, seen = 0, np.empty(0, np.int32)
    for turn in episode.turns:
        prompt = turn.prompt_ids
        same = seen[: len(prompt)] == prompt[: len(seen)]
        input_tokens += len(prompt) - int(np.logical_and.accumulate(same).sum())
        seen = np.concatenate([prompt, turn.completion.token_ids])
    reward = math.nan if episode.reward is None else episode.reward
    return Outcome(reward, episode.output_tokens, input_tokens, len(episode.turns))
