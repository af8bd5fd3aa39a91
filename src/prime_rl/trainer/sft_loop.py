"""Fine-tuning in a run folder: with checkpoints, validation, and weights for the evals."""

import logging
import time
from collections.abc import Sequence

import torch

from prime_rl.configs.commands import SFTConfig
from prime_rl.configs.sft import ValConfig
from prime_rl.errors import UserError
from prime_rl.run.folder import prune_steps
from prime_rl.run.reports import write_report
from prime_rl.run.run import Run
from prime_rl.trainer.broadcast import broadcast
from prime_rl.trainer.examples import Example
from prime_rl.trainer.loop import TrainingLoop
from prime_rl.trainer.policy import Policy
from prime_rl.trainer.ranks import Ranks, join_ranks
from prime_rl.trainer.sft import Conversations, FineTuning, validation_loss
from prime_rl.trainer.stopping import StopRequest

logger = logging.getLogger(__name__)


def run_fine_tuning(
    config: SFTConfig,
    run: Run,
    conversations: Conversations,
    val_conversations: Conversations | None = None,
    eval_steps: Sequence[int] = (),
) -> None:
    """`conversations` start at their beginning on a resume too. `eval_steps` are those that the servers will score."""
    torch.manual_seed(run.seed)
    with join_ranks(run.wait_timeout_s) as ranks:
        loop = _FineTuningLoop(config, run, ranks, conversations, val_conversations or iter(()), eval_steps)
        loop.train(loop.tuning.tokenizer)


class _FineTuningLoop(TrainingLoop):
    def __init__(
        self,
        config: SFTConfig,
        run: Run,
        ranks: Ranks,
        conversations: Conversations,
        val_conversations: Conversations,
        eval_steps: Sequence[int],
    ) -> None:
        policy = Policy(run.model, config, config.longest, ranks, config.model.lora, config.model.compile)
        self.tuning = FineTuning(config, run.model, policy, conversations, config.train_seq_len, run.seed)
        self.val, self.eval_steps = config.val, eval_steps
        self.val_examples = self._read_val(config.val, val_conversations) if config.val else []
        super().__init__(self.tuning.optimizer, run)

    def resume(self, stop: StopRequest) -> None:
        super().resume(stop)
        self.tuning.examples.seek(self.data_position)
        self._offer_for_eval(stop)

    def take_step(self, step: int, stop: StopRequest) -> None:
        metrics = {}
        if step == 1:
            metrics = self._validate("val/initial", stop)
            self._await_eval(0, stop)  # a mistake in the evals shows before the training, and a resume never owes this
        metrics |= self.tuning.step(step, stop.check)
        self.done, self.data_position = step, self.tuning.examples.position
        try:
            metrics |= self._validate("val", stop)
        finally:  # the step will be checkpointed even if that was cut short, so it needs its report
            with self.ranks.together():
                if self.ranks.first:
                    write_report(self.run.folder, step, "trainer", metrics)
        self._offer_for_eval(stop)

    def _read_val(self, val: ValConfig, conversations: Conversations) -> list[Example]:
        stream = self.tuning.stream(val.data, conversations)
        if not (examples := stream.rest()):
            cause = (
                f"is longer than `seq_len` = {stream.seq_len}" if stream.too_long else "lacks what `loss_mask` names"
            )
            raise UserError(f"Every conversation of `val.data` {cause}.")
        self._val_counts = stream.position
        return examples

    def _validate(self, prefix: str, stop: StopRequest) -> dict[str, float]:
        if not (self.val and self.val.due(self.done, self.run.max_steps)):
            return {}
        started = time.perf_counter()
        loss = validation_loss(self.policy, self.val_examples, stop.check)
        counts = {f"val/{name}": value for name, value in self._val_counts.items()}
        return {f"{prefix}/loss": loss, f"time/{prefix}": time.perf_counter() - started, **counts}

    def _offer_for_eval(self, stop: StopRequest) -> None:
        """Training goes on during an eval, but waits for it at the next, so that two versions at most are on disk."""
        if self.done not in self.eval_steps:
            return
        previous = max((step for step in self.eval_steps if step < self.done), default=0)
        self._await_eval(previous, stop)
        if self.ranks.first:
            prune_steps(self.run.folder.broadcasts, previous - 1)
        broadcast(self.policy, self.run.folder.broadcast(self.done))

    def _await_eval(self, step: int, stop: StopRequest) -> None:
        if step in self.eval_steps:
            with self.ranks.together():
                self._wait(stop, self.run.folder.report(step, "eval"), f"the eval of step {step}")
            stop.check()
