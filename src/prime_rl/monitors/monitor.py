"""Joins what the processes report about each step, and sends it to the console, `metrics.jsonl` and W&B."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from prime_rl.configs.monitors import MonitorsConfig
from prime_rl.errors import UserError
from prime_rl.files.polling import exists_now
from prime_rl.monitors.console import Display
from prime_rl.monitors.health import Health
from prime_rl.monitors.metrics import (
    Metrics,
    MetricsReader,
    append_metrics,
    as_initial,
    last_logged_step,
    write_metrics,
)
from prime_rl.monitors.reading import rollouts_command
from prime_rl.monitors.settings import summarize_settings
from prime_rl.monitors.wandb_process import WandbProcess
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Report, ReportKind, Sample, read_report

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
    ) -> None:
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
        self._health.recall(row for step, row in self._logged.items() if step <= self._start_step)
        name = self._config.wandb.with_environment().name or self._folder.path.absolute().name
        if self._arm and self._arm not in name:
            name = f"{name}-{self._arm}"
        config = self._settings | ({"arm": self._arm} if self._arm else {})
        self._wandb.start(self._config.wandb, self._folder.path, self._run_id, name, config, self._step)
        self._display.start()
        return self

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
