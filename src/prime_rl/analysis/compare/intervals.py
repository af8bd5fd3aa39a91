"""Intervals for a difference in reward, where both the seeds and the prompts are samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05
ROUNDING = 1e-9  # of the largest score


@dataclass(frozen=True)
class VarianceComponent:
    """What one source of chance adds to the variance of the mean."""

    variance: float
    degrees_of_freedom: int

    def margin(self, alpha: float) -> float:
        return -float(stdtrit(self.degrees_of_freedom, alpha / 2)) * math.sqrt(self.variance)


@dataclass(frozen=True)
class Estimate:
    mean: float
    components: list[VarianceComponent]  # none, if there is one score or all are alike
    num_scores: int
    # Over the prompts alone. A few seeds can agree by luck, and must not narrow that.
    least: VarianceComponent | None = None

    def margin(self, alpha: float = ALPHA) -> float | None:
        """Compute half the interval's width. Pooled degrees of freedom would be too narrow with few seeds."""
        together = math.hypot(*(each.margin(alpha) for each in self.components))
        return max(together, self.least.margin(alpha) if self.least else 0) or None

    def is_clear(self, alpha: float = ALPHA) -> bool:
        """Whether it can be told from zero. Scores that are all alike have no interval, and get a sign test."""
        if (margin := self.margin(alpha)) is None:
            return self.mean != 0 and 0.5 ** (self.num_scores - 1) < alpha
        return abs(self.mean) > margin


def estimate_difference(arm: np.ndarray, baseline: np.ndarray, *, same_seeds: bool) -> Estimate:
    """Estimate `arm - baseline`. Each has a row for each seed, and a column for each prompt or one of runs' means.

    A score is taken to be a mean, plus an effect of its seed, plus one of its prompt, plus noise. Every seed meets the
    same prompts, so more seeds don't average the prompts' effects away, nor more prompts the seeds'. Each gives a
    component of the variance, with degrees of freedom of its own.
    """
    terms = [arm - baseline] if same_seeds else [arm, -baseline]
    by_prompt = np.sum([term.mean(axis=0) for term in terms], axis=0)
    components = [_variance_of_mean(term.mean(axis=1)) for term in terms if len(term) > 1]
    prompts = _variance_of_mean(by_prompt) if len(by_prompt) > 1 else None
    if prompts:  # the noise shows in the seeds' means and in the prompts' means, and must count once
        components.append(VarianceComponent(prompts.variance - sum(map(_noise, terms)), prompts.degrees_of_freedom))
    rounding = ROUNDING * max(np.abs(arm).max(), np.abs(baseline).max())
    mean = float(by_prompt.mean())
    return Estimate(
        mean=mean if abs(mean) > rounding else 0.0,
        components=[each for each in components if each.variance > rounding**2],
        num_scores=min(arm.size, baseline.size),
        least=prompts if prompts and prompts.variance > rounding**2 else None,
    )


def _variance_of_mean(values: np.ndarray) -> VarianceComponent:
    return VarianceComponent(float(values.var(ddof=1)) / len(values), len(values) - 1)


def _noise(scores: np.ndarray) -> float:
    """Estimate the variance that neither seeds nor prompts explain. With one seed it stays with the prompts."""
    seeds, prompts = scores.shape
    if seeds == 1:
        return 0.0
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    return float((residuals**2).sum()) / ((seeds - 1) * (prompts - 1) * scores.size)


def clear_together(estimates: Sequence[Estimate]) -> list[bool]:
    """Decide which differ from zero, with a chance of at most `ALPHA` that any of them is luck: Holm's method."""
    clear = [False] * len(estimates)
    while (undecided := clear.count(False)) and (
        found := [
            index for index, each in enumerate(estimates) if not clear[index] and each.is_clear(ALPHA / undecided)
        ]
    ):
        for index in found:
            clear[index] = True
    return clear
