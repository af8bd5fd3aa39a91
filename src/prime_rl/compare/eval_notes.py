"""Remarks on evals that are missing from a comparison, or are not like for like."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from prime_rl.compare.differences import Difference
from prime_rl.compare.runs import Arm, eval_rewards

Experiment = dict[str, Any]  # settings by dotted key

SAMPLING = re.compile(r"orchestrator\.eval\.(samplings\.[^.]+|(source\.\d+\.)?sampling)\.")


def eval_notes(arms: Sequence[Arm], found: Sequence[Difference]) -> Iterator[str]:
    compared = {side.name for difference in found for side in (difference.arm, difference.baseline)}
    evaluated = [arm.counted[0].experiment for arm in arms if eval_rewards([arm])]
    if arms[1:] and evaluated and (missing := [arm.name for arm in arms if arm.name not in compared]):
        yield f"There is no verdict on {'; '.join(missing)}, for want of an eval to compare on both sides."
    if unlike := _unlike_sampling(evaluated):
        yield f"The evals sample differently, which can move a reward as much as the weights do: {', '.join(unlike)}."
    if len(set(map(_reward_functions, evaluated))) > 1:
        yield "The evals have different `rewards`, so a verdict may rest on those, and not on the weights."


def _unlike_sampling(experiments: Sequence[Experiment]) -> list[str]:
    """A further sampling is compared only among the arms that have it."""

    def values(key: str, table: str) -> set[str]:
        having = [each for each in experiments if "samplings" not in table or any(table in name for name in each)]
        return {str(each.get(key)) for each in having}

    keys = sorted({key for each in experiments for key in each})
    return [key for key in keys if (table := SAMPLING.match(key)) and len(values(key, table[0])) > 1]


def _reward_functions(experiment: Experiment) -> frozenset[tuple[str, str]]:
    """Evals with no sources of their own use those of training."""
    part = "eval" if "orchestrator.eval.source.0.name" in experiment else "train"
    pattern = re.compile(rf"orchestrator\.{part}\.source\.\d+\.rewards\.(.+)")
    return frozenset((match[1], str(value)) for key, value in experiment.items() if (match := pattern.match(key)))
