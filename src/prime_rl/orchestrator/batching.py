"""From scored groups to a batch: their advantages, which of them are trained on, and whether there are enough."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from prime_rl.algorithm import curriculum
from prime_rl.algorithm.advantages import Outcome, Reply
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Group, describe_drops, kept_episodes, total_size
from prime_rl.orchestrator.task_stream import fields_of
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.episodes import Completion, Episode

logger = logging.getLogger(__name__)

MEAN_ROUNDING = 1e-9  # the means of equal rewards can differ
NO_SIGNAL = "no signal: every advantage in its group is zero"
NO_HINT = "no signal: its group has no hint for the teacher, and no advantage"
GATED = "its group was rejected by `curriculum.gates`"


def add_advantages(group: Group, keep_all_groups: bool = False) -> None:
    """Give each episode its advantage among those of the same agent, and note why any is left out of the batch.

    With `keep_all_groups`, the loss learns from groups whose advantages are all zero too.
    """
    source, by_agent, judged = group.source, defaultdict(list), []
    for episode in group.kept:
        by_agent[episode.agent].append(episode)
    for episodes in by_agent.values():
        advantages = source.advantage([_outcome(episode, group) for episode in episodes])
        episodes, left_out = list(map(_with_advantage, episodes, advantages)), ""
        values = [value for episode in episodes for value in episode.distinct_advantages]
        if not (keep_all_groups or _has_teacher(group) or curriculum.has_signal(values)):
            left_out = NO_HINT if source.algo.distils else NO_SIGNAL
        elif not curriculum.passes_gates(values, source.curriculum.gates.values()):
            left_out = GATED
        judged += [replace(episode, left_out=left_out) for episode in episodes]
    group.episodes = judged + [episode for episode in group.episodes if episode.dropped]


def _outcome(episode: Episode, group: Group) -> Outcome:
    """What an advantage function sees of an episode. A custom one gets all of it, as a copy that it may change."""
    reward = math.nan if episode.reward is None else episode.reward
    outcome = Outcome(reward, episode.output_tokens, episode.input_tokens, len(episode.turns))
    if group.source.algo.type != "custom":
        return outcome
    task, messages, rewards, extra = copy.deepcopy(
        (fields_of(group.task), episode.messages, episode.rewards, episode.extra)
    )
    replies = [_reply(turn.completion, bool(group.source.algo.needs)) for turn in episode.turns]
    return replace(outcome, task=task, messages=messages, rewards=rewards, extra=extra, replies=replies)


def _reply(completion: Completion, with_masks: bool) -> Reply:
    reply, masks = Reply(completion.token_ids.copy(), completion.logprobs.copy(), completion.masks), completion.masks
    if not with_masks or masks is None:
        return reply
    rounded = np.split(completion.fields["mask_logprobs"].astype(np.float32), masks.counts.cumsum()[:-1])
    return replace(reply, mask_logprobs=[own - np.logaddexp.reduce(own) for own in rounded])


def _with_advantage(episode: Episode, advantage: float | np.ndarray) -> Episode:
    by_token = advantage.astype(np.float32) if isinstance(advantage, np.ndarray) else None
    return replace(episode, advantage=float(np.mean(advantage)), token_advantages=by_token)


def _has_teacher(group: Group) -> bool:
    return group.source.algo.teacher is not None or any(episode.has_hint for episode in group.kept)


def has_signal(group: Group) -> bool:
    """Whether the trainer learns from the group, by its advantages or by a teacher."""
    advantages = [value for episode in group.episodes if episode.in_batch for value in episode.distinct_advantages]
    return bool(advantages) if _has_teacher(group) else curriculum.has_signal(advantages)


def batch_rollouts(groups: Sequence[Group]) -> list[Rollout]:
    episodes = [(group, episode) for group in groups for episode in group.episodes if episode.in_batch]
    return [rollout for number, (group, episode) in enumerate(episodes) for rollout in group.rollouts(episode, number)]


class Batcher:
    """Decides when one step has enough groups.

    If no group has signal because rewards have risen above `first_reward`, that of step 1, the model has learnt what
    the tasks can teach. The step is then the run's last, and `early_finish` says why.
    """

    def __init__(self, config: OrchestratorConfig, step: int, first_reward: float = math.inf) -> None:
        self._config, self._step, self._first_reward = config, step, first_reward
        self.early_finish = ""

    def wanted(self, groups: Sequence[Group]) -> int:
        """How many more episodes to sample: 0 once there is something to train on, or with `refill` a whole batch."""
        size = self._config.batch_size
        budget = (1 + self._config.max_top_ups) * size - total_size(group for group in groups if not group.is_stale)
        if not any(episode.in_batch for episode in kept_episodes(groups)):
            if budget <= 0:
                self._finish(groups)
                return 0
            if not self._config.refill:
                return size
        if self._config.refill:
            missing = size - total_size(filter(has_signal, groups))
            if missing > 0 >= budget:
                message = "Step %d is %d rollouts short of a refill (`orchestrator.max_top_ups`)."
                logger.warning(message, self._step, missing)
        elif any(group.is_too_long for group in groups):
            missing = size - total_size(group for group in groups if not (group.is_stale or group.is_too_long))
        else:
            return 0
        return max(0, min(missing, budget))

    def _finish(self, groups: Sequence[Group]) -> None:
        """Finish the run early, or raise. The last batch holds one group, so that its step ends as any other does."""
        scored = [group for group in groups if group.kept]
        mean = fmean([reward for group in scored for reward in group.rewards] or [-math.inf])
        if mean <= self._first_reward + MEAN_ROUNDING or any(map(_rewards_differ, scored)):
            raise UserError(self._nothing_to_learn(groups, scored, mean))
        scored[0].episodes = [replace(episode, left_out="") for episode in scored[0].episodes]
        self.early_finish = (
            f"nothing is left to learn: in each of {len(scored)} groups all rewards were equal, "
            f"and their mean has risen from {self._first_reward:.3g} to {mean:.3g}"
        )
        scoring = {group.source.name for group in scored if any(group.rewards)}
        if scoring and (idle := sorted({group.source.name for group in scored} - scoring)):
            self.early_finish += f", though every reward of {', '.join(idle)} was 0, which may be too hard or wrong"

    def _nothing_to_learn(self, groups: Sequence[Group], scored: Sequence[Group], mean: float) -> str:
        findings, episodes = describe_drops(groups), kept_episodes(groups)
        if any(episode.left_out == NO_HINT for episode in episodes):
            findings.append("No rollout has a hint for its teacher: see `algo.demo_from`")
        elif any(map(_rewards_differ, scored)):
            findings.append("Rewards differ, but every advantage is zero or is rejected by `curriculum.gates`")
        elif scored:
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
    return len({(each.agent, each.reward) for each in group.kept}) > len({each.agent for each in group.kept})
