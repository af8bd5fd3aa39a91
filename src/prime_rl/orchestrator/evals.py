"""Scoring held-out tasks on the weights of one step."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from prime_rl.configs.evals import EvalConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.orchestrator.environments.tasks import derive_seed
from prime_rl.orchestrator.groups import Group, Source, describe_drops, total_size
from prime_rl.orchestrator.samples import samples
from prime_rl.orchestrator.schedulers import RepeatableScheduler, RunGroup
from prime_rl.orchestrator.scores import eval_metrics
from prime_rl.orchestrator.transcribing import Transcriber
from prime_rl.run.reports import EvalScores, write_report
from prime_rl.run.run import Run

logger = logging.getLogger(__name__)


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
