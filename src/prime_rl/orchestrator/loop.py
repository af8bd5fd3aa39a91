"""The orchestrator's loop: update the servers' weights, sample and score groups, and write a batch."""

import asyncio
import logging
import math
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now, write_atomically
from prime_rl.models.folder import max_positions
from prime_rl.orchestrator.batching import Batcher, add_advantages, batch_rollouts
from prime_rl.orchestrator.client.client import InferenceClient, Requirements, Weights
from prime_rl.orchestrator.evals import Evaluator
from prime_rl.orchestrator.groups import Group, describe_drops
from prime_rl.orchestrator.hints import add_hints
from prime_rl.orchestrator.metrics import mask_metrics, rollout_metrics, samples
from prime_rl.orchestrator.process import run_to_the_end, tune, wait_until
from prime_rl.orchestrator.runner import GroupRunner, served_teachers
from prime_rl.orchestrator.schedulers import OnMemberEnd, make_scheduler
from prime_rl.orchestrator.sources import digests_of, load_tasks
from prime_rl.orchestrator.transcripts import Transcriber
from prime_rl.orchestrator.workers.pool import Workers
from prime_rl.orchestrator.workers.rendering import Renderer
from prime_rl.rollouts.batch import Batch, write_batch
from prime_rl.run.metrics import REWARD
from prime_rl.run.reports import groups_taken, overdue_evals, read_report, write_report
from prime_rl.run.run import Run

logger = logging.getLogger(__name__)


def orchestrate(config: OrchestratorConfig, run: Run, keep_all_groups: bool = False) -> None:
    """Write the run's batches, and keep its servers' weights current. Call it on the main thread.

    `keep_all_groups` is for a loss that also learns from groups whose advantages are all zero.
    """
    if not run.servers:
        raise UserError("There is no server. Add `[inference]`, or set `orchestrator.client.base_url`.")
    orchestrator = Orchestrator(config, run, keep_all_groups=keep_all_groups)
    run_to_the_end(orchestrator.connected(orchestrator.train_and_evaluate))


def evaluate_only(config: OrchestratorConfig, run: Run, versions: Sequence[int], *, only_due: bool = False) -> None:
    """Score each of these policy versions as it is broadcast, and make no batches. Call it on the main thread.

    With `only_due`, each source keeps to its own interval.
    """
    orchestrator = Orchestrator(config, run, trains=False)

    async def evaluate_each() -> None:
        for version in versions:
            await orchestrator.update_weights(version)
            await orchestrator.evaluator.evaluate(version, orchestrator.run_group, only_due=only_due)

    run_to_the_end(orchestrator.connected(evaluate_each))


async def published_weights(run: Run, version: int) -> Weights:
    """Wait for the trainer to publish this policy version. Version 0 is the starting weights."""
    if folder := run.folder.broadcast(version) if version else None:
        await wait_until(run, partial(exists_now, folder), f"the weights of step {version} from the trainer")
    return Weights(version, folder, Path(run.model.name), run.broadcast.timeout)


class Orchestrator:
    def __init__(
        self, config: OrchestratorConfig, run: Run, *, trains: bool = True, keep_all_groups: bool = False
    ) -> None:
        self.config, self.run, self.trains, self.keep_all_groups = config, run, trains, keep_all_groups
        tune()  # before the workers are forked
        self.renderer = Renderer(config.renderer, run.model)
        self.workers = Workers(config, self.renderer, run)  # first, since they are forked without the user's code
        self.tasks = load_tasks(config, run, self.renderer, trains=trains)
        self.stream, self.positions = self.tasks.stream, max_positions(Path(run.model.name)) or sys.maxsize
        for taken in groups_taken(run.folder, run.start_step, required=self.stream.has_curricula):
            self.stream.note(taken)
        self.scheduler = make_scheduler(config, self.run_group, self.stream, run.max_steps)
        self.transcriber = Transcriber(config.transcripts, run.folder)
        self.evaluator = Evaluator(config, run, self.tasks.evaluated, self.renderer.tokenizer, self.transcriber)

    async def train(self) -> None:
        """Write a batch for each step. In the continuous mode, later steps' groups go on running throughout."""
        config, run, scheduler = self.config, self.run, self.scheduler
        for step in range(run.start_step + 1, run.max_steps + 1):
            newest = min(step - 1, run.last_version)  # the policy version that trains on this batch
            version = max(run.start_step, newest - config.lag)  # fixed, so that the trainer's pace changes no result
            await self.update_weights(version)

            batcher = Batcher(config, step, self.first_reward(step))
            with self.transcriber.recording(step, scheduler):
                await scheduler.begin_step(step, version, newest - config.max_off_policy_steps)
                while episodes := batcher.wanted(scheduler.taken):
                    for group in await scheduler.take(episodes):  # each has been through `run_group`
                        add_advantages(group, self.keep_all_groups)

            await self.report(step, newest, batcher.early_finish)  # first, so that every trained step has a report
            batch = Batch(step, batch_rollouts(scheduler.taken), self.data_position())
            if run.takes_turns:
                await self.evaluate(version)
                await self.client.sleep()
            await asyncio.to_thread(write_batch, run.folder.batch(step), batch)
            if not run.takes_turns:
                await self.evaluate(version)  # while the trainer works
            if batcher.early_finish:
                break

    async def run_group(self, group: Group, on_member_end: OnMemberEnd) -> None:
        """Sample and score one task. The scheduler runs many of these at once."""
        await self.runner.sample(group, on_member_end)
        await self.runner.score(group)
        await self.runner.add_teacher_logprobs(group)
        if group.source.algo.type == "opsd":
            add_hints(group, self.renderer.chat, self.positions)

    async def update_weights(self, version: int) -> None:
        """Have every server load this policy version, once the trainer has published it."""
        if version != self.client.version:
            weights = await published_weights(self.run, version)
            await self.client.update_weights(replace(weights, keep_cache=self.config.concurrency.keeps_kv_cache))
        if self.trains and (reason := self.client.no_deltas) and not self.run.folder.no_deltas.exists():
            logger.info("Asking the trainer for whole weights, since a server takes no deltas: %s.", reason)
            write_atomically(self.run.folder.no_deltas, reason.encode())

    async def evaluate(self, version: int) -> None:
        """Move the servers to this policy version, and score it if an eval is due."""
        await self.update_weights(version)
        if self.evaluator.is_due(version):
            await self.evaluator.evaluate(version, self.run_group, only_due=True)
            if not self.config.concurrency.is_continuous:  # there, training's own requests are among them
                await self.client.take_metrics()  # so that the next step's don't cover this eval's requests

    async def train_and_evaluate(self) -> None:
        """Train, after the evals that an earlier launch left undone, and before those of the last versions."""
        run = self.run
        for version in overdue_evals(run.folder, self.config.eval, run.start_step, run.max_steps, run.keep_broadcasts):
            await self.evaluate(version)
        await self.train()
        await self.scheduler.close()
        served = max(run.start_step, self.client.version or 0)
        served += run.takes_turns and run.start_step < run.max_steps  # that one had its eval before the servers slept
        for version in range(served, min(run.last_version, self.evaluator.last_step) + 1):
            await self.evaluate(version)

    async def connected(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do the work with the teachers connected, the workers running and the servers watched."""
        config, run, tokenizer = self.config, self.run, self.renderer.tokenizer
        needs = Requirements(config.samplings(), len(tokenizer), stream=config.client.stream, trains=self.trains)
        async with (
            served_teachers(self.tasks.trained, tokenizer, run, config.client.timeout_s) as teachers,
            asyncio.TaskGroup() as background,
            self.workers.running(self.tasks.sources),
        ):
            self.client = InferenceClient(run.servers, config.client, run.id, needs, partial(wait_until, run))
            self.runner = GroupRunner(
                self.client,
                self.workers,
                self.renderer,
                teachers,
                config.concurrency.max_inflight,
                run.takes_dense_mass,
            )
            watch = background.create_task(self.client.keep_watch())
            try:
                await work()
            finally:
                await self.scheduler.close()
                watch.cancel()

    def data_position(self) -> dict[str, int]:
        """Where a resumed run goes on: at the oldest group that no step has taken."""
        return next((group.position for group in self.scheduler.running), self.stream.position)

    def first_reward(self, step: int) -> float:
        """The mean reward of step 1, or infinity where no training since then can have raised it."""
        with suppress(UserError):  # a resume has warned of the lost report
            if step > 1 and not self.run.solo and (report := read_report(self.run.folder, 1, "orchestrator")):
                return report.metrics.get(REWARD, math.inf)
        return math.inf

    async def report(self, step: int, newest: int, early_finish: str) -> None:
        """Write the step's report, log it, and tell the task stream which groups were taken."""
        folder, groups, scheduling = self.run.folder, self.scheduler.taken, self.scheduler.metrics()
        if early_finish:
            write_atomically(folder.early_finish(step), early_finish.encode())
            self.evaluator.last_step = step
        self.stream.note(taken := [self.stream.record(group) for group in groups])
        metrics, histogram = mask_metrics(groups)
        metrics |= rollout_metrics(groups, newest) | self.stream.metrics() | scheduling
        metrics |= await self.client.take_metrics()
        shown = samples(groups, self.renderer.tokenizer)
        prompts = [digest for group in groups if group.kept for digest in digests_of(group.task)]
        write_report(folder, step, "orchestrator", metrics, histogram, shown, taken, prompts=prompts)
        for line in describe_drops(groups):
            logger.warning("Step %d: %s", step, line)
        earned = f", reward {metrics[REWARD]:.3f}" if REWARD in metrics else ""
        logger.info(
            "Step %d: %d rollouts in %.2f s%s", step, metrics["train/rollouts"], metrics["time/collect"], earned
        )
