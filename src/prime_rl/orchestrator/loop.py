"""The orchestrator's loop: serve weights, collect episodes, send a batch."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.monitors.metrics import REWARD
from prime_rl.orchestrator.batching import Batcher
from prime_rl.orchestrator.collecting import Collector
from prime_rl.orchestrator.continuous import ContinuousCollector
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.orchestrator.environments.workers import Workers
from prime_rl.orchestrator.evals import Evals
from prime_rl.orchestrator.groups import Group, describe_drops
from prime_rl.orchestrator.metrics import mask_metrics, rollout_metrics
from prime_rl.orchestrator.playing import play_episode, score_group
from prime_rl.orchestrator.process import run_to_the_end, tune
from prime_rl.orchestrator.prompts import digests_of, load_tasks
from prime_rl.orchestrator.samples import samples
from prime_rl.orchestrator.servers.compatibility import check_server
from prime_rl.orchestrator.servers.pool import ServerPool
from prime_rl.orchestrator.teaching import served_teachers, teach
from prime_rl.orchestrator.transcribing import Transcriber
from prime_rl.rollouts.batch import Batch, write_batch
from prime_rl.run.evals import overdue_evals
from prime_rl.run.reports import groups_taken, read_report, write_report
from prime_rl.run.run import Run

logger = logging.getLogger(__name__)


def orchestrate(config: OrchestratorConfig, run: Run, keep_all_groups: bool = False) -> None:
    """Write the run's batches, and keep its servers' weights current. Call it on the main thread.

    `keep_all_groups` is for a loss that also learns from groups whose advantages are all zero.
    """
    if not run.servers:
        raise UserError("There is no server. Add `[inference]`, or set `orchestrator.client.base_url`.")
    tune()  # before the workers are forked
    orchestrator = _Orchestrator(config, run, keep_all_groups)
    run_to_the_end(orchestrator.train())


def evaluate_only(config: OrchestratorConfig, run: Run, versions: Sequence[int], *, only_due: bool = False) -> None:
    """Score each of these policy versions as it is broadcast, and make no batches. Call it on the main thread.

    With `only_due`, each source keeps to its own interval.
    """
    tune()
    orchestrator = _Orchestrator(config, run, trains=False)
    run_to_the_end(orchestrator.main(partial(orchestrator.evaluate_each, versions, only_due)))


class _Orchestrator:
    def __init__(
        self, config: OrchestratorConfig, run: Run, keep_all_groups: bool = False, trains: bool = True
    ) -> None:
        self.config = config = config.with_eval_limit()
        self.run, self.keep_all_groups, self.trains = run, keep_all_groups, trains
        self.renderer = Renderer(config.renderer, run.model)
        self.workers = Workers(config, self.renderer, run)  # first, since they are forked without the user's code
        self.tasks = load_tasks(config, run, self.renderer, trains=trains)
        self.stream = self.tasks.stream
        self.stream.note(groups_taken(run.folder, run.start_step, required=self.stream.has_pools))
        self.transcriber = Transcriber(config.transcripts, run.folder)
        self.evals = Evals(config, run, self.tasks.scored, self.renderer.tokenizer, self.transcriber)

    async def train(self) -> None:
        timeout_s = self.config.client.timeout_s
        async with served_teachers(self.tasks.trained, self.renderer.tokenizer, self.run, timeout_s) as self.teachers:
            await self.main(self.steps)

    async def main(self, work: Callable[[], Awaitable[None]]) -> None:
        check = partial(check_server, config=self.config, token_count=len(self.renderer.tokenizer), trains=self.trains)
        self.pool = ServerPool(self.config.client, self.run, check)
        self.play = partial(play_episode, self.workers.play, self.pool, self.renderer.stop_token_ids)
        self.score = partial(score_group, self.workers)
        self.collector = self.make_collector()
        async with asyncio.TaskGroup() as background, self.workers.running(self.tasks.sources):
            watch = background.create_task(self.pool.keep_watch())
            try:
                await work()
            finally:
                await self.collector.close()
                watch.cancel()

    def make_collector(self) -> Collector:
        config, score = self.config, self.score_for_training
        if not config.concurrency.is_continuous:
            return Collector(config, self.play, self.stream, config.concurrency.spare_groups, score)
        steps = self.run.max_steps - self.run.start_step
        return ContinuousCollector(config, self.play, self.stream, lambda: self.pool.version or 0, steps, score)

    async def steps(self) -> None:
        """Step N is collected under version N - 1 - lag, whatever the trainer's pace, so that a run can be repeated.

        In the continuous mode, the rollouts of later steps go on through every line of this.
        """
        config, run = self.config, self.run
        for overtaken in overdue_evals(run.folder, config.eval, run.start_step, run.max_steps):
            await self.evaluate(overtaken)
        version = run.start_step - 1
        for step in range(run.start_step + 1, run.max_steps + 1):
            newest = min(step - 1, run.last_version)  # the weights that will train on this batch
            version = max(run.start_step, newest - config.lag)
            await self.pool.serve(version)
            await asyncio.to_thread(write_batch, run.folder.batch(step), await self.collect(step, newest))
            await self.evaluate(version)  # while the trainer works
            if step == self.evals.last_step:
                break
        await self.collector.close()
        for remaining in range(version + 1, min(run.last_version, self.evals.last_step) + 1):
            await self.evaluate(remaining)

    async def collect(self, step: int, newest: int) -> Batch:
        started, batcher = (
            time.perf_counter(),
            Batcher(self.config, step, self.keep_all_groups, self.first_reward(step)),
        )
        with self.transcriber.step(step, self.collector, batcher):
            groups = await self.collector.play_rounds(batcher.wanted, newest - self.config.max_off_policy_steps)
        if batcher.early_finish:
            write_atomically(self.run.folder.early_finish(step), batcher.early_finish.encode())
            self.evals.last_step = step
        # The report goes before the batch: any step that the trainer has done, and may have saved, then has one.
        await self.report(step, groups, batcher, newest, time.perf_counter() - started)
        # A resumed run goes on at the oldest group that no step has taken.
        position = next((group.position for group in self.collector.under_way), self.stream.position)
        return Batch(step, batcher.rollouts(groups), position)

    def first_reward(self, step: int) -> float:
        """The mean of step 1, or infinity where no training since then can have raised it."""
        with suppress(UserError):  # a resume has warned of the lost report
            if step > 1 and not self.run.solo and (report := read_report(self.run.folder, 1, "orchestrator")):
                return report.metrics.get(REWARD, math.inf)
        return math.inf

    async def score_for_training(self, group: Group) -> None:
        await self.score(group)
        await teach(self.teachers, group)

    async def evaluate(self, version: int) -> None:
        await self.pool.serve(version)
        if self.evals.is_due(version):
            await self.evals.evaluate(version, self.play, self.score, self.collector.slots, only_due=True)
            if not self.config.concurrency.is_continuous:  # there, training's own requests are among them
                await self.pool.take_metrics()  # so that the next step's don't cover this eval's requests

    async def evaluate_each(self, versions: Sequence[int], only_due: bool) -> None:
        for version in versions:
            await self.pool.serve(version)
            await self.evals.evaluate(version, self.play, self.score, only_due=only_due)

    async def report(self, step: int, groups: list[Group], batcher: Batcher, newest: int, duration_s: float) -> None:
        taken = [self.stream.record(group) for group in groups]
        self.stream.note(taken)
        metrics, histogram = mask_metrics(groups)
        metrics |= rollout_metrics(groups, newest, batcher.has_signal) | self.stream.pool_metrics()
        metrics |= {"time/collect": duration_s, **self.collector.metrics(), **await self.pool.take_metrics()}
        shown = samples(groups, self.renderer.tokenizer)
        prompts = [digest for group in groups if group.episodes for digest in digests_of(group.task)]
        write_report(self.run.folder, step, "orchestrator", metrics, histogram, shown, taken, prompts=prompts)
        for line in describe_drops(groups):
            logger.warning("Step %d: %s", step, line)
        count, reward = metrics["train/rollouts"], metrics.get(REWARD)
        earned = "" if reward is None else f", reward {reward:.3f}"
        logger.info("Step %d: %d rollouts in %.2f s%s", step, count, duration_s, earned)
