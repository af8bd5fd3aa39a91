"""Where the trainer's batches come from."""

from dataclasses import dataclass
from pathlib import Path

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder, prune_steps, steps_in
from prime_rl.run.run import Run
from prime_rl.trainer.stopping import Wait


@dataclass(frozen=True)
class LiveBatches:
    """Those that the orchestrator writes as the run goes."""

    folder: RunFolder
    keep: int

    def locate(self, step: int, wait: Wait) -> Path:
        """The file of a step's batch. It exists, unless the trainer has been asked to stop."""
        wait(self.folder.batch(step), f"batch {step} from the orchestrator")
        return self.folder.batch(step)

    def release(self, step: int) -> None:
        """The step has been trained on. Called on rank 0."""
        prune_steps(self.folder.batches, step - self.keep)


@dataclass(frozen=True)
class SavedBatches:
    """Those that a run has left behind."""

    folder: RunFolder

    def locate(self, step: int, wait: Wait) -> Path:
        if not self.folder.batch(step).exists():
            steps = steps_in(self.folder.batches)
            held = f"only batches {steps[0]} to {steps[-1]}" if steps else "no batches"
            raise UserError(f"The trainer needs batch {step}, and {self.folder.batches} has {held}.")
        return self.folder.batch(step)

    def release(self, step: int) -> None:
        """They are not this run's to delete."""


def batch_source(config: TrainerConfig, run: Run) -> LiveBatches | SavedBatches:
    if config.batches_from:
        return SavedBatches(RunFolder(config.batches_from.expanduser()))
    return SavedBatches(run.folder) if run.solo else LiveBatches(run.folder, config.keep_batches)
