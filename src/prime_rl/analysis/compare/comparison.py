"""A comparison as data, with its notes. `comparison.json` holds it, and every table is drawn from it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import Any

import msgspec

from prime_rl.analysis.arms import Arm, Question, edited, eval_rewards, matches, versions
from prime_rl.analysis.compare.differences import Difference, differences
from prime_rl.analysis.measures import FURTHER_EVAL, sections_with
from prime_rl.analysis.runs import StoredRun
from prime_rl.configs.secrets import MARK
from prime_rl.files.records import Record
from prime_rl.run.folder import RunFolder, inner_runs
from prime_rl.run.settings import train_sampling

COMPARISON_FILE, REPORT_FILE = "comparison.json", "report.html"
MAX_HISTOGRAM_STEPS = 200  # of each run, evenly spaced


class Figure(msgspec.Struct, frozen=True):
    mean: float
    spread: float | None  # the sample standard deviation, given two runs or more
    values: list[float]
    difference: float | None = None  # from the first arm
    within_spread: bool | None = None  # whether it is at most the sum of the two spreads, if both have one


class RunSummary(msgspec.Struct, frozen=True):
    path: str
    id: str
    arm: str | None
    seed: int | None
    steps: int
    max_steps: int | None
    counted: bool


class ArmSummary(msgspec.Struct, frozen=True):
    name: str
    runs: list[RunSummary]
    settings: dict[str, Any]  # those in which the arms differ, and the inputs that were edited; None is unset
    figures: dict[str, Figure]
    mask_histogram: dict[int, int]


class Comparison(Record, frozen=True, kw_only=True):
    arms: list[ArmSummary]
    notes: list[str]
    differences: list[Difference] = []
    missing_verdicts: list[str] = []  # the notes that say why an arm has none

    @property
    def samplings(self) -> list[str]:
        """The further ones that any arm's evals have."""
        keys = {key for arm in self.arms for key in arm.figures if key.startswith(FURTHER_EVAL)}
        return sorted(key.removeprefix(FURTHER_EVAL) for key in keys)


def compare(arms: Sequence[Arm], question: Question | None = None) -> Comparison:
    experiments = [arm.counted[0].experiment for arm in arms]
    keys = sorted({key for experiment in experiments for key in experiment})
    differing = [key for key in keys if any(other.get(key) != experiments[0].get(key) for other in experiments)]
    summaries: list[ArmSummary] = []
    contents = versions([next((run.history for run in arm.runs if run.history), {}) for arm in arms])
    for arm, experiment, content in zip(arms, experiments, contents, strict=True):
        summary = ArmSummary(
            name=arm.name,
            runs=[summarize_run(run, arm) for run in arm.runs],
            settings=content | {key: experiment.get(key) for key in differing},
            figures=figures(arm, summaries[0].figures if summaries else {}),
            mask_histogram=mask_histogram(arm),
        )
        summaries.append(summary)
    found = differences(arms, question := question or Question())
    missing = missing_verdicts(arms, question, found)
    notes = [*progress_notes(arms), *support_notes(arms), *spread_notes(summaries), *eval_notes(arms)]
    notes += [*input_notes(arms, summaries, found), *missing]
    return Comparison(arms=summaries, notes=notes, differences=found, missing_verdicts=missing)


def summarize_run(run: StoredRun, arm: Arm) -> RunSummary:
    return RunSummary(
        path=str(run.folder.path),
        id=run.info.prime_rl_run_id,
        arm=run.info.arm,
        seed=run.summary.seed,
        steps=run.steps,
        max_steps=run.summary.max_steps if run.trains else None,
        counted=run in arm.counted,
    )


def figures(arm: Arm, baseline: dict[str, Figure]) -> dict[str, Figure]:
    found = {}
    samplings = sorted({reward.sampling for reward in eval_rewards([arm])} - {""})
    for measure in chain(*sections_with(samplings).values()):
        values = [value for run in arm.counted if (value := measure.summarize(run.metrics)) is not None]
        if values:
            found[measure.key] = figure(values, baseline.get(measure.key))
    return found


def figure(values: list[float], baseline: Figure | None) -> Figure:
    mean, spread = fmean(values), stdev(values) if len(values) > 1 else None
    if baseline is None:
        return Figure(mean, spread, values)
    difference = mean - baseline.mean
    within = None if spread is None or baseline.spread is None else abs(difference) <= spread + baseline.spread
    return Figure(mean, spread, values, difference, within)


def mask_histogram(arm: Arm) -> dict[int, int]:
    total: Counter[int] = Counter()
    for run in arm.counted:
        for row in run.metrics[:: math.ceil(len(run.metrics) / MAX_HISTOGRAM_STEPS) or 1]:
            if report := run.report(int(row["step"]), "orchestrator"):
                total.update(report.mask_histogram)
    return {size: count for size, count in sorted(total.items()) if count}


def size_range(bound: int) -> str:
    """Label a bin of the histogram with the sizes that it holds."""
    return str(bound) if bound <= 2 else f"{bound // 2 + 1}-{bound}"


def mask_shares(arms: Sequence[ArmSummary]) -> tuple[list[int], dict[int, list[float]]]:
    """Give the bins' bounds, and by the index of each arm that has masks, the fraction of them in each bin."""
    largest = max((size for arm in arms for size in arm.mask_histogram), default=0)
    bounds = [2**power for power in range(largest.bit_length())]
    totals = [sum(arm.mask_histogram.values()) for arm in arms]
    return bounds, {
        index: [arms[index].mask_histogram.get(bound, 0) / total for bound in bounds]
        for index, total in enumerate(totals)
        if total
    }


def progress_notes(arms: Sequence[Arm]) -> Iterator[str]:
    for arm in arms:
        for run in (run for run in arm.runs if run.trains):
            name, planned = run.folder.path.name, run.summary.max_steps or 0
            left_out = f" It is left out of the figures of {arm.name}." if run not in arm.counted else ""
            if run.finished_early:
                reason = str(run.info.early_finish).rstrip(".")
                yield f"{name} finished early, at step {run.steps} of {planned}: {reason}."
            elif not run.steps:
                yield f"{name} has no steps yet.{left_out}"
            elif run.steps < planned:
                yield f"{name} is unfinished: {run.steps} of {planned} steps.{left_out}"
            elif left_out:
                yield f"{name} has only {run.steps} steps.{left_out}"
        first, *others = (run.experiment for run in arm.counted)
        if mixed := sorted({key for other in others for key in first | other if first.get(key) != other.get(key)}):
            yield f"The runs of {arm.name} differ in more than their seed: {', '.join(mixed)}."
    full = [run for arm in arms for run in arm.counted if run.steps and run.trains and not run.finished_early]
    if len({run.steps for run in full}) > 1:
        yield "The arms have run different numbers of steps, so their figures are not like for like."


def input_notes(arms: Sequence[Arm], summaries: Sequence[ArmSummary], found: Sequence[Difference]) -> Iterator[str]:
    runs = [run for arm in arms for run in arm.runs]
    for run in runs:
        if names := edited([run.history]):
            yield f"{run.folder.path.name} was resumed after an edit to: {', '.join(names)}."
    unrecorded = [run for run in runs if not run.launches or run.launches[0].start_step]
    if unrecorded and (found or runs[1:]):
        who = f"{len(unrecorded)} runs" if unrecorded[3:] else ", ".join(run.folder.path.name for run in unrecorded)
        yield f"There is no record of the data, code and models of {who}, so an edit to those would not show."
    if any(MARK.search(str(arm.settings)) for arm in summaries):
        yield (
            "A hidden value is in its run's configs/resolved.toml, which only the owner can read. "
            "The runs of two owners have different marks even for the same value."
        )


def support_notes(arms: Sequence[Arm]) -> Iterator[str]:
    supports: dict[str, list[str]] = {}
    for arm in arms:
        if arm.trains and (sampling := train_sampling(arm.counted[0].settings)):
            bounds = {"top_p": sampling.top_p % 1, "top_k": max(sampling.top_k_bound, 0), "min_p": sampling.min_p}
            masks = f"the masks of {', '.join(f'{name} {value:g}' for name, value in bounds.items() if value)}"
            supports.setdefault(masks if sampling.replays else "the whole vocabulary", []).append(arm.name)
    if len(supports) > 1:
        who = (", ".join(names) if len(names) < 4 else f"{len(names)} arms" for names in supports.values())
        listed = "; ".join(f"{support} ({names})" for support, names in zip(supports, who, strict=True))
        yield f"The entropies are over different supports: {listed}. Compare the whole-vocabulary entropy instead."


def spread_notes(arms: Sequence[ArmSummary]) -> Iterator[str]:
    first, *others = arms
    if any(figure.spread is not None for arm in arms for figure in arm.figures.values()):
        marked = f" ≈ marks a difference from {first.name} that is within the spread." if others else ""
        yield f"± is the standard deviation over seeds.{marked}"
    if not others and len({run.seed for run in first.runs}) < len(first.runs):
        yield "These runs have the same settings and seed. To compare one with the rest, name it as --baseline."
    alone = [arm.name for arm in arms if arm.figures and sum(run.counted for run in arm.runs) == 1]
    if others and alone:
        who = "Each arm has one run" if len(alone) == len(arms) else f"There is only one run of {', '.join(alone)}"
        yield f"{who}, so a difference can't be told from the spread over seeds."


Experiment = dict[str, Any]  # settings by dotted key

SAMPLING = re.compile(r"orchestrator\.eval\.(samplings\.[^.]+|(source\.\d+\.)?sampling)\.")


def missing_verdicts(arms: Sequence[Arm], question: Question, found: Sequence[Difference]) -> list[str]:
    """Write a sentence for each cause, with the arms that it leaves without a verdict."""
    names: dict[str, list[str]] = defaultdict(list)
    compared = {(each.arm.name, each.baseline.name) for each in found}
    for arm, baseline in matches(arms, question.baseline):
        if (arm.name, baseline.name) not in compared:
            names[_why_not_compared(arm, baseline, has_evals=bool(eval_rewards(arms)))].append(arm.name)
    for each in found:
        if each.objection:
            names[each.objection].append(each.arm.name)
    for arm in {arm.home: arm for arm in arms}.values():
        begun = (
            {re.sub(r"-seed\d+$", "", run.path.name) for run in inner_runs(RunFolder(arm.home))} if arm.pair else set()
        )
        begun |= {run.info.arm or "" for other in arms for run in other.runs}
        planned = [each.name for each in arm.pair.planned_arms()] if arm.pair and arm.planned else []
        if waiting := [name for name in planned if name not in begun]:
            names["no run has started."] += waiting
    return [f"There is no verdict on {'; '.join(dict.fromkeys(its))}, because {why}" for why, its in names.items()]


def _why_not_compared(arm: Arm, baseline: Arm, *, has_evals: bool) -> str:
    for each in (arm, baseline):
        if each.trains and not each.steps:
            return f"{each.name} has no steps yet."
    for each in (arm, baseline):
        if each.trains and not each.has_all_steps:
            state = f"{each.name} is unfinished, at step {each.steps} of {each.counted[0].summary.max_steps}"
            lack = "have no eval after step 0 in common" if has_evals else "have no evals to compare on the way"
            return f"{state}, and the two sides {lack}."
    return f"it and {baseline.name} don't both have {'an eval to compare' if has_evals else 'a reward'}."


def eval_notes(arms: Sequence[Arm]) -> Iterator[str]:
    evaluated = [arm.counted[0].experiment for arm in arms if eval_rewards([arm])]
    if unlike := _unlike_sampling(evaluated):
        yield f"The evals sample differently, which can move a reward as much as the weights do: {', '.join(unlike)}."
    if flattered := [run.folder.path.name for arm in arms for run in arm.runs if _omits_failures(run)]:
        yield (
            f"The held-out rewards that {', '.join(flattered)} logged leave out failed rollouts, "
            "so the table and the curves flatter them. The verdicts count those rollouts."
        )


def _omits_failures(run: StoredRun) -> bool:
    return any(run.eval_omits_failures(step, each) for each in run.eval_rewards for step in run.curve(each.metric))


def _unlike_sampling(experiments: Sequence[Experiment]) -> list[str]:
    """List the sampling keys that differ. A further sampling is compared only among the arms that have it."""

    def values(key: str, table: str) -> set[str]:
        having = [each for each in experiments if "samplings" not in table or any(table in name for name in each)]
        return {str(each.get(key)) for each in having}

    keys = sorted({key for each in experiments for key in each})
    return [key for key in keys if (table := SAMPLING.match(key)) and len(values(key, table[0])) > 1]
