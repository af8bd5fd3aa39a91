"""Remarks on verdicts that are missing from a comparison, and on evals that are not like for like."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from prime_rl.compare.arms import Arm, eval_rewards
from prime_rl.compare.baselines import Question, matches
from prime_rl.compare.differences import Difference
from prime_rl.compare.runs import StoredRun
from prime_rl.run.folder import RunFolder, inner_runs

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
