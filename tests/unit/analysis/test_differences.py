"""From run folders to verdicts: which runs, steps and prompts are compared, and what is said of them."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from rich.console import Console

from prime_rl.analysis.arms import Question, baseline_first, group_arms
from prime_rl.analysis.compare.comparison import compare
from prime_rl.analysis.compare.intervals import estimate_difference
from prime_rl.analysis.compare.table import coverage, fields, markdown, print_table, sections, verdict, verdict_notes
from prime_rl.analysis.runs import find_runs
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.paired import PairedConfig
from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD
from tests.stored_runs import store_eval, store_pair, store_run

EASE = np.linspace(0, 0.5, 20)


def noisy(level, seed=0):
    return EASE + level + np.random.default_rng([seed, round(level * 1000)]).normal(0, 0.02, len(EASE))


def store_arm(home, arm, levels, seeds=(0, 1, 2), steps=None, **keys):
    """`levels` has the reward at each step with an eval."""
    for seed in seeds:
        rows = [{REWARD: 0.5, "train/rollouts": 100}] * (steps or max(levels))
        path = store_run(home / f"{arm}-{seed}", rows, arm=arm, seed=seed, **keys)
        for step, level in levels.items():
            store_eval(path, step, {("words", ""): noisy(level, seed)})


def compared(*paths, **asked):
    question = Question(**asked)
    return compare(baseline_first(group_arms(find_runs(paths)), question.baseline), question)


def said(comparison):
    return "\n".join([*comparison.notes, *verdict_notes(comparison.differences)])


def test_each_source_and_sampling_has_its_own_verdict(tmp_path):
    gains = {("a", ""): 0.2, ("b", ""): -0.1, ("a", "greedy"): 0.001, ("b", "greedy"): 0.002}
    for seed in (0, 1, 2):
        for arm in ("base", "new"):
            path = store_run(tmp_path / f"{arm}{seed}", [{REWARD: 0}], arm=arm, seed=seed)
            store_eval(path, 1, {key: noisy(0.2 + gain * (arm == "new"), seed) for key, gain in gains.items()})
    comparison = compared(tmp_path)
    assert [(each.metric, each.prompts, each.verdict) for each in comparison.differences] == [
        ("eval/reward/mean", 40, "can't tell"),  # the sources pull apart, so it depends on the mix of prompts
        ("eval/a/reward/mean", 20, "ahead"),
        ("eval/b/reward/mean", 20, "behind"),
        ("eval/greedy/reward/mean", 40, "can't tell"),
        ("eval/greedy/a/reward/mean", 20, "can't tell"),
        ("eval/greedy/b/reward/mean", 20, "can't tell"),
    ]
    new, base = (np.array([noisy(level, seed) for seed in (0, 1, 2)]) for level in (0.4, 0.2))
    margin, mean = estimate_difference(new, base, same_seeds=True).margin(), (new - base).mean()
    assert comparison.differences[1].interval == pytest.approx((mean - margin, mean + margin))
    assert "there being 6" in said(comparison) and "Held-out reward, greedy" in sections(comparison)["Learning"]
    text = markdown(comparison)
    assert "**Held-out reward, b: step 1, over 3 seeds and 20 prompts**" in text and "| behind |" in text


def test_a_difference_that_is_clear_alone_is_marked_when_it_is_one_of_many(tmp_path):
    for arm, rewards in {"a": (0, 0, 0), "b": (0.07, 0.1, 0.13), "c": (-1, 0, 1)}.items():
        for seed, reward in enumerate(rewards):
            store_run(tmp_path / f"{arm}{seed}", [{REWARD: reward}], arm=arm, seed=seed)
    (alone,), among = compared(*sorted(tmp_path.glob("[ab]*"))).differences, compared(tmp_path)
    assert (alone.label, verdict(alone)) == ("Training reward, last 3 steps", "ahead")
    assert among.differences[0].interval == alone.interval
    assert list(map(verdict, among.differences)) == ["can't tell*", "can't tell"] and "may be luck" in said(among)


def test_with_less_data_it_claims_less_and_says_so(tmp_path):
    store_arm(tmp_path, "a", {1: 0.1}, seeds=(0, 1, 2))
    store_arm(tmp_path, "b", {1: 0.4}, seeds=(0, 1, 2, 3, 4))

    def judged(*runs):
        comparison = compared(*(tmp_path / run for run in runs))
        (difference,) = comparison.differences
        return verdict(difference), coverage(difference), said(comparison)

    *words, notes = judged("a-0", "b-0")
    assert words == ["ahead in these runs", "20 prompts only"] and "covers the prompts only" in notes
    assert judged("a-0", "a-1", "a-2", "b-3", "b-4")[:2] == ("ahead", "2 and 3 unpaired seeds and 20 prompts")
    store_eval(tmp_path / "b-1", 1, {("words", ""): [None, *noisy(0.4, 1)[1:]]})
    *words, notes = judged("a-0", "a-1", "b-0", "b-1", "b-2")
    assert words == ["ahead", "2 seeds and 19 prompts"] and "up to 1." in notes and "Runs of b are left out" in notes
    RunFolder(tmp_path / "a-0").report(1, "eval").write_text("damaged")
    *words, notes = judged("a-0", "a-2", "b-0", "b-2")
    assert words == ["ahead", "2 seeds only"] and "covers the seeds only" in notes
    assert judged("a-0", "b-0")[:2] == ("can't tell", "one seed")
    for run in ("b-1", "b-2"):
        store_eval(tmp_path / run, 1, {("words", ""): [None] * 20 + [9] * 20})
    assert judged("a-1", "a-2", "b-1", "b-2")[:2] == ("can't tell", "no shared prompts")


def test_evals_that_sample_differently_are_remarked_on(tmp_path):
    for arm, top_p in {"a": 1, "b": 1, "c": 0.5}.items():
        store_arm(tmp_path, arm, {1: 0.1}, [0], overrides={"orchestrator": {"eval": {"sampling": {"top_p": top_p}}}})
    assert "orchestrator.eval.sampling.top_p" in said(compared(tmp_path))
    assert "sample differently" not in said(compared(tmp_path / "a-0", tmp_path / "b-0"))


def test_a_sampling_that_one_arm_lacks_is_no_difference_and_other_reward_functions_are(tmp_path):
    def arm(name, reward, **evals):
        train = {"source": [{"data": {"path": "a.csv"}, "rewards": [reward]}]}
        store_arm(tmp_path, name, {1: 0.1}, [0], overrides={"orchestrator": {"train": train, "eval": evals}})
        return tmp_path / f"{name}-0"

    plain, greedy = arm("a", "exact_match"), arm("b", "exact_match", samplings={"other": {"temperature": 0}})
    assert "he evals" not in said(compared(plain, greedy))
    notes = said(compared(plain, greedy, arm("c", "last_number", samplings={"other": {"top_k": 3}})))
    assert "samplings.other.top_k" in notes and "different `rewards`" in notes
    own = [{"data": {"path": "b.csv"}, "rewards": ["exact_match"]}]
    assert "he evals" not in said(
        compared(plain, arm("d", "exact_match", source=own), arm("e", "last_number", source=own))
    )


def test_a_stored_run_and_a_new_one_of_the_same_config_are_one_arm(tmp_path):
    stored = Path(__file__).parents[2] / "stored/v1"
    without_term = ["--trainer.loss.kept-mass-coef", "0", "--orchestrator.train.sampling.tail-samples", "0"]
    for name, flags, seeds in (("same", without_term, [[0, 1]]), ("with_term", [], [[0], [1]])):
        config = load_config(RLConfig, ["@", str(RunFolder(stored).config), "--seed", "1", *flags])
        RunFolder(store_run(tmp_path / name, [{REWARD: 0}])).config.write_text(tomli_w.dumps(config.as_data()))
        assert [[run.seed for run in arm.runs] for arm in compared(stored, tmp_path / name).arms] == seeds


def test_evals_of_runs_that_differ_in_their_seed_are_one_arm(tmp_path):
    for level, seed in itertools.product((0.1, 0.3), (0, 1, 2)):
        path = store_run(tmp_path / f"{level}-{seed}", [], seed=seed, seq_len=round(level * 9000))
        (config := RunFolder(path).config).write_text(f'from_run = "{level}-{seed}"\n{config.read_text()}')
        for step, reward in {0: 0.05, 4: level}.items():
            store_eval(path, step, {("words", ""): noisy(reward, seed)}, in_training=False)
    comparison = compared(tmp_path)
    assert [(verdict(each), coverage(each)) for each in comparison.differences] == [("ahead", "3 seeds and 20 prompts")]
    assert comparison.arms[0].figures["initial_eval_reward"].mean == pytest.approx(0.3, abs=0.01)


def test_a_run_is_compared_with_its_own_start_or_with_a_repeat_when_asked(tmp_path):
    for name, level in {"buggy": 0.1, "fixed": 0.4}.items():
        path = store_run(tmp_path / name, [{REWARD: 0}] * 2)
        for step, reward in {0: 0.11, 2: level}.items():
            store_eval(path, step, {("words", ""): noisy(reward)})
    assert not compared(tmp_path).differences and "--baseline" in said(compared(tmp_path))
    (repeat,) = compared(tmp_path, baseline="buggy").differences
    assert (repeat.arm.name, repeat.baseline.name, verdict(repeat)) == ("fixed", "buggy", "ahead in these runs")
    (start,) = compared(tmp_path / "fixed", baseline_step=0).differences
    assert (fields(start)["Step"], start.mean) == ("2 vs 0", pytest.approx(0.29, abs=0.02))


def test_runs_that_repeat_a_seed_are_not_more_seeds(tmp_path):
    for name, level in {"a": 0.1, "a-again": 0.1, "b": 0.3, "b-again": 0.3}.items():
        store_eval(store_run(tmp_path / name, [{REWARD: 0}], seq_len=round(level * 9000)), 1, {("s", ""): noisy(level)})
    (difference,) = compared(tmp_path).differences
    assert coverage(difference) == "20 prompts only"


def test_in_a_grid_each_arm_meets_the_baseline_at_its_own_point(tmp_path):
    table = {"arms": {"on": {}, "off": {}, "fixed": {"seq_len": 300}}, "grid": {"seq_len": [500, 400]}}
    store_pair(tmp_path, **table, baseline="off")
    for arm in PairedConfig(**table).planned_arms():
        store_arm(tmp_path, arm.name, {1: 0.1}, seeds=[0])

    def matches(baseline):
        found = compared(tmp_path, baseline=baseline).differences
        return [f"{each.arm.name} - {each.baseline.name}".replace(",seq_len=", "") for each in found]

    assert matches(None) == ["on500 - off500", "fixed - off500", "fixed - off400", "on400 - off400"]
    assert matches("fixed") == ["on500 - fixed", "off500 - fixed", "on400 - fixed", "off400 - fixed"]
    assert {match[-5:] for match in matches("on,seq_len=400")} == {"on400"} and len(matches("on,seq_len=400")) == 4
    with pytest.raises(UserError, match="no arm 'of' to be the baseline"):
        matches("of")


def test_an_arm_whose_name_looks_like_a_secrets_is_still_the_baseline(tmp_path):
    store_pair(tmp_path, arms={"mask": {}, "one_token": {"seq_len": 300}}, baseline="one_token")
    for arm in ("mask", "one_token"):
        store_arm(tmp_path, arm, {1: 0.1}, seeds=[0])
    assert [each.baseline.name for each in compared(tmp_path).differences] == ["one_token"]


def test_an_unfinished_arm_is_compared_at_a_step_that_both_have_had(tmp_path):
    store_arm(tmp_path, "a", {0: 0.1, 2: 0.2, 4: 0.4})
    store_arm(tmp_path, "b", {0: 0.1, 2: 0.3}, max_steps=4)
    store_arm(tmp_path, "c", {0: 0.1}, steps=1, max_steps=4)
    store_arm(tmp_path, "short", {0: 0.1, 2: 0.3})
    comparison = compared(tmp_path)
    found = [(each.arm.name, fields(each)["Step"], each.verdict) for each in comparison.differences]
    assert found == [("b", "2", "ahead"), ("short", "2 vs 4", "behind")]
    (why,) = comparison.missing_verdicts
    assert "no verdict on c, because c is unfinished, at step 1 of 4" in why and why in said(comparison)


def test_the_same_reward_in_half_the_rollouts(tmp_path):
    store_arm(tmp_path, "a", {0: 0.1, 2: 0.2, 4: 0.3})
    store_arm(tmp_path, "quick", {0: 0.1, 2: 0.32, 4: 0.4})
    store_arm(tmp_path, "slow", {0: 0.1, 2: 0.15, 4: 0.2})
    quick, slow = compared(tmp_path).differences
    assert [fields(each)["Rollouts to match"] for each in (quick, slow)] == ["200 vs 400", "never vs 400"]
    assert compared(tmp_path, step=2).differences[0].mean == pytest.approx(0.12, abs=0.01)
    assert compared(tmp_path, step=2, baseline_step=4).differences[0].mean == pytest.approx(0.02, abs=0.01)
    with pytest.raises(UserError, match=r"evals of: \[0, 2, 4\]"):
        compared(tmp_path, step=3)


def test_a_model_that_was_only_evaluated_meets_every_seed_of_a_trained_one(tmp_path):
    store_eval(store_run(tmp_path / "0-model", []), 0, {("words", ""): noisy(0.1)}, in_training=False)
    store_arm(tmp_path, "trained", {0: 0.1, 2: 0.3})
    comparison = compared(tmp_path)
    (difference,) = comparison.differences
    assert (fields(difference)["Step"], difference.arm.seeds) == ("2 vs 0", 3)
    assert verdict(difference) == "ahead in these runs"
    store_arm(tmp_path / "more", "curve", {0: 0.1, 1: 0.2, 2: 0.3})
    (reverse,) = compared(tmp_path / "more", tmp_path / "0-model").differences
    assert fields(reverse)["Rollouts to match"] == ""
    assert "steps" not in said(comparison) and str(sections(comparison)["Runs"]["Steps"][0]) == "0"


def test_a_dozen_arms_fit_a_narrow_terminal_with_no_figure_folded(tmp_path):
    store_pair(tmp_path, grid={"seq_len": list(range(200, 212))})
    for index in range(12):
        store_arm(tmp_path, f"seq_len={200 + index}", {1: index / 100}, seeds=(0, 1))
    comparison, screen = compared(tmp_path), io.StringIO()
    print_table(comparison, Console(file=screen, width=80, force_terminal=True, color_system=None))
    text = screen.getvalue()
    assert all(str(cell) in text for cell in sections(comparison)["Learning"]["Held-out reward, latest"])
    lines = [line for line in text.splitlines() if line.startswith("  seq_len=") and " to " in line]
    assert len(lines) == 11 and max(map(len, lines)) <= 80
