"""The scores of an eval: avg@k and pass@k, each with its standard error.

Rollouts of one prompt are not independent. So each prompt gives one value, and the error is that of the mean of those.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from prime_rl.orchestrator.groups import Group, episodes_of, rewards_of
from prime_rl.orchestrator.metrics import reward_metrics
from prime_rl.run.evals import metric_prefix

ROUNDING = 1e-9  # weights that add up to the threshold on paper may fall just short of it in floats


def pass_at_k(rollouts: int, passes: int, k: int) -> float:
    """The chance that k of these rollouts, drawn without replacement, hold a pass. As an estimate, it has no bias."""
    return 1 - math.comb(rollouts - passes, k) / math.comb(rollouts, k)


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. One value has none."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def eval_metrics(groups: Sequence[Group], pass_threshold: float) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for sampling in dict.fromkeys(group.source.sampling_name for group in groups):
        prefix, sampled = metric_prefix(sampling), [g for g in groups if g.source.sampling_name == sampling]
        metrics |= reward_metrics(sampled, prefix, f"{prefix}/reward/mean") | _reward(sampled, prefix)
        for source in dict.fromkeys(group.source.name for group in sampled):
            own, name = [group for group in sampled if group.source.name == source], f"{prefix}/{source}"
            metrics |= _reward(own, name) | _at_k(own, name, pass_threshold)
    return metrics


def _reward(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    episodes, drops = episodes_of(groups), sum(len(group.drops) for group in groups)
    metrics: dict[str, float] = {
        f"{prefix}/prompts": len(groups),
        f"{prefix}/dropped_fraction": drops / max(1, len(episodes) + drops),
    }
    if means := _mean_rewards(groups):
        metrics |= {f"{prefix}/reward/mean": fmean(means), f"{prefix}/reward/stderr": standard_error(means)}
        metrics[f"{prefix}/truncated_fraction"] = fmean(episode.truncated for episode in episodes)
    return metrics


def _at_k(groups: Sequence[Group], prefix: str, pass_threshold: float) -> dict[str, float]:
    """Of one source. A dropped rollout counts as a failure in pass@k, so that drops can never raise it."""
    size = groups[0].source.group_size
    rollouts = [max(size, len(group.episodes) + len(group.drops)) for group in groups]  # one for each agent
    passes = [sum(reward >= pass_threshold - ROUNDING for reward in rewards_of(group.episodes)) for group in groups]
    by_prompt = {f"avg@{size}": _mean_rewards(groups)}
    for k in (*(2**power for power in range(size.bit_length())), size):
        by_prompt[f"pass@{k}"] = [pass_at_k(count, passed, k) for count, passed in zip(rollouts, passes, strict=True)]
    metrics: dict[str, float] = {}
    for name, values in by_prompt.items():
        if values:
            metrics |= {f"{prefix}/{name}": fmean(values), f"{prefix}/{name}/stderr": standard_error(values)}
    return metrics


def _mean_rewards(groups: Sequence[Group]) -> list[float]:
    """A dropped rollout has no reward to count. Its prompt keeps its full weight as long as one rollout is left."""
    return [fmean(rewards_of(group.episodes)) for group in groups if group.episodes]
