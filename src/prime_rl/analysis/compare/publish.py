"""Compare runs, and put the result wherever it is read."""

import json
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
from rich.console import Console

from prime_rl.analysis.arms import Question, baseline_first, group_arms
from prime_rl.analysis.compare.comparison import COMPARISON_FILE, REPORT_FILE, compare
from prime_rl.analysis.compare.report import render_report
from prime_rl.analysis.compare.table import markdown, print_table
from prime_rl.analysis.runs import StoredRun, find_runs
from prime_rl.configs.shared import WandbConfig
from prime_rl.files.atomic import write_atomically
from prime_rl.monitors.console import encodable, print_plain
from prime_rl.monitors.wandb_process import WandbProcess

Style = Literal["table", "json", "markdown"]


def wandb_of(runs: Sequence[StoredRun]) -> WandbConfig:
    """Log where the first run does, and send text only if every run has sent its own."""
    first = runs[0].wandb_settings
    place = {key: first[key] for key in ("project", "entity", "group") if key in first}
    mode = "offline" if first.get("mode") == "offline" else "auto"
    samples = min(run.wandb_settings["samples"] for run in runs)
    return WandbConfig.model_validate({**place, "mode": mode, "samples": samples})


def publish(
    runs: Sequence[Path], output: Path, wandb: WandbConfig, style: Style = "table", question: Question | None = None
) -> None:
    """Print the table, write `report.html` and `comparison.json` into `output`, and log them to W&B."""
    question = question or Question()
    arms = baseline_first(group_arms(find_runs(runs)), question.baseline)
    comparison = compare(arms, question)
    as_json = json.dumps(msgspec.to_builtins(comparison), indent=2)
    stdout = Console()
    if style == "table":
        print_table(comparison, stdout)
    else:
        print(encodable(stdout, markdown(comparison)) if style == "markdown" else as_json)

    homes = {run.folder.path.parent for arm in arms for run in arm.runs}
    is_pair = len(homes) == 1 and all(arm.runs[0].info.arm for arm in arms)
    title = homes.pop().name if is_pair else " vs ".join(arm.name for arm in arms)
    write_atomically(output / COMPARISON_FILE, f"{as_json}\n".encode())
    write_atomically(output / REPORT_FILE, render_report(title, comparison, arms).encode())
    log = partial(print_plain, Console(stderr=style != "table"))  # JSON and Markdown have stdout to themselves
    log(f"Report: {output / REPORT_FILE}")

    process = WandbProcess(f"{__package__}.wandb_summary", log, lambda text: log(f"Warning: {text}", "yellow"))
    name = f"{wandb.with_environment().name or title}-comparison"
    process.start(wandb, output, uuid.uuid4().hex[:12], name, {"arm": "comparison"})
    process.finish(success=True)
