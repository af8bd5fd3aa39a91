"""What a step's report holds: the metrics of its episodes, trained on or not, and a few of them to read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, get_args

import numpy as np

from prime_rl.masks import SamplingMasks
from prime_rl.masks.layout import MAX_NARROW_IDS
from prime_rl.models.tokenizer import TokenTexts
from prime_rl.orchestrator.batching import has_signal
from prime_rl.orchestrator.groups import Group, kept_episodes
from prime_rl.orchestrator.task_stream import prompt_of
from prime_rl.rollouts.episodes import DropReason
from prime_rl.run.metrics import REWARD
from prime_rl.run.reports import Sample, SampleToken


def rollout_metrics(groups: Sequence[Group], newest_version: int) -> dict[str, float]:
    episodes = kept_episodes(groups)
    staleness = [newest_version - episode.policy_version for episode in episodes]
    return {
        **_mean_rewards(groups),
        **reward_function_metrics(groups, "train"),
        **drop_counts(groups, "train"),
        "train/rollouts": len(episodes),
        "train/no_signal_fraction": fmean(not has_signal(group) for group in groups if group.kept),
        "train/completion_tokens/mean": fmean(episode.output_tokens for episode in episodes),
        "train/turns/mean": fmean(len(episode.turns) for episode in episodes),
        "train/truncated_fraction": fmean(episode.truncated for episode in episodes),
        "train/malformed_tool_calls": sum(episode.malformed_tool_calls for episode in episodes),
        "train/staleness/mean": fmean(staleness),
        "train/staleness/max": max(staleness),
        "time/model_call": fmean(turn.duration_s for episode in episodes for turn in episode.turns),
    }


def _mean_rewards(groups: Sequence[Group]) -> dict[str, float]:
    rewards = defaultdict[str, list[float]](list)
    for group in groups:
        for name in (REWARD, f"train/{group.source.name}/reward/mean"):
            rewards[name] += group.rewards
    return {name: fmean(values) for name, values in rewards.items() if values}


def drop_counts(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    drops = Counter(drop.reason for group in groups for drop in group.drops)
    return {f"{prefix}/dropped/{reason}": drops[reason] for reason in get_args(DropReason)}


def reward_function_metrics(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    """Each reward before its weight, over the episodes that it applied to, and what reward functions logged."""
    rewards, logged = defaultdict(list), defaultdict(list)
    for group in groups:
        for name, value in group.metrics.items():
            logged[f"{prefix}/{group.source.name}/logged/{name}"].append(value)
        for episode in group.kept:
            for name, reward in episode.rewards.items():
                if reward is not None:
                    rewards[f"{prefix}/{group.source.name}/rewards/{name}"].append(reward)
    return {
        **{f"{name}/mean": fmean(values) for name, values in rewards.items()},
        **{f"{name}/std": float(np.std(values)) for name, values in rewards.items()},
        **{name: fmean(values) for name, values in logged.items()},
    }


def mask_metrics(groups: Sequence[Group]) -> tuple[dict[str, float], dict[int, int]]:
    """The masks' metrics, and the histogram of their sizes. Both are empty with replay off."""
    masks, at_bound = [], []
    for group in groups:
        sampling, completions = group.source.sampling, (t.completion for e in group.kept for t in e.turns)
        masks += (own := [completion.masks for completion in completions if completion.masks is not None])
        # With top-k alone, every mask is meant to reach the bound.
        if sampling.top_k_bound > 0 and (sampling.top_p < 1 or sampling.min_p > 0):
            at_bound += [part.counts >= sampling.top_k_bound for part in own]
    if not masks:
        return {}, {}
    tally = np.bincount(np.concatenate([part.counts for part in masks]))  # of masks by size, so that none are sorted
    sizes, total = tally.nonzero()[0], tally.sum()
    metrics = {
        "replay/mask_size/mean": sizes @ tally[sizes] / total,
        "replay/mask_size/p50": _percentile(tally, 50),
        "replay/mask_size/p99": _percentile(tally, 99),
        "replay/mask_size/max": sizes[-1],
        "replay/singleton_fraction": tally[1] / total,
        "replay/wide_fraction": tally[MAX_NARROW_IDS + 1 :].sum() / total,
        "replay/bytes_per_token": sum(len(part.to_bytes()) for part in masks) / total,
    }
    if at_bound:
        metrics["replay/top_k_bound_fraction"] = np.concatenate(at_bound).mean()
    by_power = np.bincount(np.ceil(np.log2(sizes)).astype(int), tally[sizes])
    return metrics, {2**power: int(count) for power, count in enumerate(by_power) if count}


def _percentile(tally: np.ndarray, percent: float) -> float:
    """`np.percentile` of values among which each `i` comes `tally[i]` times."""
    rank, fraction = divmod((tally.sum() - 1) * percent / 100, 1)
    below, above = tally.cumsum().searchsorted([rank, rank + 1], side="right")
    return below + (above - below) * fraction


SAMPLES = 4
SAMPLE_TOKENS = 256
SAMPLE_CANDIDATES = 12


def samples(groups: Sequence[Group], tokenizer: Any) -> list[Sample]:
    """The first episode of each of the first few groups."""
    shown = [group for group in groups if group.kept][:SAMPLES]
    texts = TokenTexts(tokenizer)
    return [_sample(group, tokenizer, texts) for group in shown]


def _sample(group: Group, tokenizer: Any, texts: TokenTexts) -> Sample:
    episode = group.kept[0]
    tokens: list[SampleToken] = []
    for turn in episode.turns:
        shown = turn.completion.token_ids[: SAMPLE_TOKENS - len(tokens)].tolist()
        tokens += _sample_tokens(shown, turn.completion.masks, texts)
    replies = (tokenizer.decode(turn.completion.token_ids, skip_special_tokens=True) for turn in episode.turns)
    return Sample(group.source.name, prompt_of(group.task), "\n".join(replies), episode.reward, tokens)


def _sample_tokens(ids: Sequence[int], masks: SamplingMasks | None, texts: TokenTexts) -> list[SampleToken]:
    if masks is None:
        return [SampleToken(texts[token]) for token in ids]
    tokens = []
    for row, token in enumerate(ids):
        mask = masks.row(row)
        candidates = [token, *mask[mask != token][: SAMPLE_CANDIDATES - 1].tolist()]
        tokens.append(SampleToken(texts[token], len(mask), [texts[candidate] for candidate in candidates]))
    return tokens
