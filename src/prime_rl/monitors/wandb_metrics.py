"""The process that follows a run's `metrics.jsonl` and copies it to W&B, with samples of its transcripts."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime_rl.errors import UserError, shortened
from prime_rl.monitors.transcript_text import plain
from prime_rl.monitors.wandb_process import WandbJob
from prime_rl.monitors.wandb_session import Parent, run_session
from prime_rl.rollouts.transcripts import Transcript, read_transcripts, sample
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import Metrics, MetricsReader

if TYPE_CHECKING:
    import wandb

TRAIN_TABLE = "samples/train"
EVAL_TABLE = "samples/eval"
MAX_CELL_CHARS = 20_000
TASK_FIELDS = ("answer",)  # the others can hold anything that an environment needs, such as a key


def sample_tables(folder: RunFolder, job: WandbJob, row: Metrics) -> dict[str, "wandb.Table"]:
    """Make the tables that go with a line of metrics. Earlier launches have sent their own."""
    step = int(row["step"])
    if not job.samples or 0 < step <= job.start_step:  # only `evals` has a line for step 0
        return {}
    import wandb

    due = {
        TRAIN_TABLE: [step] if step == 1 or step % job.sample_interval == 0 else [],
        EVAL_TABLE: [0, 1] if step == 1 else [step],
    }
    tables = {}
    for name, steps in due.items():
        read = {each: _transcripts_of(folder, each, is_eval=name == EVAL_TABLE) for each in steps}
        if lines := [_table_row(each, chosen) for each in steps for chosen in sample(read[each], job.samples)]:
            columns = list(dict.fromkeys(column for line in lines for column in line))
            tables[name] = wandb.Table(columns=[*columns], data=[[*map(line.get, columns)] for line in lines])
    return tables


def _transcripts_of(folder: RunFolder, step: int, *, is_eval: bool) -> list[Transcript]:
    try:
        return read_transcripts(folder.transcript(step, is_eval=is_eval))
    except UserError:  # there was no eval, or the file is off or deleted; the metrics must go on
        return []


def _table_row(step: int, transcript: Transcript) -> dict[str, Any]:
    prompt, rest = transcript.split()
    task = {name: value for name, value in transcript.task.items() if name in TASK_FIELDS}
    texts = {"task": json.dumps(task, ensure_ascii=False), "prompt": plain(prompt), "completion": plain(rest)}
    return {
        "step": step,
        "source": transcript.source,
        **({"sampling": transcript.sampling} if transcript.sampling else {}),
        "group": transcript.group,
        **{name: shortened(text, MAX_CELL_CHARS) for name, text in texts.items()},
        "reward": transcript.reward,
        "advantage": transcript.advantage,
        "finish_reason": transcript.finish_reason,
        "dropped": transcript.dropped,
        **{f"rewards/{name}": value for name, value in transcript.rewards.items()},
    }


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
