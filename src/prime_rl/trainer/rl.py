"""The RL trainer's loop."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.custom.loss import try_centering
from prime_rl.errors import UserError
from prime_rl.files.atomic import set_aside
from prime_rl.files.polling import exists_now
from prime_rl.models.teacher import check_teacher
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.rollouts.share import Share, read_share
from prime_rl.run.checkpoints import keep_checkpoint
from prime_rl.run.reports import write_report
from prime_rl.run.run import Run
from prime_rl.run.waiting import wait_until
from prime_rl.trainer.checkpoint import load_checkpoint, save_checkpoint
from prime_rl.trainer.checks import check_batch
from prime_rl.trainer.export import save_model
from prime_rl.trainer.frozen import FrozenModels, local_teachers
from prime_rl.trainer.gradient import forward_backward
from prime_rl.trainer.metrics import performance
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.policy import Policy
from prime_rl.trainer.ranks import Ranks, join_ranks
from prime_rl.trainer.sink import WeightSink
from prime_rl.trainer.sources import batch_source
from prime_rl.trainer.stopping import Stopped, StopRequest, deferring_signals
from prime_rl.transport.weights import WeightSender

logger = logging.getLogger(__name__)

Algos = Mapping[str, AlgoConfig]


def train(
    config: TrainerConfig, run: Run, send_weights: WeightSender | None = None, algos: Algos | None = None
) -> None:
    """Train to `run.max_steps`. A signal or a `UserError` ends it early, with a checkpoint of the last whole step.

    `algos` has the algorithm of each source, by the source's name. Without it, no source has a teacher.
    """
    torch.manual_seed(run.seed)
    with join_ranks(run.wait_timeout_s) as ranks:
        tokenizer = load_tokenizer(run.model)
        trainer = Trainer(config, run, ranks, send_weights, algos)
        with deferring_signals(ranks, run.folder.stop_request) as stop:
            try:
                if run.start_step:
                    trainer.resume(stop)
                for step in range(run.start_step + 1, run.max_steps + 1):
                    trainer.take_step(step, stop)
                    trainer.checkpoint_if_due()
            except (Stopped, UserError):
                trainer.checkpoint_if_possible()
                raise
            trainer.checkpoint()
            if ranks.first:
                set_aside([run.folder.weights])  # of a finished run that has been taken further
            save_model(trainer.policy, tokenizer, run.folder.weights)


class Trainer:
    def __init__(
        self,
        config: TrainerConfig,
        run: Run,
        ranks: Ranks,
        send_weights: WeightSender | None = None,
        algos: Algos | None = None,
    ) -> None:
        self.config, self.run, self.ranks, algos = config, run, ranks, algos or {}
        try_centering(config.loss)
        for name in dict.fromkeys(local_teachers(algos).values()):
            check_teacher(name, run.model, run.seq_len)
        self.batches, self.sink = batch_source(config, run), WeightSink(run, ranks, send_weights)
        self.policy = policy = Policy(run.model, config, run.seq_len, ranks, config.model.lora, config.model.compile)
        self.frozen = FrozenModels.load(run.model, config.loss, algos, policy.vocab_size, run.seq_len, ranks, policy)
        self.optimizer = Optimizer(self.policy, config, run.max_steps)
        self.done = self.checkpointed = run.start_step
        self.data_position = run.data_position
        self.checkpointed_at = time.monotonic()

    @property
    def alone(self) -> bool:
        return self.run.solo or self.config.batches_from is not None

    @property
    def send_weights(self) -> WeightSender | None:
        return self.sink.sender

    @send_weights.setter
    def send_weights(self, sender: WeightSender | None) -> None:
        self.sink.sender = sender

    def resume(self, stop: StopRequest) -> None:
        self.data_position = load_checkpoint(self.optimizer, self.run.folder.checkpoint(self.done))
        self._publish(stop)

    def take_step(self, step: int, stop: StopRequest) -> None:
        started = time.perf_counter()
        batch = self._receive(step, stop)
        received = time.perf_counter()
        metrics = forward_backward(self.policy, batch, self.config, after_pass=stop.check, frozen=self.frozen)
        computed = time.perf_counter()
        metrics |= self.optimizer.step(step, metrics["loss/mean"])
        self.done, self.data_position = step, batch.data_position
        updated = time.perf_counter()
        try:
            self._publish(stop)
        finally:  # the step will be checkpointed even if that failed, so it needs its report
            finished = time.perf_counter()
            metrics["time/wait_for_batch"] = received - started
            metrics["time/forward_backward"] = computed - received
            metrics["time/broadcast_weights"] = finished - updated
            tokens = sum(outline.tokens for outline in batch.whole)
            self._report_and_prune(step, metrics | performance(tokens, finished - started, self.ranks.device))

    def checkpoint_if_due(self) -> None:
        if (ckpt := self.run.ckpt) is None:
            return
        if self.done == self.run.max_steps or (ckpt.interval and self.done % ckpt.interval == 0):
            self._save(timed=False)
        elif self.ranks.max(int(time.monotonic() - self.checkpointed_at >= ckpt.interval_s)):  # each has its own clock
            self._save(timed=True)

    def checkpoint(self) -> None:
        """See to it that the last whole step has a checkpoint, and not one that timed ones will replace."""
        if self.run.ckpt and self.checkpointed < self.done:
            self._save(timed=False)
        elif self.run.ckpt and self.ranks.first:
            keep_checkpoint(self.run.folder.checkpoint(self.done))

    def checkpoint_if_possible(self) -> None:
        try:
            self.checkpoint()
        except UserError as error:  # it must not hide why the run stopped
            logger.error("%s", error)

    def _save(self, *, timed: bool) -> None:
        self.checkpointed = self.done  # a save that fails is not tried again on the way out
        save_checkpoint(self.optimizer, self.run, self.done, self.data_position, timed=timed)
        self.checkpointed_at = time.monotonic()
        logger.info("Saved the checkpoint of step %d.", self.done)

    def _publish(self, stop: StopRequest) -> None:
        self.sink.publish(self.policy, self.done, partial(self._wait, stop))

    def _wait(self, stop: StopRequest, path: Path, what: str) -> bool:
        run = self.run
        wait_until(lambda: bool(stop.signal) or exists_now(path), run.folder, "trainer", what, run.wait_timeout_s)
        return not stop.signal

    def _receive(self, step: int, stop: StopRequest) -> Share:
        with self.ranks.together():
            path = self.batches.locate(step, partial(self._wait, stop))
        stop.check()
        with self.ranks.together():
            batch = read_share(path, self.ranks.rank, self.ranks.world_size)
            if batch.step != step:
                raise UserError(f"{path} holds the batch of step {batch.step}.")
            check_batch(batch, self.policy.vocab_size, self.run.seq_len)
        return batch

    def _report_and_prune(self, step: int, metrics: dict[str, float]) -> None:
        with self.ranks.together():
            if self.ranks.first:
                write_report(self.run.folder, step, "trainer", metrics)
                self.sink.release(step)
                self.batches.release(step)
