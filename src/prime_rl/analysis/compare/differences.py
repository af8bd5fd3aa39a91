"""Each arm's reward less its baseline's, with an interval and a verdict."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import Any, Literal

import msgspec
import numpy as np

from prime_rl.analysis.arms import Arm, Question, edited, eval_rewards, matches, steps_to_compare, unlike_scoring
from prime_rl.analysis.compare.intervals import Estimate, clear_together, estimate_difference
from prime_rl.analysis.measures import LAST_THREE, mean
from prime_rl.analysis.runs import StoredRun
from prime_rl.analysis.scores import HeldOutReward, Prompt, prompt_scores
from prime_rl.errors import UserError
from prime_rl.run.metrics import REWARD
from prime_rl.run.provenance import inputs_of_eval

TRAINING_LABEL = "Training reward, last 3 steps"
SCORE_ANEW = "To score both sides anew, run `evals RUN` on each run, and compare the results."


class Side(msgspec.Struct, frozen=True):
    """An arm's part in a difference."""

    name: str
    step: int
    reward: float  # over the seeds and prompts that were compared
    seeds: int
    runs_left_out: int  # they didn't get to that step, or the other side lacks their seed
    rollouts_to_match: int | None = None  # until its mean curve first reaches the baseline's reward


class Difference(msgspec.Struct, frozen=True):
    metric: str
    label: str
    arm: Side
    baseline: Side
    mean: float
    interval: tuple[float, float] | None  # at 95%, taken alone
    same_seeds: bool  # whether the runs were paired seed by seed
    prompts: int | None  # that every run scored. None if some run has no scores for each prompt
    prompts_left_out: int
    # It allows for all the other differences.
    verdict: Literal["ahead", "behind", "can't tell", "no verdict"] = "can't tell"
    objection: str | None = None  # why there is no verdict, and what to do

    @property
    def covers_seeds(self) -> bool:
        return min(self.arm.seeds, self.baseline.seeds) > 1

    @property
    def covers_prompts(self) -> bool:
        return (self.prompts or 0) > 1


@dataclass(frozen=True)
class RunScore:
    run: StoredRun
    step: int  # before the arm's, if the run finished early
    reward: float
    by_prompt: Mapping[Prompt, float]


@dataclass(frozen=True)
class Results:
    """Of one arm at one step."""

    arm: Arm
    step: int
    by_seed: Mapping[object, list[RunScore]]  # runs that repeat a seed count as one

    @classmethod
    def of(cls, arm: Arm, step: int, runs: Sequence[RunScore]) -> "Results":
        by_seed = defaultdict(list)
        for each in runs:
            by_seed[each.run.settings.get("seed", each.run.folder)].append(each)
        return cls(arm, step, by_seed)

    @property
    def runs(self) -> list[RunScore]:
        return [each for repeats in self.by_seed.values() for each in repeats]

    def only(self, seeds: Sequence[object]) -> "Results":
        return Results(self.arm, self.step, {seed: self.by_seed[seed] for seed in seeds})

    def scores(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """Make an array with a row for each seed. With no prompts, its one column holds the runs' means."""

        def row(each: RunScore) -> list[float]:
            return [each.by_prompt[prompt] for prompt in prompts] or [each.reward]

        return np.array([np.mean(list(map(row, repeats)), axis=0) for repeats in self.by_seed.values()])


def differences(arms: Sequence[Arm], question: Question) -> list[Difference]:
    """Compare each arm with its baseline in each held-out reward, or in the training reward if no run has an eval."""
    pairs, rewards = matches(arms, question.baseline), eval_rewards(arms)
    if not pairs and question.baseline_step is not None:  # a lone arm, against its own earlier weights
        pairs = [(arms[0], arms[0])]
    found = list(_in_evals(pairs, rewards, question) if rewards else _in_training(pairs))
    if (question.step is not None or question.baseline_step is not None) and pairs and not (rewards and found):
        steps = {step for arm in arms for run in arm.runs for each in rewards for step in run.curve(each.metric)}
        raise UserError(
            f"No arm and its baseline have evals of those steps. There are evals of: {sorted(steps) or 'none'}."
        )
    clear = iter(clear_together([estimate for each, estimate in found if not each.objection]))
    return [
        msgspec.structs.replace(each, verdict="ahead" if each.mean > 0 else "behind")
        if not each.objection and next(clear)
        else each
        for each, _ in found
    ]


def _in_evals(
    pairs: Sequence[tuple[Arm, Arm]], rewards: Sequence[HeldOutReward], question: Question
) -> Iterator[tuple[Difference, Estimate]]:
    for reward in rewards:
        for pair in pairs:
            if steps := steps_to_compare(*pair, reward.metric, question):
                yield _in_one_eval(reward, list(zip(pair, steps, strict=True)))


def _in_one_eval(reward: HeldOutReward, sides: Sequence[tuple[Arm, int]]) -> tuple[Difference, Estimate]:
    own, other = (_evals_of(arm, step, reward.metric) for arm, step in sides)
    evals = [*own, *other]
    by_prompt = prompt_scores([run.eval_outcomes(step, reward) for run, step in evals])
    scored = [
        RunScore(run, step, fmean(scores.values()) if scores else run.curve(reward.metric)[step], scores or {})
        for (run, step), scores in zip(evals, by_prompt, strict=True)
    ]
    results = Results.of(*sides[0], scored[: len(own)]), Results.of(*sides[1], scored[len(own) :])
    return _difference(reward.metric, reward.label, *results, _objection_to_evals(scored, reward))


def _evals_of(arm: Arm, step: int, metric: str) -> list[tuple[StoredRun, int]]:
    """Pair runs with their evals' steps. At an early finish, a run that merely passes that step has no result."""
    is_early_end = step == arm.steps and all(run.finished_early for run in arm.counted)
    steps = ((run, run.eval_step(metric, step)) for run in (arm.counted if is_early_end else arm.runs))
    return [(run, its_step) for run, its_step in steps if its_step is not None]


def _objection_to_evals(evals: Sequence[RunScore], reward: HeldOutReward) -> str | None:
    if _unlike_rewards(list(map(_reward_settings, evals)), reward.source):
        return f"the evals have different `rewards`. {SCORE_ANEW} Give both the same rewards."
    recorded = [inputs for each in evals if (inputs := inputs_of_eval(each.run.launches, each.step))]
    if unlike := sorted({name for pair in combinations(recorded, 2) for name in unlike_scoring(*pair)}):
        return f"the evals were scored with different data or code: {', '.join(unlike)}. {SCORE_ANEW}"
    if any(not each.by_prompt and each.run.eval_omits_failures(each.step, reward) for each in evals):
        return f"an eval left out its failed rollouts, and has no record of which they were. {SCORE_ANEW}"
    return None


def _reward_settings(scored: RunScore) -> dict[str, list[dict[str, Any]]]:
    """Find an eval's rewards: in the config if it is the last launch's, since its marks compare between machines."""
    run, inputs = scored.run, inputs_of_eval(scored.run.launches, scored.step)
    return (
        inputs.rewards if inputs and inputs.rewards != run.launches[-1].rewards else run.reward_settings(in_evals=True)
    )


def _unlike_rewards(settings: Sequence[Mapping[str, list[dict[str, Any]]]], source: str = "") -> bool:
    """Whether that source, or else any, has other rewards in one than in another. Those that are only logged may."""

    def paid(rewards: list[dict[str, Any]]) -> str:
        return str(sorted(json.dumps(each | {"name": ""}, sort_keys=True) for each in rewards if each["weight"]))

    names = {name for each in settings for name in each if source in ("", name)}
    return any(len({paid(each[name]) for each in settings if name in each}) > 1 for name in names)


def _in_training(pairs: Sequence[tuple[Arm, Arm]]) -> Iterator[tuple[Difference, Estimate]]:
    def results(arm: Arm) -> Results:
        rewards = ((run, mean(REWARD, LAST_THREE)(run.metrics)) for run in arm.counted)
        scored = [RunScore(run, run.steps, reward, {}) for run, reward in rewards if reward is not None]
        return Results.of(arm, arm.steps, scored)

    for arm, baseline in pairs:
        own, other = results(arm), results(baseline)
        if own.runs and other.runs and (arm.steps == baseline.steps or (arm.has_all_steps and baseline.has_all_steps)):
            runs = [each.run for each in (*own.runs, *other.runs)]
            yield _difference(REWARD, TRAINING_LABEL, own, other, _objection_to_training(runs))


def _objection_to_training(runs: Sequence[StoredRun]) -> str | None:
    """Say why training rewards don't compare, if they don't. They depend on all of a run's data and code."""
    if _unlike_rewards([run.reward_settings(in_evals=False) for run in runs]):
        return f"the runs have different `rewards`, and no evals. {SCORE_ANEW} Give both the same rewards."
    last = [run.launches[-1] for run in runs if run.launches]
    if unlike := edited([{name: (digest,) for name, digest in (each.data | each.code).items()} for each in last]):
        return f"the runs have no evals, and trained with different data or code: {', '.join(unlike)}. {SCORE_ANEW}"
    return None


def _difference(
    metric: str, label: str, own: Results, other: Results, objection: str | None
) -> tuple[Difference, Estimate]:
    seeds = [seed for seed in own.by_seed if seed in other.by_seed]
    # In a pair that has just begun, a seed is compared with its like. Elsewhere a lone run meets all of the other's.
    is_first_round = min(len(own.by_seed), len(other.by_seed)) == 1 and bool(own.arm.pair and other.arm.pair)
    if same_seeds := len(seeds) >= (1 if is_first_round else 2):
        own, other = own.only(seeds), other.only(seeds)
    scored = [set(each.by_prompt) for each in (*own.runs, *other.runs)]
    prompts = sorted(set.intersection(*scored))
    scores, baseline_scores = own.scores(prompts), other.scores(prompts)
    estimate = estimate_difference(scores, baseline_scores, same_seeds=same_seeds)
    if all(scored) and not prompts:  # the prompts themselves may be the difference, however many seeds agree
        estimate = Estimate(estimate.mean, components=[], num_scores=1)

    runs = [each.run for each in (*own.runs, *other.runs)]
    has_curves = not objection and all(run.rollout_counts and not edited([run.history]) for run in runs)

    def side(results: Results, its_scores: np.ndarray) -> Side:
        left_out = len(results.arm.runs) - len(results.runs)
        rollouts = _rollouts_to_match(results, other, metric) if has_curves else None
        step = max(each.step for each in results.runs)
        return Side(results.arm.name, step, float(its_scores.mean()), len(its_scores), left_out, rollouts)

    margin = None if objection else estimate.margin()
    difference = Difference(
        metric=metric,
        label=label,
        arm=side(own, scores),
        baseline=side(other, baseline_scores),
        mean=estimate.mean,
        interval=None if margin is None else (estimate.mean - margin, estimate.mean + margin),
        same_seeds=same_seeds,
        prompts=len(prompts) if all(scored) else None,
        prompts_left_out=len(set.union(*scored)) - len(prompts) if all(scored) else 0,
        verdict="no verdict" if objection else "can't tell",
        objection=objection,
    )
    return difference, estimate


def _rollouts_to_match(results: Results, baseline: Results, metric: str) -> int | None:
    """Count the rollouts until the baseline's reward is reached. None if never, or if its evals show no rise."""
    curve, target = _mean_curve(results, metric), _mean_curve(baseline, metric)
    on_the_way = [step for step in target if 0 < step < baseline.step]
    if not on_the_way or target[baseline.step] <= target.get(0, -np.inf):
        return None
    if (first := next((step for step in curve if curve[step] >= target[baseline.step]), None)) is None:
        return None
    return round(fmean(each.run.rollout_counts[min(first, each.run.steps)] for each in results.runs))


def _mean_curve(results: Results, metric: str) -> dict[int, float]:
    curves = {each.run: each.run.curve(metric) for each in results.runs}
    means = {}
    for step in sorted({results.step}.union(*curves.values())):
        values = [curve[own] for run, curve in curves.items() if (own := run.eval_step(metric, step)) is not None]
        if len(values) == len(curves):
            means[step] = fmean(values)
    return means
