"""The process that follows a run's `metrics.jsonl` and copies it to W&B, with samples of its transcripts."""

from pathlib import Path
from typing import TYPE_CHECKING

from prime_rl.monitors.metrics import parse_row
from prime_rl.monitors.wandb_process import WandbJob
from prime_rl.monitors.wandb_samples import sample_tables
from prime_rl.monitors.wandb_session import Parent, run_session
from prime_rl.run.folder import RunFolder

if TYPE_CHECKING:
    import wandb

POLL_S = 0.5


def follow_metrics(run: "wandb.Run", job: WandbJob, parent: Parent) -> None:
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    # The service may lack steps that the checkpoint has. An offline run starts a new file, and that gets every step.
    known = min(job.start_step, run.summary.get("step", 0)) if run.resumed else -1
    folder = RunFolder(Path(job.directory))
    with folder.metrics.open("rb") as file:
        unread, last_pass = b"", False
        while not last_pass:
            last_pass = parent.done.wait(POLL_S)
            *lines, unread = (unread + file.read()).split(b"\n")
            for row in map(parse_row, lines):
                if row and row["step"] > known:
                    run.log(row | sample_tables(folder, job, row))


if __name__ == "__main__":
    run_session("train", follow_metrics)
