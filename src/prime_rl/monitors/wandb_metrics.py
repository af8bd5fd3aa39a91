"""The process that follows a run's `metrics.jsonl` and copies it to W&B, with samples of its transcripts."""

from pathlib import Path
from typing import TYPE_CHECKING

from prime_rl.monitors.metrics import MetricsReader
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
    reader, sent, last_pass = MetricsReader(folder.metrics), set(range(known + 1)), False
    while not last_pass:
        last_pass = parent.done.wait(POLL_S)
        for row in reader.new_rows():
            if row["step"] not in sent:
                sent.add(int(row["step"]))
                run.log(row | sample_tables(folder, job, row))


if __name__ == "__main__":
    run_session("train", follow_metrics)
