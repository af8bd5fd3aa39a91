"""Grouping the runs that repeat one experiment into arms."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prime_rl.compare.runs import StoredRun
from prime_rl.compare.scores import HeldOutReward
from prime_rl.configs.paired import PairedConfig, PlannedArm
from prime_rl.run.folder import RunFolder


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
    def has_all_steps(self) -> bool:
        """Whether some run has."""
        return any(run.has_all_steps for run in self.runs)

    @property
    def steps(self) -> int:
        return max(run.steps for run in self.counted)

    @cached_property
    def counted(self) -> list[StoredRun]:
        """The runs that got furthest or finished early. Averaging in one that was stopped would pass for spread."""
        has_early = any(run.finished_early for run in self.runs)
        others = [run for run in self.runs if not run.finished_early and (run.has_all_steps or not has_early)]
        furthest = max((run.steps for run in others), default=None)
        return [run for run in self.runs if run.finished_early or (run in others and run.steps == furthest)]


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
    pairs = {home: StoredRun(RunFolder(home)).pair for home in homes}
    return [
        Arm(name, group, pairs[group[0].folder.path.parent] if group[0].info.arm else None)
        for name, group in zip(names, groups, strict=True)
    ]


def _by_inputs(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """Split runs by their data, code and models. Those that recorded none stay with the others, if those agree."""
    groups: dict[object, list[StoredRun]] = {}
    for run in runs:
        groups.setdefault(tuple(run.history.items()), []).append(run)
    return list(groups.values()) if len(groups.keys() - {()}) > 1 else [runs]


def group_name(runs: Sequence[StoredRun]) -> str:
    first, *others = runs
    return first.info.arm or first.folder.path.name + (f" and {len(others)} more" if others else "")


def eval_rewards(arms: Sequence[Arm]) -> list[HeldOutReward]:
    """List, for each sampling, the reward of all sources together, and of each if there are several."""
    rewards = {reward for arm in arms for run in arm.runs for reward in run.eval_rewards}
    sources = Counter(reward.sampling for reward in rewards if reward.source)
    repeats = {each for each in rewards if sources[each.sampling] == 1 and HeldOutReward(each.sampling) in rewards}
    return sorted(reward for reward in rewards if not reward.source or reward not in repeats)
