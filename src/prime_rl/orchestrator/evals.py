"""Scoring held-out tasks on the weights of one step: avg@k and pass@k, each with its standard error.

Rollouts of one prompt are not independent. So each prompt gives one value, and the error is that of the mean of those.
A rollout that was dropped, for whatever reason, has failed: it never passes, and its reward is 0, or the lowest that
its source got in the eval if that is lower.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from prime_rl.configs.orchestrator import EvalConfig, OrchestratorConfig
from prime_rl.orchestrator.groups import Group, Source, describe_drops, kept_episodes, total_size
from prime_rl.orchestrator.metrics import drop_counts, reward_function_metrics, samples
from prime_rl.orchestrator.schedulers import RepeatableScheduler, RunGroup
from prime_rl.orchestrator.task_stream import derive_seed
from prime_rl.orchestrator.transcripts import Transcriber
from prime_rl.rollouts.episodes import Episode
from prime_rl.run.reports import EvalScores, metric_prefix, write_report
from prime_rl.run.run import Run

logger = logging.getLogger(__name__)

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


class Evaluator:
    """Samples each eval's groups, and writes its report and transcripts."""

    def __init__(
        self,
        config: OrchestratorConfig,
        run: Run,
        tasks: Sequence[tuple[Source, Sequence[Any]]],
        tokenizer: Any,
        transcriber: Transcriber,
    ) -> None:
        self._config, self._run, self._tokenizer, self._transcriber = config, run, tokenizer, transcriber
        self._settings = config.eval or EvalConfig()
        self.last_step = run.max_steps  # every source is due then
        # Every eval has the same seeds, so that two of them differ by their weights alone.
        self._seeded = [
            (sampled, task, derive_seed(run.seed, "eval", source.name, index))
            for source, its_tasks in tasks
            for sampled in _under_each_sampling(source, self._settings)
            for index, task in enumerate(its_tasks)
        ]

    def is_due(self, version: int) -> bool:
        due = self._config.eval is not None and self._config.eval.due(version, self.last_step)
        return due and not self._run.folder.report(version, "eval").exists()

    async def evaluate(self, version: int, run_group: RunGroup, *, only_due: bool) -> None:
        """Score `version`, which the servers must hold meanwhile. With `only_due`, each source keeps its interval."""
        started = time.perf_counter()
        groups = [Group(*seeded, {"eval": number}, in_eval=True) for number, seeded in enumerate(self._seeded)]
        if only_due:
            groups = [group for group in groups if self._settings.due(version, self.last_step, group.source.name)]
        scheduler = RepeatableScheduler(self._config, run_group, iter(groups))
        try:
            with self._transcriber.recording(version, scheduler, is_eval=True):
                await scheduler.take(total_size(groups))
        finally:
            await scheduler.close()
        for line in describe_drops(groups):
            logger.warning("Eval of step %d: %s", version, line)
        metrics = eval_metrics(groups, self._settings.pass_threshold, all_sources=len(groups) == len(self._seeded))
        metrics["time/eval"] = time.perf_counter() - started
        shown = samples(groups, self._tokenizer)
        write_report(self._run.folder, version, "eval", metrics, samples=shown, scores=task_scores(groups))


def _under_each_sampling(source: Source, config: EvalConfig) -> Iterator[Source]:
    yield source
    for name in config.samplings:
        sampling = config.further_sampling(name, source.sampling)
        group_size = source.group_size if sampling.temperature else 1  # greedy replies would all be the same
        yield replace(source, sampling=sampling, sampling_name=name, group_size=group_size)


def task_scores(groups: Sequence[Group]) -> list[EvalScores]:
    """Each task's rewards, by its key. A task that is listed twice has a key for each time."""
    scores: dict[tuple[str, str], EvalScores] = {}
    times: Counter[tuple[str, str, str]] = Counter()
    for group in groups:
        source, sampling, key = group.source.name, group.source.sampling_name, group.task.key
        own = scores.setdefault((source, sampling), EvalScores(source, sampling, rewards={}, failed={}))
        earlier = times[source, sampling, key]
        times[source, sampling, key] += 1
        key = f"{key}#{earlier}" if earlier else key
        if group.kept:
            own.rewards[key] = group.rewards
        if group.drops and own.failed is not None:
            own.failed[key] = len(group.drops)
    return list(scores.values())
