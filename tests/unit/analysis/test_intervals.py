"""The intervals against SciPy where it has the same test, and their coverage by simulation."""

import numpy as np
import pytest
from scipy import stats

from prime_rl.analysis.compare.intervals import Estimate, VarianceComponent, clear_together, estimate_difference

TRIALS = 1000
# Three standard errors of the simulation below 95%.
LEAST_COVERAGE = 0.95 - 3 * (0.95 * 0.05 / TRIALS) ** 0.5


def scores(rng, seeds, prompts, by_seed, by_prompt, noise=0.2):
    effects = rng.normal(0, by_seed, (seeds, 1)) + rng.normal(0, by_prompt, (1, prompts))
    return effects + rng.normal(0, noise, (seeds, prompts))


def coverage(estimates, truth=0):
    return np.mean([abs(each.mean - truth) <= (each.margin() or 0) for each in estimates])


@pytest.mark.parametrize("shape", [(5, 1), (1, 40)])
def test_over_seeds_alone_or_prompts_alone_it_is_the_paired_t_interval(shape):
    arm, baseline = np.random.default_rng(0).random((2, *shape))
    estimate = estimate_difference(arm, baseline, same_seeds=True)
    expected = stats.ttest_rel(arm.ravel(), baseline.ravel()).confidence_interval()
    assert (estimate.mean - estimate.margin(), estimate.mean + estimate.margin()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("seeds", "by_seed", "by_prompt"), [(2, 0.02, 0.2), (3, 0.1, 0), (5, 0, 0), (5, 0, 0.3), (5, 0.06, 0.2)]
)
def test_it_covers_the_truth_whether_seeds_or_prompts_matter(seeds, by_seed, by_prompt):
    rng = np.random.default_rng(0)
    shared = scores(rng, seeds, 32, 1, 1)  # what pairing is there to remove
    arms = [shared + 0.1 + scores(rng, seeds, 32, by_seed, by_prompt) for _ in range(TRIALS)]
    estimates = [estimate_difference(arm, shared, same_seeds=True) for arm in arms]
    assert LEAST_COVERAGE < coverage(estimates, 0.1) < 0.99
    # No wider than Student's t would make it, were the whole variance known to come from the seeds.
    error = (by_seed**2 / seeds + by_prompt**2 / 32 + 0.2**2 / (seeds * 32)) ** 0.5
    assert np.mean([each.margin() for each in estimates]) < 1.05 * stats.t.ppf(0.975, seeds - 1) * error


def test_leaving_out_either_effect_would_not_cover():
    rng = np.random.default_rng(0)
    arms = [scores(rng, 5, 32, 0.1, 0.3) for _ in range(TRIALS)]
    for axis in (0, 1):
        means = [arm.mean(axis, keepdims=True) for arm in arms]
        assert coverage(estimate_difference(mean, 0 * mean, same_seeds=True) for mean in means) < 0.92


@pytest.mark.parametrize("same_seeds", [True, False])
def test_it_covers_rewards_of_0_or_1_with_seeds_that_are_shared_or_not(same_seeds):
    rng = np.random.default_rng(0)

    def estimate():
        ease = rng.normal(1, 1.5, 64)
        odds = (ease + scores(rng, seeds, 64, 0.3, 0.7) for seeds in (3, 3 if same_seeds else 5))
        return estimate_difference(
            *(1.0 * (each > rng.logistic(size=each.shape)) for each in odds), same_seeds=same_seeds
        )

    assert coverage(estimate() for _ in range(TRIALS)) > LEAST_COVERAGE


@pytest.mark.parametrize(("seeds", "prompts", "chance"), [(2, 32, 0.05), (2, 128, 0.02), (3, 32, 0.05)])
def test_equal_arms_are_not_told_apart_when_few_seeds_of_rare_rewards_tie(seeds, prompts, chance):
    rewards = 1.0 * (np.random.default_rng(0).random((TRIALS, 2, seeds, prompts)) < chance)
    unclear = [not estimate_difference(*arms, same_seeds=True).is_clear() for arms in rewards]
    assert np.mean(unclear) > LEAST_COVERAGE


def test_one_lucky_prompt_on_each_of_two_seeds_is_no_lead():
    estimate = estimate_difference(np.eye(2, 128), np.zeros((2, 128)), same_seeds=True)
    assert estimate.margin() > estimate.mean and not estimate.is_clear()


def test_a_grid_of_equal_arms_seldom_has_a_winner_and_a_real_one_is_found():
    rng, grids = np.random.default_rng(0), []
    for _ in range(TRIALS):
        baseline, best, *equal = (scores(rng, 5, 16, 0.03, 0.05) for _ in range(12))
        grids.append([estimate_difference(arm, baseline, same_seeds=True) for arm in (best + 0.4, *equal)])
    together = np.array(list(map(clear_together, grids)))
    alone = np.array([[each.is_clear() for each in grid] for grid in grids])
    assert together[:, 1:].any(axis=1).mean() <= 0.05 < 0.15 < alone[:, 1:].any(axis=1).mean()
    assert together[:, 0].mean() > 0.8


def test_each_clear_difference_lowers_the_bar_for_the_rest():
    def with_p_values(*values):
        return clear_together([Estimate(stats.t.isf(value / 2, 9), [VarianceComponent(1, 9)], 10) for value in values])

    assert with_p_values(0.04, 0.01, 0.02) == [True, True, True]
    assert with_p_values(0.04, 0.01, 0.03) == [False, True, False]


@pytest.mark.parametrize(("shape", "gap", "clear"), [((2, 1), 0.1, False), ((3, 8), 0.1, True), ((3, 8), 0, False)])
def test_differences_that_are_all_alike_have_no_interval_and_need_numbers_to_be_clear(shape, gap, clear):
    baseline = np.random.default_rng(0).random(shape)
    estimate = estimate_difference(baseline + 0.3 + gap - 0.3, baseline, same_seeds=True)
    assert (estimate.margin(), estimate.is_clear()) == (None, clear)
