"""The one reader of stored runs: where they lie, and their settings, metrics, reports, evals and state."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from prime_rl.analysis.scores import HeldOutReward, Outcomes
from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.loss import KEPT_MASS_RECIPE
from prime_rl.configs.paired import PairedConfig
from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.spec import compile_spec
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.run.folder import RunFolder, stored_settings
from prime_rl.run.metrics import Metrics, last_logged_step, points_of, read_metrics
from prime_rl.run.provenance import History, Inputs, history, read_inputs
from prime_rl.run.reports import Report, ReportKind, Sample, read_report
from prime_rl.run.run import RunInfo
from prime_rl.run.settings import (
    TAIL_KEY,
    SettingsSummary,
    summarize_settings,
    train_sampling,
    without_later_terms,
)

# Keys and tables that say which repeat a run is and where it went, not what it did.
LABELS = ("seed", "warm_start.seed", "run", "output_dir", "monitors", "log", "paired", "inference.port", "from_run")
MAX_STEPS_WITHOUT_SAMPLES = 100
MAX_DEPTH = 2  # an output folder, a pair in it, and the pair's runs


class Progress(msgspec.Struct, frozen=True):
    step: int | None  # at which it finished, or else the last that was logged. None if that can't be read
    written: float  # when the run last wrote a metric, a report or a transcript, in seconds since 1970
    max_steps: int | None
    finished: bool
    early_finish: str | None
    problems: list[str]


class StoredRun:
    """A run, finished or not. It reads a file when that is first needed, so make a new one to see later changes.

    A damaged file raises `UserError`, except in `summary`, `report` and `progress`.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._curves: dict[str, dict[int, float]] = {}
        self._eval_reports: dict[int, Report | None] = {}

    @cached_property
    def info(self) -> RunInfo:
        return read_record(self.folder.marker, RunInfo)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its resolved config, with the secrets hidden. Empty for a run that stopped before it saved one."""
        return hide_secrets(stored_settings(self.folder))

    @cached_property
    def summary(self) -> SettingsSummary:
        """The settings that views depend on. Without them, which `progress` reports, a run can still be shown."""
        with suppress(UserError):
            return self._summarize()
        return SettingsSummary()

    @cached_property
    def config(self) -> RLConfig | SFTConfig | None:
        """None if this version can't read its settings."""
        for model in (RLConfig, SFTConfig):
            with suppress(ValidationError, UserError):
                return model.model_validate(without_later_terms(self.settings, self.info.defaults_version))
        return None

    @cached_property
    def pair(self) -> PairedConfig | None:
        """The `[paired]` table of a pair's folder. None also for one that this version can't read."""
        with suppress(KeyError, TypeError, ValidationError):  # before there was `plain_names`, all names were plain
            return PairedConfig.model_validate({"plain_names": True} | stored_settings(self.folder)["paired"])
        return None

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """Its settings by dotted key, without its seed and names. A key that is newer than the run has its default."""
        labels = tuple(f"{label}." for label in LABELS)
        flat = flatten(self.config.as_data() if self.config else self.settings) if self.settings else {}
        flat.pop("trainer.model", None)  # empty without LoRA, where the keys of `lora` already show the difference
        if sampling := train_sampling(self.settings):
            flat["orchestrator.train.sampling.replay"] = sampling.replays  # "unset" would hide what happened
        if isinstance(self.config, RLConfig):
            own = self.config.orchestrator.with_tail_draws(self.config.sources_with_tails)
            flat[TAIL_KEY] = max(sampling.tail_draws for sampling in own.samplings().values())
            loss = self.config.trainer.loss.resolved(own.train.replays)
            flat |= {f"trainer.loss.{key}": getattr(loss, key) for key in KEPT_MASS_RECIPE}
        if isinstance(self.config, RLConfig) and (evals := self.config.orchestrator.with_eval_limit().eval):
            flat["orchestrator.eval.sampling.max_completion_tokens"] = evals.sampling.max_completion_tokens
        return {key: value for key, value in flat.items() if not f"{key}.".startswith(labels)}

    def reward_settings(self, *, in_evals: bool) -> dict[str, list[dict[str, Any]]]:
        """List the `rewards` of each source. Evals with no sources of their own use those of training."""
        with suppress(UserError):
            orchestrator = self.config and compile_spec(self.config, check=False).orchestrator
            train, named = orchestrator.sources() if orchestrator else ([], [])
            sources = named if in_evals and named else train
            return {source.name: [each.model_dump(mode="json") for each in source.rewards] for source in sources}
        return {}

    @property
    def wandb_settings(self) -> dict[str, Any]:
        """Its `[monitors.wandb]` table. `samples` is 0 unless the run is known to have asked for text to be sent."""
        table = {"samples": 0} | self.settings.get("monitors", {}).get("wandb", {})
        # Version 1 saved `samples = 8` whether or not the user's config had the table.
        return table | {"samples": 0} if self.info.defaults_version == 1 else table

    @cached_property
    def launches(self) -> list[Inputs]:
        """The data, code and models of each launch. Empty for a run that recorded none."""
        return read_inputs(self.folder)

    @cached_property
    def history(self) -> History:
        return history(self.launches)

    @cached_property
    def metrics(self) -> list[Metrics]:
        """A row for each step, in order."""
        by_step = {row["step"]: row for row in read_metrics(self.folder.metrics)}
        return [by_step[step] for step in sorted(by_step)]

    def curve(self, metric: str) -> dict[int, float]:
        """Give a metric's values by step, from 0 for the starting weights."""
        if metric not in self._curves:
            first = {step: value for row in self.metrics[:1] for name, step, value in points_of(row) if name == metric}
            later = {int(row["step"]): row[metric] for row in self.metrics[1:] if metric in row}
            self._curves[metric] = dict(sorted(first.items())) | later
        return self._curves[metric]

    @cached_property
    def rollout_counts(self) -> dict[int, int]:
        """How many had been sampled by the end of each step. Empty for a run that sampled none."""
        totals = list(accumulate(int(row.get("train/rollouts", 0)) for row in self.metrics))
        steps = (int(row["step"]) for row in self.metrics)
        return {0: 0, **dict(zip(steps, totals, strict=True))} if any(totals) else {}

    def report(self, step: int, kind: ReportKind) -> Report | None:
        """Read a report. One that is damaged counts as missing, since the metrics stand without it."""
        with suppress(UserError):
            return read_report(self.folder, step, kind)
        return None

    def latest_samples(self, last_step: int) -> tuple[int, list[Sample]]:
        """Find the newest step that kept samples, and those samples. With no training, they are the last eval's."""
        for step in range(last_step, max(last_step - MAX_STEPS_WITHOUT_SAMPLES, 0), -1):
            if (report := self.report(step, "orchestrator")) and report.samples:
                return step, report.samples
        return last_step, report.samples if (report := self._eval_report(last_step)) else []

    @cached_property
    def eval_rewards(self) -> set[HeldOutReward]:
        """Those that any of its evals has."""
        names = {name for row in self.metrics[:1] for name, _, _ in points_of(row)}.union(*self.metrics[1:])
        if not (means := list(filter(HeldOutReward.METRIC.fullmatch, names))):
            return set()
        last = self._eval_report(max(max(self.curve(metric)) for metric in means))
        samplings = {*self.summary.eval_samplings, *(scores.sampling for scores in (last.scores if last else ()))}
        return {HeldOutReward.of(metric, samplings) for metric in means}

    def eval_step(self, metric: str, step: int) -> int | None:
        """Find the step of the eval that scored its weights as they were after `step`."""
        last = min(step, self.info.finished_step or step) if self.finished_early else step
        return last if last in self.curve(metric) else None

    def eval_outcomes(self, step: int, reward: HeldOutReward) -> list[Outcomes]:
        """List each source's. Empty if the run kept no scores for each prompt, as the first release did not."""
        if (report := self._eval_report(step)) is None:
            return []
        chosen = (each for each in report.scores if each.sampling == reward.sampling)
        return [Outcomes.of(each, report) for each in chosen if reward.source in ("", each.source)]

    def eval_omits_failures(self, step: int, reward: HeldOutReward) -> bool:
        """Whether its mean may leave out failed rollouts, as it did before they were recorded."""
        if not self.curve(reward.metric.removesuffix("reward/mean") + "dropped_fraction").get(step):
            return False
        return not ((report := self._eval_report(step)) and any(each.failed is not None for each in report.scores))

    @property
    def steps(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    @property
    def trains(self) -> bool:
        """A folder that `evals` wrote has evals alone."""
        return not (self.metrics and all(name.startswith(("step", "eval/", "time/eval")) for name in self.metrics[0]))

    @property
    def finished_early(self) -> bool:
        """With nothing left to learn. Its last weights then stand for those of every later step."""
        return self.info.early_finish is not None and self.info.finished_step is not None

    @property
    def has_all_steps(self) -> bool:
        return self.finished_early or self.steps >= (self.summary.max_steps or 0)

    def progress(self) -> Progress:
        """Find how far the run has got, reading little enough to ask every few seconds, and list what is damaged."""
        folder, problems = self.folder, list[str]()
        max_steps, info = None, RunInfo(prime_rl_run_id="")
        try:
            max_steps = self._summarize().max_steps
        except UserError as error:
            problems.append(str(error))
        try:
            info = self.info
        except UserError as error:
            problems.append(str(error))
        # A finished run that is resumed with more steps keeps its `finished_step` until it trains again.
        step = end = info.finished_step if info.early_finish or (info.finished_step or 0) >= (max_steps or 0) else None
        try:
            logged = last_logged_step(folder.metrics)
            if end is None or (logged, end) == (0, 1):  # `evals` counts the starting model alone as one step
                step = logged or 0
            elif (logged or 0) < end:
                problems.append(f"{folder.metrics} has no whole line for the steps after {logged or 0}.")
        except UserError as error:
            problems.append(str(error))
        written = max(map(_modified_at, (folder.marker, folder.metrics, folder.transcripts, folder.reports)))
        return Progress(step, written, max_steps, end is not None, info.early_finish, problems)

    def _summarize(self) -> SettingsSummary:
        try:
            return summarize_settings(self.settings)
        except OSError as error:
            raise UserError(f"Can't read {self.folder.config}: {error.strerror}") from error
        except (msgspec.ValidationError, AttributeError, TypeError, RecursionError) as error:  # TOML of another shape
            raise UserError(f"{self.folder.config} is damaged: {error}") from error

    def _eval_report(self, step: int) -> Report | None:
        if step not in self._eval_reports:
            self._eval_reports[step] = self.report(step, "eval")
        return self._eval_reports[step]


def _modified_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def run_folders(path: Path, depth: int = MAX_DEPTH) -> list[RunFolder]:
    """List the runs at or beneath a folder without opening them, also those that have logged nothing yet."""
    folder = RunFolder(path)
    is_ours = os.path.lexists(folder.marker)
    if is_ours and os.path.lexists(folder.metrics):
        return [folder]
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK) and path.name != folder.config.parent.name:
        return [folder]  # it may be a run, which must not vanish without a word
    children = sorted(child for child in path.glob("[!.]*") if os.path.isdir(child)) if depth else []
    return [run for child in children for run in run_folders(child, depth - 1)] or [folder] * is_ours


def require_runs(path: Path) -> Path:
    """Refuse a path that holds no runs, and resolve any other."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
    if not run_folders(path):
        raise UserError(f"{path} holds no runs. A run's folder has a run.json.")
    return path.resolve()


def find_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """Find the runs that have started at or beneath some folders: each once, and a pair's in the order of its plan."""
    runs: dict[Path, StoredRun] = {}
    for path in paths:
        if not (found := _started_runs(require_runs(path))):
            raise UserError(f"{path} holds no runs that have started, and so have a metrics.jsonl.")
        runs |= {run.folder.path: run for run in found}
    return list(runs.values())


def _started_runs(root: Path) -> list[StoredRun]:
    runs = list(map(StoredRun, run_folders(root)))
    if [run.folder.path for run in runs] == [root]:  # a dry run has no metrics, and counts if it is asked for by name
        return runs if os.path.exists(runs[0].folder.metrics) or not runs[0].pair else []
    ranked = []
    for home in dict.fromkeys(run.folder.path.parent for run in runs):
        started = [run for run in runs if run.folder.path.parent == home and os.path.exists(run.folder.metrics)]
        if pair := StoredRun(RunFolder(home)).pair:  # its warm-up run is no arm
            plan = {arm.name: index for index, arm in enumerate(pair.planned_arms())}
            ranked += [(home, plan.get(run.info.arm, len(plan)), run) for run in started if run.info.arm]
        else:
            ranked += [(run.folder.path, 0, run) for run in started]
    return [run for *_, run in sorted(ranked, key=lambda each: each[:2])]
