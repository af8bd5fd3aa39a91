"""What RL and fine-tuning do around their steps: resume, save checkpoints, stop in good order, and save the result."""

import logging
import time
from abc import ABC, abstractmethod
from pathlib import Path

from prime_rl.errors import UserError
from prime_rl.files.atomic import set_aside
from prime_rl.files.polling import exists_now
from prime_rl.models.tokenizer import Tokenizer
from prime_rl.run.checkpoints import keep_checkpoint
from prime_rl.run.run import Run
from prime_rl.run.trained_prompts import prompts_of_run, record_for_model
from prime_rl.run.waiting import wait_until
from prime_rl.trainer.checkpoint import load_checkpoint, save_checkpoint
from prime_rl.trainer.export import save_model
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.stopping import Stopped, StopRequest, deferring_signals

logger = logging.getLogger(__name__)


class TrainingLoop(ABC):
    def __init__(self, optimizer: Optimizer, run: Run) -> None:
        self.optimizer, self.run = optimizer, run
        self.policy, self.ranks = optimizer.policy, optimizer.policy.ranks
        self.done = self.checkpointed = run.start_step
        self.data_position = run.data_position
        self.checkpointed_at = time.monotonic()

    @abstractmethod
    def take_step(self, step: int, stop: StopRequest) -> None:
        """It sets `done` and `data_position` as soon as the weights have changed."""

    def train(self, tokenizer: Tokenizer) -> None:
        """To `run.max_steps`. A signal or a `UserError` ends it early, with a checkpoint of the last whole step."""
        run = self.run
        with deferring_signals(self.ranks, run.folder.stop_request) as stop:
            try:
                if run.start_step:
                    self.resume(stop)
                for step in range(run.start_step + 1, run.max_steps + 1):
                    self.take_step(step, stop)
                    self.checkpoint_if_due()
                    if self.ranks.max(int(exists_now(run.folder.early_finish(step)))):
                        break
            except (Stopped, UserError):
                self.checkpoint_if_possible()
                raise
            self.checkpoint()
            if self.ranks.first:
                set_aside([run.folder.weights])  # of a finished run that has been taken further
            save_model(self.policy, tokenizer, run.folder.weights)
            if self.ranks.first:
                record_for_model(run.folder.weights, prompts_of_run(run.folder, self.done))

    def resume(self, stop: StopRequest) -> None:
        self.data_position = load_checkpoint(self.optimizer, self.run.folder.checkpoint(self.done), self.run.ckpt)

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

    def _wait(self, stop: StopRequest, path: Path, what: str) -> bool:
        run = self.run
        wait_until(lambda: bool(stop.signal) or exists_now(path), run.folder, "trainer", what, run.wait_timeout_s)
        return not stop.signal
