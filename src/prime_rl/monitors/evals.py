"""Follows evals that have no training around them, and ends with a table of their scores."""

import re
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from prime_rl.configs.spec import Spec
from prime_rl.monitors.console import Display, encodable, printable
from prime_rl.monitors.health import MAX_TRUNCATED_FRACTION
from prime_rl.monitors.metrics import EVAL_REWARD, Metrics, append_metrics, write_metrics
from prime_rl.monitors.wandb_process import WandbProcess
from prime_rl.run.evals import metric_prefix
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Report, read_report

# By metric: the fraction above which to warn, and what to say.
WARNINGS = {
    "dropped_fraction": (0, "were dropped, and count as failures: they score 0, or the lowest reward if lower."),
    "truncated_fraction": (
        MAX_TRUNCATED_FRACTION,
        "were cut off. Raise `orchestrator.eval.sampling.max_completion_tokens`, or `seq_len`.",
    ),
}
UNBOUNDED_WIDTH = 10_000  # a table that is squeezed into the terminal loses digits


class EvalsMonitor:
    """Each step that is scored gets a line in `metrics.jsonl`. Step 0 is the model that the servers start with."""

    def __init__(self, spec: Spec, folder: RunFolder) -> None:
        self._spec, self._folder, self._steps = spec, folder, spec.eval_steps
        self._reports: dict[int, Report] = {}
        self._warned: set[str] = set()
        self._display = Display(len(self._steps), 0)
        self.log, self.phase = self._display.log, self._display.phase
        self._wandb = WandbProcess("prime_rl.monitors.wandb_metrics", self.log, self._display.warn)

    def __enter__(self) -> Self:
        write_metrics(self._folder.metrics, [])
        wandb, path = self._spec.monitors.wandb, self._folder.path
        name = f"{own}-evals" if (own := wandb.with_environment().name) else path.name
        self._wandb.start(wandb, path, self._spec.run_id, name, self._spec.settings)
        self._display.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        try:
            self.poll()
        finally:
            self._display.stop()
            self._wandb.finish(success=kind is None)
        if self._reports and self._spec.evals:
            print_scores(self._reports, with_steps=self._spec.from_run is not None)
            self.log(
                "\nEach score is a mean over prompts, with its standard error. A rollout passes with a reward of at "
                f"least {self._spec.evals.pass_threshold:g} (`orchestrator.eval.pass_threshold`)."
            )

    def poll(self) -> int:
        """Log, in order, the evals that have come in. Returns how many there are by now."""
        for step in self._steps[len(self._reports) :]:
            if (report := read_report(self._folder, step, "eval")) is None:
                break
            self._reports[step] = report
            append_metrics(self._folder.metrics, {"step": step, **dict(sorted(report.metrics.items()))})
            self._display.scored(len(self._reports))
            if len(self._steps) > 1 and EVAL_REWARD in report.metrics:
                self.log(f"Step {step}: reward {_with_error(report.metrics, 'eval/reward/mean', 'eval/reward')}")
            for metric, warning in _warnings(report):
                if metric not in self._warned:  # the table has it for every step
                    self._warned.add(metric)
                    self._display.warn(warning)
        self._wandb.poll()
        return len(self._reports)


def print_scores(reports: dict[int, Report], *, with_steps: bool) -> None:
    """Print a table for each source under each sampling, with a row for each step."""
    console = Console(width=UNBOUNDED_WIDTH, highlight=False)
    for title, prefix in dict(each for report in reports.values() for each in _sources(report)).items():
        pattern = re.compile(re.escape(prefix) + r"/((avg|pass)@(\d+))")
        found = {match for report in reports.values() for name in report.metrics if (match := pattern.fullmatch(name))}
        scores = list(dict.fromkeys(match[1] for match in sorted(found, key=lambda match: (match[2], int(match[3])))))
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in (*["step"] * with_steps, "prompts", *scores, "truncated", "dropped"):
            table.add_column(heading, justify="right")
        for step, report in reports.items():
            row = report.metrics
            cells = [_with_error(row, f"{prefix}/{score}", f"{prefix}/{score}") for score in scores]
            fractions = [row.get(f"{prefix}/{kind}_fraction") for kind in ("truncated", "dropped")]
            cells += ["-" if fraction is None else f"{fraction:.1%}" for fraction in fractions]
            shown = (encodable(console, cell) for cell in cells)
            table.add_row(*[str(step)] * with_steps, f"{row[f'{prefix}/prompts']:.0f}", *shown)
        console.print("", Text(encodable(console, printable(title)), "bold"), table, sep="\n")


def _sources(report: Report) -> Iterator[tuple[str, str]]:
    """Yield the title of each source under each sampling, and the prefix of its metrics."""
    for each in report.scores:
        title = f"{each.source}, {each.sampling}" if each.sampling else each.source
        yield title, f"{metric_prefix(each.sampling)}/{each.source}"


def _with_error(row: Metrics, name: str, prefix: str) -> str:
    if name not in row:
        return "-"
    return f"{row[name]:.3f}" + (f" ± {row[f'{prefix}/stderr']:.3f}" if f"{prefix}/stderr" in row else "")


def _warnings(report: Report) -> Iterator[tuple[str, str]]:
    """Yield each warning with the metric that it is about."""
    for title, prefix in _sources(report):
        for name, (limit, warning) in WARNINGS.items():
            if (fraction := report.metrics.get(f"{prefix}/{name}", 0)) > limit:
                yield f"{prefix}/{name}", f"{fraction:.1%} of the rollouts of {title} {warning}"
