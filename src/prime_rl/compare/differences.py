"""Each arm's reward less its baseline's, with an interval and a verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import msgspec
import numpy as np

from prime_rl.compare.baselines import Question, matches, steps_to_compare
from prime_rl.compare.evals import HeldOutReward, Prompt
from prime_rl.compare.intervals import Estimate, clear_together, estimate_difference
from prime_rl.compare.measures import LAST_THREE, mean
from prime_rl.compare.runs import Arm, StoredRun, eval_rewards
from prime_rl.errors import UserError
from prime_rl.monitors.metrics import REWARD

TRAINING_LABEL = "Training reward, last 3 steps"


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
    verdict: Literal["ahead", "behind", "can't tell"] = "can't tell"  # allows for all the other differences

    @property
    def covers_seeds(self) -> bool:
        return min(self.arm.seeds, self.baseline.seeds) > 1

    @property
    def covers_prompts(self) -> bool:
        return (self.prompts or 0) > 1


@dataclass(frozen=True)
class Scored:
    run: StoredRun
    reward: float
    by_prompt: Mapping[Prompt, float]


@dataclass(frozen=True)
class Results:
    """Of one arm at one step."""

    arm: Arm
    step: int
    by_seed: Mapping[object, list[Scored]]  # runs that repeat a seed count as one

    @classmethod
    def of(cls, arm: Arm, step: int, runs: Sequence[Scored]) -> "Results":
        by_seed = defaultdict(list)
        for each in runs:
            by_seed[each.run.settings.get("seed", each.run.folder)].append(each)
        return cls(arm, step, by_seed)

    @property
    def runs(self) -> list[Scored]:
        return [each for repeats in self.by_seed.values() for each in repeats]

    def only(self, seeds: Sequence[object]) -> "Results":
        return Results(self.arm, self.step, {seed: self.by_seed[seed] for seed in seeds})

    def scores(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """A row for each seed. With no prompts, its one column holds the runs' means."""

        def row(each: Scored) -> list[float]:
            return [each.by_prompt[prompt] for prompt in prompts] or [each.reward]

        return np.array([np.mean(list(map(row, repeats)), axis=0) for repeats in self.by_seed.values()])


def differences(arms: Sequence[Arm], question: Question) -> list[Difference]:
    """In each held-out reward, or in the training reward if no run has an eval."""
    pairs, rewards = matches(arms, question.baseline), eval_rewards(arms)
    if not pairs and question.baseline_step is not None:  # a lone arm, against its own earlier weights
        pairs = [(arms[0], arms[0])]
    found = list(_in_evals(pairs, rewards, question) if rewards else _in_training(pairs))
    if (question.step is not None or question.baseline_step is not None) and pairs and not (rewards and found):
        steps = {step for arm in arms for run in arm.runs for each in rewards for step in run.evals.curve(each.metric)}
        raise UserError(
            f"No arm and its baseline have evals of those steps. There are evals of: {sorted(steps) or 'none'}."
        )
    clear = clear_together([estimate for _, estimate in found])
    return [
        msgspec.structs.replace(each, verdict="ahead" if each.mean > 0 else "behind") if is_clear else each
        for (each, _), is_clear in zip(found, clear, strict=True)
    ]


def _in_evals(
    pairs: Sequence[tuple[Arm, Arm]], rewards: Sequence[HeldOutReward], question: Question
) -> Iterator[tuple[Difference, Estimate]]:
    def results(arm: Arm, step: int, reward: HeldOutReward) -> Results:
        curves = ((run, run.evals.curve(reward.metric)) for run in arm.runs)
        runs = [Scored(run, curve[step], run.evals.scores(step, reward)) for run, curve in curves if step in curve]
        return Results.of(arm, step, runs)

    for reward in rewards:
        for arm, baseline in pairs:
            if steps := steps_to_compare(arm, baseline, reward.metric, question):
                own, other = results(arm, steps[0], reward), results(baseline, steps[1], reward)
                yield _difference(reward.metric, reward.label, own, other)


def _in_training(pairs: Sequence[tuple[Arm, Arm]]) -> Iterator[tuple[Difference, Estimate]]:
    def results(arm: Arm) -> Results:
        rewards = ((run, mean(REWARD, LAST_THREE)(run.rows)) for run in arm.counted)
        return Results.of(arm, arm.steps, [Scored(run, reward, {}) for run, reward in rewards if reward is not None])

    for arm, baseline in pairs:
        own, other = results(arm), results(baseline)
        if own.runs and other.runs and (arm.steps == baseline.steps or (arm.is_finished and baseline.is_finished)):
            yield _difference(REWARD, TRAINING_LABEL, own, other)


def _difference(metric: str, label: str, own: Results, other: Results) -> tuple[Difference, Estimate]:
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
        estimate = Estimate(estimate.mean, parts=[], num_scores=1)

    is_counted = all(each.run.rollouts for each in (*own.runs, *other.runs))

    def side(results: Results, its_scores: np.ndarray) -> Side:
        left_out = len(results.arm.runs) - len(results.runs)
        rollouts = _rollouts_to_match(results, other, metric) if is_counted else None
        return Side(results.arm.name, results.step, float(its_scores.mean()), len(its_scores), left_out, rollouts)

    margin = estimate.margin()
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
    )
    return difference, estimate


def _rollouts_to_match(results: Results, baseline: Results, metric: str) -> int | None:
    """None if it never does, or if the baseline has no rise to match or no evals on the way to show it."""
    curve, target = _mean_curve(results, metric), _mean_curve(baseline, metric)
    on_the_way = [step for step in target if 0 < step < baseline.step]
    if not on_the_way or target[baseline.step] <= target.get(0, -np.inf):
        return None
    if (first := next((step for step in curve if curve[step] >= target[baseline.step]), None)) is None:
        return None
    return round(fmean(each.run.rollouts[first] for each in results.runs))


def _mean_curve(results: Results, metric: str) -> dict[int, float]:
    first, *others = curves = [each.run.evals.curve(metric) for each in results.runs]
    return {step: fmean(curve[step] for curve in curves) for step in first if all(step in curve for curve in others)}
