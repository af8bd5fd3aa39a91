"""What could flatter one side of a comparison: failed rollouts, edits to inputs, and early finishes."""

from statistics import fmean

import msgspec
import pytest

from prime_rl.analysis.compare.table import coverage, fields, markdown, sections
from prime_rl.files.records import read_record, write_record
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD, write_metrics
from prime_rl.run.provenance import Inputs, Provenance
from prime_rl.run.reports import EvalScores, write_report
from prime_rl.run.run import RunInfo
from tests.stored_runs import store_eval, store_pair, store_run
from tests.unit.analysis.test_differences import compared, said, store_arm


def store_outcomes(path, rollouts, *, recorded=True, by_prompt=True):
    """A run with one eval. `rollouts` has each prompt's rewards, with None for a failure."""
    folder, size = RunFolder(store_run(path, [{}], arm=path.name)), len(rollouts[0])
    kept = {str(key): [each for each in own if each is not None] for key, own in enumerate(rollouts)}
    rewards = {key: own for key, own in kept.items() if own}
    failed = {key: size - len(own) for key, own in kept.items() if len(own) < size}
    share = sum(failed.values()) / (size * len(rollouts))
    own = {"reward/mean": fmean(map(fmean, rewards.values())), "prompts": len(rollouts), "dropped_fraction": share}
    metrics = {f"{prefix}/{name}": value for prefix in ("eval", "eval/s") for name, value in own.items()}
    metrics |= {"eval/s/pass@1": 0, f"eval/s/pass@{size}": 0}
    scores = [EvalScores("s", "", rewards, failed if recorded else None)] if by_prompt else []
    write_report(folder, 1, "eval", metrics, scores=scores)
    write_metrics(folder.metrics, [{"step": 1, REWARD: 0, **metrics}])


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("baseline", "arm", "rewards"),
    [
        ([[1, 1], [1, 0], [0, 0]], [[1, 1], [1, None], [None, None]], (0.5, 0.5)),
        ([[1, 1], [-3, -3]], [[1, 1], [None, None]], (-1, -1)),  # its own lowest reward would put it ahead
        ([[1], [1], [None], [None]], [[1], [None], [None], [1]], (0.5, 0.5)),
        ([[1, 1], [1, 1]], [[1, None], [1, 1]], (1, 0.75)),
    ],
)
def test_a_failed_rollout_never_helps(tmp_path, baseline, arm, rewards, recorded):
    for name, rollouts in {"a": baseline, "b": arm}.items():
        store_outcomes(tmp_path / name, rollouts * 10, recorded=recorded)
    comparison = compared(tmp_path)
    (difference,) = comparison.differences
    assert (difference.baseline.reward, difference.arm.reward) == pytest.approx(rewards)
    assert (difference.prompts, difference.prompts_left_out) == (10 * len(arm), 0) and difference.verdict != "ahead"
    assert ("leave out failed rollouts" in said(comparison)) != recorded


def test_failures_that_cannot_be_placed_leave_no_verdict(tmp_path):
    store_outcomes(tmp_path / "a", [[1], [0]] * 10)
    store_outcomes(tmp_path / "b", [[1], [None]] * 10, by_prompt=False)
    store_outcomes(tmp_path / "c", [[1], [None]] * 5, recorded=False)  # some of a's prompts were never its own
    comparison = compared(tmp_path)
    assert [each.verdict for each in comparison.differences] == ["no verdict"] * 2
    (why,) = comparison.missing_verdicts
    assert "on b; c, because an eval left out its failed rollouts" in why and "`evals RUN`" in why


def inputs(code="1", rows="1", held_out="1", model="1", **launch):
    data = {"a.csv": f"r{rows}", "a.csv (held out)": f"h{held_out}"}
    found = {"data": data, "code": {"a.py": f"c{code}"}, "models": {"starting model": f"m{model}"}}
    return Inputs(**found, scoring=["a.py", "a.csv (held out)"], **launch)


def record(path, *launches):
    write_record(RunFolder(path).provenance, Provenance(launches=list(launches)))


def store_lone(path, level, *launches, seed=0, **keys):
    store_eval(store_run(path, [{REWARD: level}], seed=seed, **keys), 1, {("s", ""): [level] * 20})
    if launches:
        record(path, *launches)


@pytest.mark.parametrize(
    ("edit", "name", "verdict"),
    [
        ({"code": "2"}, "a.py", "no verdict"),
        ({"held_out": "2"}, "a.csv (held out)", "no verdict"),
        ({"rows": "2"}, "a.csv", "ahead"),
        ({"model": "2"}, "starting model", "ahead"),
    ],
)
def test_runs_before_and_after_an_edit_are_two_arms(tmp_path, edit, name, verdict):
    for seed in (0, 1):
        store_lone(tmp_path / f"a{seed}", 0.1, inputs(), seed=seed)
        store_lone(tmp_path / f"b{seed}", 0.6, inputs(**edit), seed=seed)
    comparison = compared(tmp_path)
    assert [arm.settings for arm in comparison.arms] == [{f"content of {name}": f"version {n}"} for n in (1, 2)]
    (difference,) = comparison.differences
    assert (difference.verdict, difference.arm.seeds) == (verdict, 2)
    assert (f"different data or code: {name}. To score both" in markdown(comparison)) == (verdict == "no verdict")


def test_a_renamed_file_is_no_edit_and_another_file_is(tmp_path):
    for name, digest in {"a": "1", "b": "1", "c": "2"}.items():
        used = Inputs(code={f"{name}.py": digest}, scoring=[f"{name}.py"])
        store_lone(tmp_path / name, 0.1 if name == "a" else 0.5, used, arm=name)
    assert [each.verdict for each in compared(tmp_path).differences] == ["ahead", "no verdict"]


@pytest.mark.parametrize(("edit", "verdict"), [({"code": "2"}, "no verdict"), ({"rows": "2"}, "ahead")])
def test_a_run_is_not_ahead_of_its_start_by_an_edit_to_its_reward(tmp_path, edit, verdict):
    store_arm(tmp_path, "a", {0: 0.1, 2: 0.2, 3: 0.7, 4: 0.8}, seeds=[0])
    record(tmp_path / "a-0", inputs(), inputs(**edit, start_step=2, earlier_evals=[0, 2]))
    comparison = compared(tmp_path, baseline_step=0)
    (difference,) = comparison.differences
    assert (difference.verdict, difference.interval is None) == (verdict, verdict == "no verdict")
    assert "a-0 was resumed after an edit to: a." in said(comparison) and not fields(difference)["Rollouts to match"]
    for step, baseline_step in [(2, 0), (4, 3)]:
        assert compared(tmp_path, step=step, baseline_step=baseline_step).differences[0].verdict == "ahead"


def test_in_a_pair_an_arm_meets_the_baseline_that_had_the_same_inputs(tmp_path):
    store_pair(tmp_path, arms={"a": {}, "b": {}, "c": {}})
    for arm, level in {"a": 0.1, "b": 0.4}.items():
        store_arm(tmp_path, arm, {1: level}, seeds=range(5))
        for seed in range(5):
            record(tmp_path / f"{arm}-{seed}", inputs(code="1" if seed < 3 else "2"))
    comparison = compared(tmp_path)
    found = [(each.arm.name, each.baseline.name, each.arm.seeds, each.verdict) for each in comparison.differences]
    assert found == [("b", "a", 3, "ahead"), ("b (edited)", "a (edited)", 2, "ahead")]
    assert comparison.missing_verdicts == ["There is no verdict on c, because no run has started."]


def test_a_run_with_no_record_is_pooled_only_where_there_is_no_doubt(tmp_path):
    store_lone(tmp_path / "a", 0.1)
    store_lone(tmp_path / "b", 0.1, inputs(), seed=1)
    assert len(compared(tmp_path).arms) == 1 and "no record of the data, code and models of a," in said(
        compared(tmp_path)
    )
    store_lone(tmp_path / "c", 0.1, inputs(rows="2"), seed=2)
    shown = [arm.settings["content of a.csv"] for arm in compared(tmp_path).arms]
    assert shown == ["not recorded", "version 1", "version 2"]


def rewarded(**reward):
    source = {"data": {"path": "a.csv"}, "rewards": [{"function": "a.py:f", **reward}]}
    return {"orchestrator": {"train": {"source": [source]}}}


@pytest.mark.parametrize(
    ("reward", "verdict"),
    [({"weight": 2}, "no verdict"), ({"kwargs": {"mode": "lenient"}}, "no verdict"), ({"name": "g"}, "ahead")],
)
def test_other_settings_of_a_reward_leave_no_verdict(tmp_path, reward, verdict):
    store_lone(tmp_path / "a", 0.1, overrides=rewarded())
    store_lone(tmp_path / "b", 0.6, overrides=rewarded(**reward))
    assert [each.verdict for each in compared(tmp_path).differences] == [verdict]


def test_a_run_is_not_ahead_of_its_start_by_another_weight(tmp_path):
    def launch(weight, **keys):
        return Inputs(rewards={"a": [{"function": "a.py:f", "weight": weight, "kwargs": {}, "name": None}]}, **keys)

    store_arm(tmp_path, "a", {0: 0.1, 4: 0.8}, seeds=[0], overrides=rewarded(weight=2))
    for first, verdict in {1.0: "no verdict", 2.0: "ahead"}.items():
        record(tmp_path / "a-0", launch(first), launch(2.0, start_step=2, earlier_evals=[0]))
        assert compared(tmp_path, baseline_step=0).differences[0].verdict == verdict


def test_an_evals_limit_that_follows_trainings_is_remarked_on(tmp_path):
    for limit in (10, 20):
        orchestrator = rewarded()["orchestrator"] | {"eval": {}}
        orchestrator["train"]["sampling"] = {"max_completion_tokens": limit}
        store_lone(tmp_path / str(limit), 0.1, overrides={"orchestrator": orchestrator})
    assert "weights do: orchestrator.eval.sampling.max_completion_tokens." in said(compared(tmp_path))


def test_training_rewards_are_not_compared_across_an_edit(tmp_path):
    for seed in range(3):
        for name, level in {"1": 0.1, "2": 0.6 + seed / 100}.items():
            record(store_run(tmp_path / f"{name}-{seed}", [{REWARD: level}], seed=seed), inputs(rows=name))
    comparison = compared(tmp_path)
    assert [each.verdict for each in comparison.differences] == ["no verdict"]
    assert "trained with different data or code: a.csv." in comparison.missing_verdicts[0]


def finish_early(home, arm, seed, levels):
    store_arm(home, arm, levels, seeds=[seed], max_steps=6)
    marker = RunFolder(home / f"{arm}-{seed}").marker
    done = {"finished_step": max(levels), "early_finish": "every rollout has the same reward"}
    write_record(marker, msgspec.structs.replace(read_record(marker, RunInfo), **done))


def test_a_run_that_finished_early_counts_among_its_arms_seeds(tmp_path):
    store_arm(tmp_path, "a", {0: 0.1, 2: 0.2, 4: 0.25, 6: 0.3})
    finish_early(tmp_path, "b", 0, {0: 0.1, 2: 0.4, 3: 0.5})
    finish_early(tmp_path, "b", 1, {0: 0.1, 2: 0.4, 4: 0.45, 5: 0.5})
    store_arm(tmp_path, "b", {0: 0.1, 2: 0.4, 4: 0.45, 5: 0.46}, seeds=[2], max_steps=6)
    (difference,) = compared(tmp_path).differences
    assert (difference.verdict, difference.arm.seeds, fields(difference)["Step"]) == ("ahead", 2, "5 vs 6")

    store_arm(tmp_path, "b", {0: 0.1, 2: 0.4, 4: 0.45, 6: 0.5}, seeds=[2])
    comparison = compared(tmp_path)
    (difference,) = comparison.differences
    assert (coverage(difference), difference.mean) == ("3 seeds and 20 prompts", pytest.approx(0.2, abs=0.01))
    assert fields(difference)["Rollouts to match"] == "200 vs 600"
    assert str(sections(comparison)["Runs"]["Steps"][1]) == "3, 5, 6 of 6"
    assert "b-0 finished early, at step 3 of 6: every rollout has the same reward." in comparison.notes
    assert not [word for word in ("unfinished", "left out", "like for like") if word in said(comparison)]
    assert compared(tmp_path, step=4).differences[0].arm.seeds == 3


def test_an_early_finish_meets_an_unfinished_baseline_at_its_last_eval(tmp_path):
    store_arm(tmp_path, "a", {0: 0.1, 4: 0.2}, max_steps=6)
    for seed in range(3):
        finish_early(tmp_path, "b", seed, {0: 0.1, 3: 0.5})
    assert [(fields(each)["Step"], each.verdict) for each in compared(tmp_path).differences] == [("3 vs 4", "ahead")]


def test_a_source_is_compared_at_steps_that_have_no_mean_over_all(tmp_path):
    for arm, level in {"a": 0.1, "b": 0.5}.items():
        metrics = {"eval/often/reward/mean": level}
        folder = RunFolder(store_run(tmp_path / arm, [{REWARD: 0} | metrics], arm=arm, max_steps=6))
        write_report(folder, 1, "eval", metrics, scores=[EvalScores("often", "", {str(n): [level] for n in range(9)})])
    assert [(each.metric, each.verdict) for each in compared(tmp_path).differences] == [(*metrics, "ahead")]
