"""Which arm is compared with which, and on the weights of which steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from prime_rl.compare.arms import Arm, group_name
from prime_rl.compare.edits import edited
from prime_rl.errors import UserError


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
