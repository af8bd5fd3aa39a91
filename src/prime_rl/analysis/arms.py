"""Arms, which are the runs that repeat one experiment: how they are grouped, matched with a baseline and coloured."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prime_rl.analysis.runs import StoredRun
from prime_rl.analysis.scores import HeldOutReward
from prime_rl.configs.paired import PairedConfig, PlannedArm
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder
from prime_rl.run.provenance import History, Inputs


def edited(histories: Sequence[History]) -> list[str]:
    """List the inputs that have had more than one content among them."""
    names = sorted({name for each in histories for name in each})
    return [name for name in names if len({digest for each in histories for digest in each.get(name, ())}) > 1]


def versions(histories: Sequence[History]) -> list[dict[str, str | None]]:
    """Describe, for each history, which contents of each edited input it had, as in `version 1, then 2`."""
    found: list[dict[str, str | None]] = [{} for _ in histories]
    for name in edited(histories):
        contents = list(dict.fromkeys(digest for each in histories for digest in each.get(name, ())))
        for own, each in zip(found, histories, strict=True):
            numbers = ", then ".join(str(contents.index(digest) + 1) for digest in each.get(name, ()))
            own[f"content of {name}"] = f"version {numbers}" if numbers else None if each else "not recorded"
    return found


def unlike_scoring(one: Inputs, other: Inputs) -> list[str]:
    """List the data and code in which two evals differ, other than by a file's name or a source that one lacks."""
    if changed := [name for name in one.edited_since(other) if name in one.scoring and name in other.scoring]:
        return changed

    def only_in(inputs: Inputs, beside: Inputs) -> list[str]:
        return [name for name in inputs.scoring if inputs.digests.get(name) not in beside.digests.values()]

    own, others = only_in(one, other), only_in(other, one)
    return own + others if own and others else []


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


@dataclass(frozen=True)
class Question:
    """What the user has asked to compare. Each has a default."""

    baseline: str | None = None  # an arm, one of its runs, or a named arm of a grid
    step: int | None = None
    baseline_step: int | None = None  # unset: `step`


def baseline_first(arms: Sequence[Arm], name: str | None) -> list[Arm]:
    first = _baselines(arms := _split(arms, name), name)[0]
    return [first, *(arm for arm in arms if arm is not first)]


def _split(arms: Sequence[Arm], name: str | None) -> Sequence[Arm]:
    """Set the named run of a lone arm against the rest: runs can differ in what none records, such as a library."""
    named = [run for run in arms[0].runs if run.folder.path.name == name]
    rest = [run for run in arms[0].runs if run.folder.path.name != name]
    if len(arms) > 1 or arms[0].runs[0].info.arm or not (named and rest):
        return arms
    return [Arm(group_name(runs), runs) for runs in (named, rest)]


def matches(arms: Sequence[Arm], name: str | None) -> list[tuple[Arm, Arm]]:
    """Pair each arm with its baseline, which in a grid is the baseline arm at the same point."""
    baselines = _baselines(arms, name)
    others = [arm for arm in arms if all(arm is not baseline for baseline in baselines)]
    strays = [arm for arm in others if not any(_at_same_point(arm, baseline) for baseline in baselines)]
    alike = [(arm, baseline) for baseline in baselines for arm in others if _at_same_point(arm, baseline)]
    # Where an edit has split the baseline, an arm meets the part that had the same inputs.
    unedited = [(arm, other) for arm, other in alike if not edited([arm.runs[0].history, other.runs[0].history])]
    matched = {(arm.name, other.runs[0].info.arm) for arm, other in unedited}
    alike = [pair for pair in alike if pair in unedited or (pair[0].name, pair[1].runs[0].info.arm) not in matched]
    return alike + [(arm, baselines[0]) for arm in strays]


def _baselines(arms: Sequence[Arm], name: str | None) -> list[Arm]:
    if name is not None and not _called(arms, name):
        raise UserError(f"There is no arm {name!r} to be the baseline. The arms: {'; '.join(a.name for a in arms)}")
    first = arms[0]
    names = (name, first.pair and first.pair.baseline, first.planned and first.planned.named_arm, first.name)
    found = next(called for each in names if each and (called := _called(arms, each)))
    return found if len(found) < len(arms) else found[:1]


def _called(arms: Sequence[Arm], name: str) -> list[Arm]:
    def names(arm: Arm) -> list[str | None]:
        in_pair = [arm.planned.name, arm.planned.named_arm] if arm.planned else []
        return [arm.name, *in_pair, *(run.folder.path.name for run in arm.runs)]

    return [arm for arm in arms if name in names(arm)]


def _at_same_point(arm: Arm, other: Arm) -> bool:
    if not (arm.planned and other.planned) or arm.home != other.home:
        return False
    return all(other.planned.point.get(key, value) == value for key, value in arm.planned.point.items())


def steps_to_compare(arm: Arm, baseline: Arm, metric: str, question: Question) -> tuple[int, int] | None:
    """Choose the last eval of each or, to be fair while one is still training, the last that both have had."""
    own, other = ({step for run in each.runs for step in run.curve(metric)} for each in (arm, baseline))
    if not (own and other):
        return None

    def has(side: Arm, step: int) -> bool:
        return any(run.eval_step(metric, step) is not None for run in side.runs)

    def last(side: Arm, steps: set[int]) -> int:
        return max({step for run in side.counted for step in run.curve(metric)} or steps)

    if question.step is not None or question.baseline_step is not None:
        step = last(arm, own) if question.step is None else question.step
        wanted = step, step if question.baseline_step is None else question.baseline_step
        return wanted if has(arm, wanted[0]) and has(baseline, wanted[1]) else None
    if (arm.has_all_steps and baseline.has_all_steps) or not (arm.trains and baseline.trains):
        return last(arm, own), last(baseline, other)
    shared = max((step for step in own | other if has(arm, step) and has(baseline, step)), default=0)
    return (shared, shared) if shared else None


COLORS = (
    *("#2f6fed", "#e8710a", "#12a37f", "#c44fd0", "#d9a400", "#e5484d", "#20a8c9", "#7d8597"),
    *("#7cb518", "#f28cb1", "#9c6644", "#6741d9"),
)


def color_numbers(pair: PairedConfig | None, arms: Iterable[str]) -> dict[str, int]:
    """Number a pair's arms in the order of its plan, so that none moves when another starts or becomes the baseline."""
    planned = [arm.name for arm in pair.planned_arms()] if pair else []
    return {name: number for number, name in enumerate(dict.fromkeys([*planned, *arms]))}
