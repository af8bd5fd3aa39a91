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

from prime_rl.compare.edits import History, history
from prime_rl.compare.evals import HeldOutReward, StoredEvals
from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.paired import PairedConfig, PlannedArm
from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.spec import compile_spec
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.monitors.metrics import Row, read_rows
from prime_rl.monitors.settings import train_sampling
from prime_rl.run.folder import RunFolder, stored_settings
from prime_rl.run.provenance import Inputs, read_inputs
from prime_rl.run.reports import Part, Report, Sample, read_report
from prime_rl.run.run import RunInfo

# Keys and tables that say which repeat a run is and where it went, not what it did.
LABELS = ("seed", "warm_start.seed", "run", "output_dir", "monitors", "log", "paired", "inference.port", "from_run")
MAX_STEPS_WITHOUT_SAMPLES = 100
MAX_DEPTH = 2  # an output folder, a pair in it, and the pair's runs


@dataclass(frozen=True, eq=False)
class StoredRun:
    folder: RunFolder
    info: RunInfo
    settings: dict[str, Any]
    rows: list[Row]
    launches: list[Inputs]  # empty for a run that recorded none

    @property
    def steps(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def finished_early(self) -> bool:
        """With nothing left to learn. Its last weights then stand for those of every later step."""
        return self.info.early_finish is not None and self.info.finished_step is not None

    @property
    def is_finished(self) -> bool:
        return self.finished_early or self.steps >= self.settings.get("max_steps", 0)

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

    def eval_step(self, metric: str, step: int) -> int | None:
        """The step of the eval that scored its weights as they were after `step`, if there is one."""
        last = min(step, self.info.finished_step or step) if self.finished_early else step
        return last if last in self.evals.curve(metric) else None

    @cached_property
    def history(self) -> History:
        return history(self.launches)

    @cached_property
    def config(self) -> RLConfig | SFTConfig | None:
        """None if this version can't read its settings."""
        for model in (RLConfig, SFTConfig):
            with suppress(ValidationError, UserError):
                return model.model_validate(self.settings)
        return None

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """Its settings by dotted key, without its seed and names. A key that is newer than the run has its default."""
        labels = tuple(f"{label}." for label in LABELS)
        flat = flatten(self.config.as_data() if self.config else self.settings) if self.settings else {}
        flat.pop("trainer.model", None)  # empty without LoRA, where the keys of `lora` already show the difference
        if sampling := train_sampling(self.settings):
            flat["orchestrator.train.sampling.replay"] = sampling.replays  # "unset" would hide what happened
        if isinstance(self.config, RLConfig) and (evals := self.config.orchestrator.with_eval_limit().eval):
            flat["orchestrator.eval.sampling.max_completion_tokens"] = evals.sampling.max_completion_tokens
        return {key: value for key, value in flat.items() if not f"{key}.".startswith(labels)}

    def reward_settings(self, *, in_evals: bool) -> dict[str, list[dict[str, Any]]]:
        """The `rewards` of each source. Evals with no sources of their own use those of training."""
        with suppress(UserError):
            orchestrator = self.config and compile_spec(self.config, check=False).orchestrator
            train, named = orchestrator.sources() if orchestrator else ([], [])
            sources = named if in_evals and named else train
            return {source.name: [each.model_dump(mode="json") for each in source.rewards] for source in sources}
        return {}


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
        """Whether some run is."""
        return any(run.is_finished for run in self.runs)

    @property
    def steps(self) -> int:
        return max(run.steps for run in self.counted)

    @cached_property
    def counted(self) -> list[StoredRun]:
        """The runs that got furthest or finished early. Averaging in one that was stopped would pass for spread."""
        has_early = any(run.finished_early for run in self.runs)
        others = [run for run in self.runs if not run.finished_early and (run.is_finished or not has_early)]
        furthest = max((run.steps for run in others), default=None)
        return [run for run in self.runs if run.finished_early or (run in others and run.steps == furthest)]


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """With their secrets hidden. Empty for a run that stopped before it saved them."""
    return hide_secrets(stored_settings(folder))


def pair_table(folder: RunFolder) -> PairedConfig | None:
    """None also for one that this version can't read: its arms still compare, in the order of their names."""
    with suppress(KeyError, TypeError, ValidationError):  # before there was `plain_names`, all names were plain
        return PairedConfig.model_validate({"plain_names": True} | stored_settings(folder)["paired"])
    return None


def read_run(path: Path) -> StoredRun:
    folder = RunFolder(path)
    rows = {row["step"]: row for row in read_rows(folder.metrics)}
    info = read_record(folder.marker, RunInfo)
    return StoredRun(folder, info, read_settings(folder), [rows[step] for step in sorted(rows)], read_inputs(folder))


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
    """Group by arm within a pair, and other runs if they differ only in seed and names. An edit splits a group."""
    alike: dict[object, list[StoredRun]] = {}
    for run in runs:
        path = run.folder.path
        by_settings = json.dumps(run.experiment, sort_keys=True, default=str) if run.settings else path
        alike.setdefault((path.parent, run.info.arm) if run.info.arm else by_settings, []).append(run)
    groups, paths = [], []
    for edits, group in (each for same in alike.values() for each in enumerate(_by_inputs(same))):
        suffix = "" if not (edits and group[0].info.arm) else f" (edited {edits})" if edits > 1 else " (edited)"
        groups.append(group)
        paths.append(group[0].folder.path.parent / (group_name(group) + suffix))

    # Names that clash take on the folders above them until they differ.
    depths = [1] * len(paths)
    for _ in range(max(len(path.parts) for path in paths)):
        names = [str(Path(*path.parts[-depth:])) for path, depth in zip(paths, depths, strict=True)]
        uses = Counter(names)
        depths = [depth + (uses[name] > 1) for name, depth in zip(names, depths, strict=True)]
    homes = {run.folder.path.parent for run in runs if run.info.arm}
    pairs = {home: pair_table(RunFolder(home)) for home in homes}
    return [
        Arm(name, group, pairs[group[0].folder.path.parent] if group[0].info.arm else None)
        for name, group in zip(names, groups, strict=True)
    ]


def _by_inputs(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """Runs that recorded no inputs stay with the others, unless those differ among themselves."""
    groups: dict[object, list[StoredRun]] = {}
    for run in runs:
        groups.setdefault(tuple(run.history.items()), []).append(run)
    return list(groups.values()) if len(groups.keys() - {()}) > 1 else [runs]


def group_name(runs: Sequence[StoredRun]) -> str:
    first, *others = runs
    return first.info.arm or first.folder.path.name + (f" and {len(others)} more" if others else "")


def eval_rewards(arms: Sequence[Arm]) -> list[HeldOutReward]:
    """Under each sampling: that of all sources together, and of each if there are several."""
    rewards = {reward for arm in arms for run in arm.runs for reward in run.evals.rewards()}
    sources = Counter(reward.sampling for reward in rewards if reward.source)
    repeats = {each for each in rewards if sources[each.sampling] == 1 and HeldOutReward(each.sampling) in rewards}
    return sorted(reward for reward in rewards if not reward.source or reward not in repeats)
