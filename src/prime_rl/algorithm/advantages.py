"""From the outcomes of one group to its advantages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from prime_rl.configs.algorithm import AlgoConfig, LengthPenaltyConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks

STD_EPSILON = 1e-4  # rewards that differ only by rounding must not be scaled up to a full signal


@dataclass(frozen=True, eq=False)
class Reply:
    """What the model sampled in one turn. Each field has an entry for each of its tokens."""

    token_ids: np.ndarray
    logprobs: np.ndarray  # the sampler's
    masks: SamplingMasks | None = None  # None without replay
    mask_logprobs: list[np.ndarray] | None = None  # the sampler's, of each id of each mask, if `algo.needs` asks


@dataclass(frozen=True)
class Outcome:
    """What one agent earned in one episode, and what it spent."""

    reward: float  # NaN if there is none, which only a source that uses no rewards allows
    output_tokens: int  # sampled by the model
    input_tokens: int  # all the others: prompts and tool results
    turns: int
    # Only a custom advantage gets these.
    task: Mapping[str, Any] = field(default_factory=dict)
    messages: Sequence[dict[str, Any]] = ()
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # before their weights
    extra: Mapping[str, str] = field(default_factory=dict)
    replies: Sequence[Reply] = ()


# For each outcome a number, or an array with one for each sampled token.
Advantage = Callable[[Sequence[Outcome]], Sequence[float | np.ndarray]]


def grpo(outcomes: Sequence[Outcome], scale_by_std: bool = False) -> list[float]:
    """Each reward less the mean. Equal rewards give exactly zero, however their mean rounds."""
    rewards = [outcome.reward for outcome in outcomes]
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean = sum(rewards) / len(rewards)
    centred = [reward - mean for reward in rewards]
    scale = math.hypot(*centred) / math.sqrt(len(centred) - 1) + STD_EPSILON if scale_by_std else 1
    return [value / scale for value in centred]


def max_rl(outcomes: Sequence[Outcome]) -> list[float]:
    """`grpo` over the mean reward, so that a rare success counts for more."""
    mean = _mean_reward(outcomes, 'algo.type = "max_rl"')
    return [value / mean if mean else 0.0 for value in grpo(outcomes)]


def opd(outcomes: Sequence[Outcome], reward_weight: float) -> list[float]:
    """What the rewards add to distillation. The teacher's part is a KL term, which the trainer computes."""
    return [reward_weight * value for value in grpo(outcomes)] if reward_weight else [0.0] * len(outcomes)


def built_in(config: AlgoConfig) -> Advantage:
    if config.distils:
        return partial(opd, reward_weight=config.reward_weight or 0.0)
    return {"grpo": lambda outcomes: grpo(outcomes, bool(config.scale_by_std)), "max_rl": max_rl}[config.type]


def group_advantages(
    advantage: Advantage, outcomes: Sequence[Outcome], config: AlgoConfig
) -> Sequence[float | np.ndarray]:
    """An advantage, taken after the length penalty."""
    if not outcomes:
        return []
    return advantage(_penalize_length(outcomes, config.length_penalty) if config.length_penalty else outcomes)


def _penalize_length(outcomes: Sequence[Outcome], config: LengthPenaltyConfig) -> list[Outcome]:
    """The penalty grows with the mean reward, so a task is only made shorter once it is being solved."""
    mean = _mean_reward(outcomes, "algo.length_penalty")
    terms = [
        (config.num_output_tokens_weight, [outcome.output_tokens for outcome in outcomes]),
        (config.num_input_tokens_weight, [outcome.input_tokens for outcome in outcomes]),
        (config.num_turns_weight, [outcome.turns for outcome in outcomes]),
    ]
    rewards = [outcome.reward for outcome in outcomes]
    for weight, counts in terms:
        if largest := max(counts):
            rewards = [reward - weight * mean * count / largest for reward, count in zip(rewards, counts, strict=True)]
    return [replace(outcome, reward=reward) for outcome, reward in zip(outcomes, rewards, strict=True)]


def _mean_reward(outcomes: Sequence[Outcome], setting: str) -> float:
    """For use as a scale. Rewards that cancel have the mean 0, not their rounding error."""
    rewards = [outcome.reward for outcome in outcomes]
    mean = math.fsum(rewards) / len(rewards)
    if abs(mean) <= 1e-12 * max(map(abs, rewards)):
        return 0.0
    if mean < 0:
        raise UserError(
            f"A group's mean reward is {mean:g}, and a negative one would flip the sign of `{setting}`. "
            "Shift the rewards so that none is below 0, or do without that setting."
        )
    return mean
