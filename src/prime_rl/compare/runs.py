"""Finding stored runs, and grouping those that repeat one experiment into arms."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prime_rl.compare.evals import HeldOutReward, StoredEvals
from prime_rl.configs.commands import ServerOnlyConfig, SFTConfig
from prime_rl.configs.paired import PairedConfig, PlannedArm
from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.monitors.metrics import Row, read_rows
from prime_rl.monitors.settings import train_sampling
from prime_rl.run.folder import RunFolder, stored_settings
from prime_rl.run.reports import Part, Report, Sample, read_report
from prime_rl.run.run import RunInfo

# Keys and tables that say which repeat a run is and where it went, not what it did.
LABELS = ("seed", "warm_start.seed", "run", "output_dir", "monitors", "log", "paired", "inference.port", "from_run")
MAX_STEPS_WITHOUT_SAMPLES = 100
MAX_DEPTH = 2  # an output folder, a pair in it, and the pair's runs


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    info: RunInfo
    settings: dict[str, Any]
    rows: list[Row]

    @property
    def steps(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def trains(self) -> bool:
        """A folder that `evals` wrote has evals alone."""
        return not self.rows or not all(name.startswith(("step", "eval/", "time/eval")) for name in self.rows[0])

    @cached_property
    def evals(self) -> StoredEvals:
        return StoredEvals(self.folder, self.rows, self.settings)

    @cached_property
    def rollouts(self) -> dict[int, int]:
        """How many had been played by the end of each step. Empty for a run that played none."""
        totals = list(accumulate(int(row.get("train/rollouts", 0)) for row in self.rows))
        return {0: 0, **{int(row["step"]): n for row, n in zip(self.rows, totals, strict=True)}} if any(totals) else {}

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """Its settings by dotted key, without its seed and names."""
        labels = tuple(f"{label}." for label in LABELS)
        flat = flatten(_with_defaults(self.settings)) if self.settings else {}
        flat.pop("trainer.model", None)  # empty without LoRA, where the keys of `lora` already show the difference
        if sampling := train_sampling(self.settings):
            flat["orchestrator.train.sampling.replay"] = sampling.replays  # "unset" would hide what happened
        return {key: value for key, value in flat.items() if not f"{key}.".startswith(labels)}


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """A key that is newer than a run had its default there, and is no difference from a run that stored it."""
    for model in (ServerOnlyConfig, SFTConfig):
        with suppress(ValidationError, UserError):
            return model.model_validate(settings).as_data()
    return settings


@dataclass(frozen=True)
class Arm:
    name: str
    runs: list[StoredRun]
    pair: PairedConfig | None = None  # the table of the paired run that it is from

    @property
    def home(self) -> Path:
        return self.runs[0].folder.path.parent

    @cached_property
    def planned(self) -> PlannedArm | None:
        arms = self.pair.planned_arms() if self.pair else []
        return next((arm for arm in arms if arm.name == self.runs[0].info.arm), None)

    @property
    def trains(self) -> bool:
        return self.runs[0].trains

    @property
    def is_finished(self) -> bool:
        """Whether some run has done all its steps."""
        return any(run.steps >= run.settings.get("max_steps", 0) for run in self.runs)

    @property
    def steps(self) -> int:
        return max(run.steps for run in self.runs)

    @property
    def counted(self) -> list[StoredRun]:
        """The runs that got furthest. Averaging in one that stopped early would pass for spread."""
        return [run for run in self.runs if run.steps == self.steps]


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """Empty for a run that stopped before it saved them."""
    return hide_secrets(stored_settings(folder))


def pair_table(folder: RunFolder) -> PairedConfig | None:
    """None also for one that this version can't read: its arms still compare, in the order of their names."""
    with suppress(KeyError, ValidationError):
        return PairedConfig.model_validate(stored_settings(folder)["paired"])  # an arm `one_token` is no secret
    return None


def read_run(path: Path) -> StoredRun:
    folder = RunFolder(path)
    rows = {row["step"]: row for row in read_rows(folder.metrics)}
    info = read_record(folder.marker, RunInfo)
    return StoredRun(folder, info, read_settings(folder), [rows[step] for step in sorted(rows)])


def rollout_report(folder: RunFolder, step: int, part: Part = "orchestrator") -> Report | None:
    """Reports hold only the histogram and the samples, so a comparison goes on without one that is lost."""
    with suppress(UserError):
        return read_report(folder, step, part)
    return None


def latest_samples(folder: RunFolder, last_step: int) -> tuple[int, list[Sample]]:
    """The newest step that kept samples, and those samples. With no training, those of the last eval."""
    for step in range(last_step, max(last_step - MAX_STEPS_WITHOUT_SAMPLES, 0), -1):
        if (report := rollout_report(folder, step)) and report.samples:
            return step, report.samples
    evaluated = rollout_report(folder, last_step, "eval")
    return last_step, evaluated.samples if evaluated else []


def runs_beneath(path: Path, depth: int = MAX_DEPTH) -> list[StoredRun]:
    folder = RunFolder(path)
    is_ours = os.path.isfile(folder.marker)
    if is_ours and folder.metrics.exists():
        return [read_run(path)]
    children = sorted(child for child in path.glob("[!.]*") if child.is_dir()) if depth else []
    runs = [run for child in children for run in runs_beneath(child, depth - 1)]
    if is_ours and (pair := pair_table(folder)):
        order: dict[str | None, int] = {arm.name: index for index, arm in enumerate(pair.planned_arms())}
        arms = [run for run in runs if run.info.arm]  # a pair's warm-up run is no arm
        return sorted(arms, key=lambda run: order.get(run.info.arm, len(order)))
    # A dry run leaves a folder with no metrics, which counts only if it was asked for by name.
    return runs or ([read_run(path)] if is_ours and depth == MAX_DEPTH else [])


def find_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """The runs at or beneath some folders, each once, in the order given."""
    runs: dict[Path, StoredRun] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
        if not (found := runs_beneath(path.resolve())):
            raise UserError(f"{path} holds no runs. A run's folder has a run.json and a metrics.jsonl.")
        runs.update({run.folder.path: run for run in found})
    return list(runs.values())


def group_arms(runs: Sequence[StoredRun]) -> list[Arm]:
    """Group by arm within a pair. Other runs are grouped if they differ only in seed and names."""
    groups: dict[object, list[StoredRun]] = {}
    for run in runs:
        path = run.folder.path
        by_settings = json.dumps(run.experiment, sort_keys=True, default=str) if run.settings else path
        groups.setdefault((path.parent, run.info.arm) if run.info.arm else by_settings, []).append(run)

    # Names that clash take on the folders above them until they differ.
    paths = [group[0].folder.path.parent / group_name(group) for group in groups.values()]
    depths = [1] * len(paths)
    for _ in range(max(len(path.parts) for path in paths)):
        names = [str(Path(*path.parts[-depth:])) for path, depth in zip(paths, depths, strict=True)]
        uses = Counter(names)
        depths = [depth + (uses[name] > 1) for name, depth in zip(names, depths, strict=True)]
    homes = {run.folder.path.parent for run in runs if run.info.arm}
    pairs = {home: pair_table(RunFolder(home)) for home in homes}
    return [
        Arm(name, group, pairs[group[0].folder.path.parent] if group[0].info.arm else None)
        for name, group in zip(names, groups.values(), strict=True)
    ]


def group_name(runs: Sequence[StoredRun]) -> str:
    first, *others = runs
    return first.info.arm or first.folder.path.name + (f" and {len(others)} more" if others else "")


def eval_rewards(arms: Sequence[Arm]) -> list[HeldOutReward]:
    """Under each sampling: that of all sources together, and of each if there are several."""
    rewards = {reward for arm in arms for run in arm.runs for reward in run.evals.rewards()}
    sources = Counter(reward.sampling for reward in rewards if reward.source)
    return sorted(reward for reward in rewards if not reward.source or sources[reward.sampling] > 1)
