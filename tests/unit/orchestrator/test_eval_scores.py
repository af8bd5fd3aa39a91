import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import stats

from prime_rl.configs.orchestrator import EvalConfig, OrchestratorConfig
from prime_rl.orchestrator.evals import eval_metrics, pass_at_k, task_scores
from prime_rl.orchestrator.groups import Group, Source
from tests.unit.orchestrator.scripted import dropped, episode

SOURCE = {"name": "sums", "env": {"taskset": {"id": "reverse-text"}}}


def groups(rewards, name="sums", sampling="", keys=None):
    """A group for each row. None is a dropped rollout."""
    source = Source(name, 1, None, group_size=len(rewards[0]), sampling_name=sampling)
    return [
        Group(
            source,
            SimpleNamespace(key=key),
            0,
            {},
            [dropped("error") if reward is None else episode(reward) for reward in row],
        )
        for key, row in zip(keys or map(str, itertools.count()), rewards, strict=False)
    ]


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for count in range(1, 8):
        for passes, k in itertools.product(range(count + 1), range(1, count + 1)):
            subsets = list(itertools.combinations([True] * passes + [False] * (count - passes), k))
            assert pass_at_k(count, passes, k) == pytest.approx(np.mean([any(subset) for subset in subsets]))


@pytest.mark.parametrize(("count", "k", "chance"), [(8, 4, 0.1), (6, 6, 0.5), (2048, 1024, 0.001)])
def test_pass_at_k_has_no_bias(count, k, chance):
    passes = range(min(count, 40) + 1)
    expected = stats.binom.pmf(passes, count, chance) @ [pass_at_k(count, each, k) for each in passes]
    assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_scores_and_errors_are_taken_over_prompts():
    rng = np.random.default_rng(0)
    rewards = rng.uniform(size=(30, 1)) + rng.uniform(size=(30, 6))
    metrics = eval_metrics(groups(rewards.tolist()), pass_threshold=1.2)
    expected = {"avg@6": rewards.mean(1)}
    expected |= {f"pass@{k}": stats.hypergeom.sf(0, 6, (rewards >= 1.2).sum(1), k) for k in (1, 2, 4, 6)}
    assert {name.split("/")[2] for name in metrics if "@" in name} == expected.keys()
    for name, values in expected.items():
        assert metrics[f"eval/sums/{name}"] == pytest.approx(values.mean())
        assert metrics[f"eval/sums/{name}/stderr"] == pytest.approx(stats.sem(values))
    assert metrics["eval/reward/mean"] == metrics["eval/sums/reward/mean"] == pytest.approx(rewards.mean())
    assert metrics["eval/reward/stderr"] == pytest.approx(stats.sem(rewards.mean(1)))


def test_the_standard_error_is_the_spread_of_repeated_evals():
    rng, means, errors = random.Random(0), [], []
    for _ in range(300):
        chances = [rng.betavariate(0.3, 0.3) for _ in range(16)]  # most prompts are nearly always right, or wrong
        metrics = eval_metrics(groups([[float(rng.random() < p) for _ in range(8)] for p in chances]), 1)
        means.append(metrics["eval/reward/mean"])
        errors.append(metrics["eval/reward/stderr"])
    assert np.mean(errors) == pytest.approx(np.std(means), rel=0.12)  # over rollouts, it would be under half


def test_a_dropped_rollout_scores_zero_and_never_passes():
    metrics = eval_metrics(groups([[1, 1, 1, 1], [0, None, None, None], [1, None, None, None], [None] * 4]), 1)
    assert metrics["eval/sums/avg@4"] == metrics["eval/reward/mean"] == metrics["eval/sums/pass@1"] == 5 / 16
    assert (metrics["eval/sums/pass@4"], metrics["eval/prompts"]) == (0.5, 4)
    assert (metrics["eval/dropped_fraction"], metrics["eval/dropped/error"]) == (10 / 16, 10)
    nothing = eval_metrics(groups([[None], [None]]), 0)
    assert (nothing["eval/reward/mean"], nothing["eval/sums/pass@1"], nothing["eval/dropped_fraction"]) == (0, 0, 1)


def test_a_dropped_rollout_scores_its_sources_lowest_reward_if_that_is_below_zero():
    scored = [*groups([[-3, None], [-1, -1]]), *groups([[2, None]], "words")]
    for each in scored[0].kept + scored[1].kept:
        each.rewards.update(penalty=each.reward, bonus=1)
    metrics = eval_metrics(scored, 1)
    assert (metrics["eval/sums/reward/mean"], metrics["eval/words/reward/mean"]) == (-2, 1)
    assert (metrics["eval/sums/rewards/penalty/mean"], metrics["eval/sums/rewards/bonus/mean"]) == (-2, 0.75)


def test_the_mean_of_all_sources_is_left_out_when_only_some_are_scored():
    metrics = eval_metrics(groups([[1, 0]]), 1, all_sources=False)
    assert metrics["eval/sums/reward/mean"] == 0.5
    assert not {"eval/reward/mean", "eval/reward/stderr", "eval/prompts", "eval/truncated_fraction"} & metrics.keys()


def test_weights_that_add_up_to_the_threshold_pass():
    assert eval_metrics(groups([[0.7 + 0.2 + 0.1], [0.999]]), 1)["eval/sums/pass@1"] == 0.5


def test_sources_and_samplings_are_scored_apart():
    scored = [*groups([[0, 0], [0, 1]]), *groups([[1]], "words"), *groups([[1], [1], [None]], "sums", "greedy", "aab")]
    metrics = eval_metrics(scored, 1)
    assert (metrics["eval/reward/mean"], metrics["eval/sums/avg@2"], metrics["eval/words/avg@1"]) == (0.5, 0.25, 1)
    assert (metrics["eval/greedy/reward/mean"], metrics["eval/greedy/sums/avg@1"]) == (2 / 3, 2 / 3)
    assert (metrics["eval/dropped/error"], metrics["eval/greedy/dropped/error"]) == (0, 1)
    assert {(each.source, each.sampling): each.rewards for each in task_scores(scored)} == {
        ("sums", ""): {"0": [0, 0], "1": [0, 1]},
        ("words", ""): {"0": [1]},
        ("sums", "greedy"): {"a": [1], "a#1": [1]},
    }
    assert [each.failed for each in task_scores(scored)] == [{}, {}, {"b": 1}]


def test_the_first_eval_can_be_skipped():
    assert [step for step in range(6) if EvalConfig(interval=2, skip_first_step=True).due(step, 5)] == [2, 4, 5]


@pytest.mark.parametrize("source", [SOURCE, {"data": {"path": "sums.csv"}, "rewards": ["exact_match"]}])
def test_an_eval_takes_its_length_from_training_and_further_samplings_from_the_eval(source):
    def limit(train, evals):
        return OrchestratorConfig(train=train, eval=evals).with_eval_limit().eval.sampling.max_completion_tokens

    train = {"source": [source], "sampling": {"max_completion_tokens": 700}}
    config = OrchestratorConfig(
        train=train, eval={"sampling": {"top_p": 0.5}, "samplings": {"greedy": {"temperature": 0}}}
    )
    greedy = config.with_eval_limit().samplings()["orchestrator.eval.samplings.greedy"]
    assert (greedy.temperature, greedy.top_p, greedy.max_completion_tokens) == (0, 0.5, 700)
    assert "max_completion_tokens" not in config.model_dump(exclude_none=True)["eval"]["sampling"]  # it is not saved
    assert limit(train, {"sampling": {"max_completion_tokens": 128}}) == 128
    assert limit(train | {"source": [source | {"sampling": {"max_completion_tokens": 900}}]}, {}) == 900
    assert limit({"source": [source]}, {}) is None


@pytest.mark.parametrize(
    ("evals", "message"),
    [
        ({"num_examples": 0}, "at least 1, or -1 for all"),
        ({"samplings": {"greedy": {"temprature": 0}}}, "samplings.greedy.temprature"),
        ({"samplings": {"sums": {}}}, "eval/sums/ already holds other metrics"),
        ({"samplings": {"initial": {}}}, "eval/initial/ already holds other metrics"),
        ({"samplings": {"a/b": {}}}, "pattern"),
    ],
)
def test_bad_settings_are_refused(evals, message):
    with pytest.raises(ValidationError, match=message):
        OrchestratorConfig(train={"source": [SOURCE]}, eval=evals)
