"""The RL trainer's loop."""

import logging
import time
from collections.abc import Mapping
from functools import partial

import torch

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.custom.loss import try_centering
from prime_rl.errors import UserError
from prime_rl.models.teacher import check_teacher
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.rollouts.share import Share, read_share
from prime_rl.run.reports import write_report
from prime_rl.run.run import Run
from prime_rl.trainer.checks import check_batch
from prime_rl.trainer.frozen import FrozenModels, local_teachers
from prime_rl.trainer.gradient import forward_backward
from prime_rl.trainer.loop import TrainingLoop
from prime_rl.trainer.metrics import performance
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.policy import Policy
from prime_rl.trainer.ranks import Ranks, join_ranks
from prime_rl.trainer.sink import WeightSink
from prime_rl.trainer.sources import batch_source
from prime_rl.trainer.stopping import StopRequest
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
        Trainer(config, run, ranks, send_weights, algos).train(tokenizer)


class Trainer(TrainingLoop):
    def __init__(
        self,
        config: TrainerConfig,
        run: Run,
        ranks: Ranks,
        send_weights: WeightSender | None = None,
        algos: Algos | None = None,
    ) -> None:
        self.config, algos = config, algos or {}
        try_centering(config.loss)
        ends = {name: check_teacher(name, run.model, run.seq_len) for name in local_teachers(algos).values()}
        self.batches, self.sink = batch_source(config, run), WeightSink(run, ranks, send_weights)
        policy = Policy(run.model, config, run.seq_len, ranks, config.model.lora, config.model.compile)
        self.frozen = FrozenModels.load(
            run.model, config.loss, algos, policy.vocab_size, run.seq_len, ranks, policy, end_tokens=ends
        )
        super().__init__(Optimizer(policy, config, run.max_steps), run)

    def resume(self, stop: StopRequest) -> None:
        super().resume(stop)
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

    def _publish(self, stop: StopRequest) -> None:
        self.sink.publish(self.policy, self.done, partial(self._wait, stop))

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
