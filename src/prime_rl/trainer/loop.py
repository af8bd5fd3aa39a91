"""What `rl` and `sft` do around their steps: resume, save checkpoints, stop in good order, and save the result."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now, set_aside
from prime_rl.run.checkpoints import flush_reports, keep_checkpoint, prune_checkpoints
from prime_rl.run.provenance import prompts_of_run, record_for_model
from prime_rl.run.reports import write_report
from prime_rl.run.run import Run, wait_until
from prime_rl.trainer.ranks import Ranks, join_ranks, writing_together
from prime_rl.trainer.state.checkpoint import Background, Stamp, begin_checkpoint, load_checkpoint
from prime_rl.trainer.state.export import save_model
from prime_rl.trainer.trainer import Trainer

logger = logging.getLogger(__name__)

_SAVER = ThreadPoolExecutor(1)


class Stopped(SystemExit):
    """Ends the process with the code that a shell gives for the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    def __init__(self, ranks: Ranks, file: Path) -> None:
        self.ranks, self.file, self.received = ranks, file, 0

    @property
    def signal(self) -> int:
        """The signal that this rank has had, or 0. The file counts as a SIGTERM."""
        return self.received or (signal.SIGTERM if exists_now(self.file) else 0)

    def check(self) -> None:
        """Raise `Stopped` on all ranks if any has had a signal."""
        if number := self.ranks.max(self.signal):
            raise Stopped(number)


@contextmanager
def open_trainer(run: Run, **settings: Any) -> Iterator[Trainer]:
    """Join the ranks and make the run's Trainer, with `settings` as further arguments. It seeds the whole process."""
    torch.manual_seed(run.seed)
    was_joined, model = distributed.is_initialized(), run.model
    is_ours = join_ranks(run.wait_timeout_s).world_size > 1 and not was_joined
    leave = distributed.destroy_process_group if is_ours else lambda: None
    settings = {"seq_len": run.seq_len, "max_steps": run.max_steps, "seed": run.seed, **settings}
    try:
        yield Trainer(model.name, dtype=model.dtype, trust_remote_code=model.trust_remote_code, **settings)
    except (UserError, SystemExit):  # after any other error the others are in a collective, and leaving would block
        leave()
        raise
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The trainer ran out of GPU memory. Lower `micro_batch_tokens` and `micro_batch_stretch`, "
            "set `activation_checkpointing = true`, or give it more GPUs."
        ) from error
    leave()


class RunLoop:
    """A Trainer in a run folder. The loop sets `data_position` as soon as a step has changed the weights."""

    def __init__(self, trainer: Trainer, run: Run, stop: StopRequest) -> None:
        self.trainer, self.run, self.stop, self.ranks = trainer, run, stop, trainer.ranks
        self.data_position = run.data_position
        self._checkpointed, self._checkpointed_at = run.start_step, time.monotonic()
        self._background = Background(trainer.optimizer) if run.ckpt else None
        self._saving: Future[None] | None = None

    def steps(self) -> Iterator[int]:
        """The steps that are left, with a checkpoint after each that is due one."""
        run, ckpt = self.run, self.run.ckpt
        for step in range(run.start_step + 1, run.max_steps + 1):
            yield step
            if self._saving and self.ranks.max(int(self._saving.done())):  # so that a failure shows at once
                self.await_save()
            if ckpt and (step == run.max_steps or (ckpt.interval and step % ckpt.interval == 0)):
                self._save(timed=False, goes_on=step < run.max_steps)
            elif ckpt and self.ranks.max(int(time.monotonic() - self._checkpointed_at >= ckpt.interval_s)):
                self._save(timed=True, goes_on=True)  # by any rank's clock
            if self.ranks.max(int(exists_now(run.folder.early_finish(step)))):
                return

    def after_micro_batch(self) -> None:
        """Stop here if asked to. A step that has changed the weights is finished first, in sight of the launcher."""
        if not self.trainer.optimizer.is_mid_step:
            self.stop.check()
        elif self.stop.signal:
            self.run.folder.logs.mkdir(exist_ok=True)
            self.run.folder.finishing.touch()

    def wait_for(self, path: Path, what: str) -> bool:
        """Block until a file exists. False if the trainer has been asked to stop."""
        run, stop = self.run, self.stop
        wait_until(lambda: bool(stop.signal) or exists_now(path), run.folder, "trainer", what, run.wait_timeout_s)
        return not stop.signal

    def report(self, metrics: dict[str, float]) -> None:
        with self.ranks.together():
            if self.ranks.first:
                write_report(self.run.folder, self.trainer.step, "trainer", metrics)

    def checkpoint(self) -> None:
        """See to it that the last whole step has a checkpoint, and not one that timed ones will replace."""
        try:
            self.await_save()
        finally:
            if self.run.ckpt and self._checkpointed < self.trainer.step and self.trainer.optimizer.is_mid_step:
                logger.error("Step %d can't be saved, since the next has changed the weights.", self.trainer.step)
            elif self.run.ckpt and self._checkpointed < self.trainer.step:
                self._save(timed=False, goes_on=False)
            elif self.run.ckpt and self.ranks.first:
                keep_checkpoint(self.run.folder.checkpoint(self.trainer.step))

    def await_save(self) -> None:
        """Wait for the checkpoint that is being written, if there is one, and raise if that failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save(self, *, timed: bool, goes_on: bool) -> None:
        """If training `goes_on`, it waits only for a copy of the state, which a thread then writes."""
        self.await_save()
        run, step, optimizer = self.run, self.trainer.step, self.trainer.optimizer
        self._checkpointed = step  # a save that fails is not tried again on the way out
        background = self._background if goes_on and self._background and self._background.has_room else None
        with writing_together(run.folder.checkpoint(step), self.ranks):
            if self.ranks.first:
                flush_reports(run.folder, step)
        stamp = Stamp(run.id, self.data_position, timed)
        finish = begin_checkpoint(optimizer, run.folder.checkpoint(step), stamp, background)

        def finish_and_prune() -> None:
            finish()
            with (background or self).ranks.together():
                if self.ranks.first and run.ckpt:
                    prune_checkpoints(run.folder, run.ckpt)
            logger.info("Saved the checkpoint of step %d.", step)

        if background:
            self._saving = _SAVER.submit(finish_and_prune)
        else:
            finish_and_prune()
        self._checkpointed_at = time.monotonic()


@contextmanager
def run_loop(trainer: Trainer, run: Run) -> Iterator[RunLoop]:
    """Resume on the way in, and save the model on the way out.

    A signal or a `UserError` ends it early, with a checkpoint of the last whole step.
    """
    tokenizer, folder = trainer.tokenizer, run.folder  # a tokenizer that can't be read must not show only at the end
    with _deferring_signals(trainer.ranks, folder.stop_request) as stop:
        loop = RunLoop(trainer, run, stop)
        trainer.after_micro_batch = loop.after_micro_batch
        if run.start_step:
            loop.data_position = load_checkpoint(trainer.optimizer, folder.checkpoint(run.start_step), run.ckpt)
        try:
            yield loop
        except (Stopped, UserError):
            try:
                loop.checkpoint()
            except UserError as error:  # it must not hide why the run stopped
                logger.error("%s", error)
            raise
        except BaseException:
            with suppress(Exception):  # whatever went wrong, the copy that is being written is of a whole step
                loop.await_save()
            raise
        loop.checkpoint()
        if trainer.ranks.first:
            set_aside([folder.weights])  # of a finished run that has been taken further
        save_model(trainer.policy, tokenizer, folder.weights)
        if trainer.ranks.first:
            record_for_model(folder.weights, prompts_of_run(folder, trainer.step))


@contextmanager
def _deferring_signals(ranks: Ranks, file: Path) -> Iterator[StopRequest]:
    request = StopRequest(ranks, file)

    def note(number: int, _frame: object) -> None:
        request.received = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
