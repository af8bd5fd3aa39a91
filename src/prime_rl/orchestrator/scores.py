"""The scores of an eval: avg@k and pass@k, each with its standard error.

Rollouts of one prompt are not independent. So each prompt gives one value, and the error is that of the mean of those.
A rollout that was dropped, for whatever reason, has failed: it never passes, and its reward is 0, or the lowest that
its source got in the eval if that is lower.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from prime_rl.orchestrator.groups import Group, kept_episodes
from prime_rl.orchestrator.metrics import drop_counts, reward_function_metrics
from prime_rl.rollouts.turns import Episode
from prime_rl.run.evals import metric_prefix

ROUNDING = 1e-9  # weights that add up to the threshold on paper may fall just short of it in floats


def pass_at_k(rollouts: int, passes: int, k: int) -> float:
    """The chance that k of these rollouts, drawn without replacement, hold a pass. As an estimate, it has no bias."""
    return 1 - math.comb(rollouts - passes, k) / math.comb(rollouts, k)


def standard_error(values: Sequence[float]) -> float:
    """The standard error of their mean. One value has none."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def eval_metrics(groups: Sequence[Group], pass_threshold: float, *, all_sources: bool = True) -> dict[str, float]:
    """The scores of each source under each sampling, and with `all_sources` those of the sources together."""
    metrics: dict[str, float] = {}
    for sampling in dict.fromkeys(group.source.sampling_name for group in groups):
        prefix, sampled = metric_prefix(sampling), [g for g in groups if g.source.sampling_name == sampling]
        together: list[Group] = []
        for source in dict.fromkeys(group.source.name for group in sampled):
            own, name = [group for group in sampled if group.source.name == source], f"{prefix}/{source}"
            together += (scored := _with_failures_scored(own))
            metrics |= _fractions(own, name) | _reward(scored, name) | _at_k(own, scored, name, pass_threshold)
        metrics |= reward_function_metrics(together, prefix) | drop_counts(sampled, prefix)
        if all_sources:
            metrics |= _fractions(sampled, prefix) | _reward(together, prefix)
    return metrics


def _with_failures_scored(groups: Sequence[Group]) -> list[Group]:
    """One source's groups, with an episode of the lowest score in the place of each dropped rollout."""
    lowest = defaultdict[str, float](float)
    for episode in kept_episodes(groups):
        for name, reward in episode.rewards.items():
            lowest[name] = min(lowest[name], reward or 0.0)
    failure = Episode(rewards={**lowest}, reward=min([0.0, *(reward for group in groups for reward in group.rewards)]))
    return [replace(group, episodes=[*group.kept, *[failure] * len(group.drops)]) for group in groups]


def _fractions(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    episodes, drops = kept_episodes(groups), sum(len(group.drops) for group in groups)
    metrics = {f"{prefix}/prompts": len(groups), f"{prefix}/dropped_fraction": drops / (len(episodes) + drops)}
    if episodes:
        metrics[f"{prefix}/truncated_fraction"] = fmean(episode.truncated for episode in episodes)
    return metrics


def _reward(scored: Sequence[Group], prefix: str) -> dict[str, float]:
    means = _group_means(scored)
    return {f"{prefix}/reward/mean": fmean(means), f"{prefix}/reward/stderr": standard_error(means)}


def _at_k(groups: Sequence[Group], scored: Sequence[Group], prefix: str, pass_threshold: float) -> dict[str, float]:
    size = groups[0].size
    rollouts = [max(size, len(group.episodes)) for group in scored]  # one for each agent
    passes = [sum(reward >= pass_threshold - ROUNDING for reward in group.rewards) for group in groups]
    by_prompt = {f"avg@{size}": _group_means(scored)}
    for k in (*(2**power for power in range(size.bit_length())), size):
        by_prompt[f"pass@{k}"] = [pass_at_k(count, passed, k) for count, passed in zip(rollouts, passes, strict=True)]
    metrics: dict[str, float] = {}
    for name, values in by_prompt.items():
        metrics |= {f"{prefix}/{name}": fmean(values), f"{prefix}/{name}/stderr": standard_error(values)}
    return metrics


def _group_means(scored: Sequence[Group]) -> list[float]:
    return [fmean(group.rewards) for group in scored]
