"""Follows a run's reports, or those of evals alone, and sends them to the console, `metrics.jsonl` and W&B."""

import re
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from prime_rl.configs.shared import MonitorsConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now
from prime_rl.monitors.console import Display, encodable, printable
from prime_rl.monitors.health import MAX_TRUNCATED_FRACTION, Health
from prime_rl.monitors.transcript_text import rollouts_command
from prime_rl.monitors.wandb_process import WandbProcess
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import (
    EVAL_REWARD,
    Metrics,
    MetricsReader,
    append_metrics,
    as_initial,
    last_logged_step,
    write_metrics,
)
from prime_rl.run.reports import Report, ReportKind, Sample, metric_prefix, read_report
from prime_rl.run.settings import summarize_settings

SAMPLES_SHOWN = 3

Reports = dict[tuple[int, ReportKind], Report]


def join(step: int, reports: Reports) -> Metrics:
    metrics = {}
    for (reported_step, _), report in reports.items():
        for name, value in report.metrics.items():
            metrics[as_initial(name) if reported_step == 0 else name] = value
    return {"step": step, **{name: metrics[name] for name in sorted(metrics) if name != "step"}}


class Monitor:
    """`report_kinds(N)` names the reports that step N will have. Step 0's go into the line of step 1."""

    def __init__(
        self,
        config: MonitorsConfig,
        folder: RunFolder,
        *,
        run_id: str,
        settings: dict[str, Any],
        max_steps: int,
        start_step: int,
        report_kinds: Callable[[int], list[ReportKind]],
        arm: str | None = None,
        wandb_delay_s: float = 0,  # or until the first step
    ) -> None:
        self._wandb_due_at: float | None = time.monotonic() + wandb_delay_s
        self._config, self._folder, self._report_kinds = config, folder, report_kinds
        self._run_id, self._settings, self._arm = run_id, settings, arm
        self._max_steps, self._start_step, self._step = max_steps, start_step, start_step
        self._samples: list[Sample] = []
        self._logged: dict[int, Metrics] = {}  # the lines that earlier launches wrote
        self._health = Health(settings, folder)
        self._display = Display(max_steps, start_step, summarize_settings(settings).eval_samplings)
        self._wandb = WandbProcess("prime_rl.monitors.wandb_metrics", self._display.log, self._display.warn)

    def __enter__(self) -> Self:
        self._rewind()
        self._wandb_from = self._step
        self._health.recall(row for step, row in self._logged.items() if step <= self._start_step)
        self._start_wandb()
        self._display.start()
        return self

    def _start_wandb(self, *, now: bool = False) -> None:
        """Once it is due."""
        if self._wandb_due_at is None or not (now or time.monotonic() >= self._wandb_due_at):
            return
        name = self._config.wandb.with_environment().name or self._folder.path.absolute().name
        if self._arm and self._arm not in name:
            name = f"{name}-{self._arm}"
        config, self._wandb_due_at = self._settings | ({"arm": self._arm} if self._arm else {}), None
        self._wandb.start(self._config.wandb, self._folder.path, self._run_id, name, config, self._wandb_from)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):  # it may have come between writing a line and counting it
                self._step = max(self._step, last_logged_step(self._folder.metrics) or 0)
            self._release_held_steps(wait=False)
            self.poll()
        except UserError:
            if kind is None:  # otherwise the error under way is the cause, and must not be hidden
                raise
        finally:
            try:
                self._display.stop()
                self._display.samples(self._samples[:SAMPLES_SHOWN])
                if self._samples and self._folder.transcripts.exists():
                    self._display.log(f"To read every rollout: {rollouts_command(self._folder)}")
            finally:
                self._start_wandb(now=True)
                self._wandb.finish(success=kind is None)

    def poll(self) -> int:
        """Log, in order, each step whose reports are all in. Returns the last step logged."""
        self._release_held_steps(wait=True)
        while self._start_step <= self._step < self._max_steps and self._is_complete(step := self._step + 1):
            reports = {key: report for key in self._expected(step) if (report := read_report(self._folder, *key))}
            row = join(step, reports)
            append_metrics(self._folder.metrics, row)
            self._step = step
            self._samples = next((report.samples for report in reports.values() if report.samples), self._samples)
            self._display.step(row)
            for warning in self._health.warnings(row):
                self._display.warn(warning)
        self._start_wandb(now=self._step > self._wandb_from)
        self._wandb.poll()
        return self._step

    def log(self, text: str) -> None:
        """Print a line above the live display."""
        self._display.log(text)

    def phase(self, text: str) -> None:
        """Show what the run is doing, until the next step is logged."""
        self._display.phase(text)

    def _expected(self, step: int) -> list[tuple[int, ReportKind]]:
        return [
            (reported, kind) for reported in ([1, 0] if step == 1 else [step]) for kind in self._report_kinds(reported)
        ]

    def _is_complete(self, step: int) -> bool:
        """Whether its reports are all in. An early finish adds an eval just before the first, so this asks twice."""
        expected = self._expected(step)
        return all(exists_now(self._folder.report(*key)) for key in expected) and expected == self._expected(step)

    def _rewind(self) -> None:
        """Leave each step up to the starting one in `metrics.jsonl` once, and no later step.

        The orchestrator repeats the evals that were cut short, so the lines from the first of those on are held back.
        """
        self._logged = {int(row["step"]): row for row in MetricsReader(self._folder.metrics).new_rows()}
        past = range(1, self._start_step + 1)
        self._step = next((step - 1 for step in past if self._awaits_eval(step)), self._start_step)
        write_metrics(self._folder.metrics, filter(None, map(self._past_row, past[: self._step])))

    def _release_held_steps(self, *, wait: bool) -> None:
        while (step := self._step + 1) <= self._start_step and not (wait and self._awaits_eval(step)):
            is_news = step not in self._logged or bool(self._unlogged_evals(step))
            if row := self._past_row(step):
                append_metrics(self._folder.metrics, row)
                if is_news:
                    self._display.step(row)
            self._step = step

    def _unlogged_evals(self, step: int) -> list[int]:
        """List the steps whose evals belong in this step's line, and are not in the one that was written."""
        line, evals = self._logged.get(step, {}), (each for each, kind in self._expected(step) if kind == "eval")
        return [each for each in evals if ("time/eval" if each else as_initial("time/eval")) not in line]

    def _awaits_eval(self, step: int) -> bool:
        return not all(exists_now(self._folder.report(each, "eval")) for each in self._unlogged_evals(step))

    def _past_row(self, step: int) -> Metrics | None:
        if step in self._logged and not self._unlogged_evals(step):
            return self._logged[step]
        return self._logged.get(step, {}) | (self._recover(step) or {}) or None

    def _recover(self, step: int) -> Metrics | None:
        """Rebuild the row of a step that will not run again from whichever of its reports are left."""
        reports: Reports = {}
        for key in self._expected(step):
            try:
                if report := read_report(self._folder, *key):
                    reports[key] = report
            except UserError as error:
                self._display.warn(f"Step {step} lacks some metrics. {error}")
        return join(step, reports) if reports else None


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
