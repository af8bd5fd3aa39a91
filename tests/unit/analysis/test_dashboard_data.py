"""What the dashboard reads from a run folder, also while the run writes and prunes it."""

import json
import os
import shutil
import socket

import msgspec
import pytest

from prime_rl.analysis.arms import COLORS, baseline_first, group_arms
from prime_rl.analysis.compare.report import pens, series
from prime_rl.analysis.dashboard.conversations import rollout_page, search
from prime_rl.analysis.dashboard.groups import GROUPS_A_PAGE, Listing, step_page
from prime_rl.analysis.dashboard.runs import CurveCache, Runs
from prime_rl.analysis.dashboard.server import api_routes, listen
from prime_rl.analysis.dashboard.tokens import mask_of, tokens_of
from prime_rl.analysis.runs import StoredRun, find_runs
from prime_rl.analysis.steps import Place, read_step
from prime_rl.errors import UserError
from prime_rl.files.records import write_record
from prime_rl.monitors.transcript_text import plain
from prime_rl.rollouts.transcripts import write_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import EVAL_REWARD, REWARD, append_metrics, as_initial, write_metrics
from prime_rl.run.reports import EvalScores, read_report, write_report
from prime_rl.run.run import RunInfo
from tests.dashboard_runs import DAMAGES, STORED, TRANSCRIPTS, ids, store_readable_run, transcript
from tests.stored_runs import store_eval, store_pair, store_run


@pytest.fixture
def folder(tmp_path):
    return store_readable_run(tmp_path / "run")


def page(folder, step=3, is_eval=False, **listing):
    return step_page(folder, step, is_eval, Listing(**listing))


def test_runs_are_found_beneath_folders_and_pairs_also_when_they_start_later(tmp_path):
    store_run(tmp_path / "a/run", [])
    write_record(RunFolder(tmp_path / "b/pair").marker, RunInfo(prime_rl_run_id="pair"))
    runs = Runs([tmp_path / "a/run", tmp_path / "b", tmp_path / "a"])
    assert list(runs.all()) == ["a/run", "b/pair"]
    store_run(tmp_path / "b/pair/on", [], arm="on")
    assert list(runs.all()) == ["a/run", "b/pair/on"]
    assert list(Runs([tmp_path / "b/pair"]).all()) == ["on"]
    alone = Runs([tmp_path / "a/run"])
    assert alone.named("run").path == tmp_path / "a/run"
    with pytest.raises(UserError, match="serves no run named"):
        alone.named("../../b/pair/on")


@pytest.mark.parametrize(("name", "why"), [("gone", "does not exist"), ("file", "not a folder"), ("", "holds no runs")])
def test_a_path_without_runs_is_refused(tmp_path, name, why):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=why):
        Runs([tmp_path / name])


def test_a_port_in_use_is_passed_over_unless_it_was_asked_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"port {port}: it is in use"):
            listen(port)
        monkeypatch.setattr(f"{listen.__module__}.DEFAULT_PORTS", [port, 0])
        with listen(None) as listener:
            assert listener.getsockname()[0] == "127.0.0.1"
    with pytest.raises(UserError, match="port 70000"):
        listen(70000)


def progress(folder):
    return StoredRun(folder).progress()


def finish(folder, step, **keys):
    write_record(folder.marker, RunInfo(prime_rl_run_id="id", finished_step=step, **keys))


def test_progress_is_the_last_whole_line_until_the_run_has_finished(folder):
    with folder.metrics.open("ab") as file:
        file.write(b'{"step": 4, "lo')
    assert (progress(folder).step, progress(folder).finished, progress(folder).problems) == (3, False, [])
    finish(folder, 2)  # and it was resumed with more steps
    assert not progress(folder).finished
    finish(folder, 3)
    assert (progress(folder).step, progress(folder).finished, progress(folder).problems) == (3, True, [])


def test_a_run_that_ended_early_and_the_eval_of_a_single_model_are_finished(tmp_path):
    early = RunFolder(store_run(tmp_path / "early", [{}] * 2, max_steps=30))
    finish(early, 2, early_finish="Nothing is left to learn.")
    shown = progress(early)
    assert (shown.step, shown.finished, shown.early_finish) == (2, True, "Nothing is left to learn.")
    scored = RunFolder(store_run(tmp_path / "evals", []))
    store_eval(scored.path, 0, {("words", ""): [1]}, in_training=False)
    finish(scored, 1)
    assert (progress(scored).step, progress(scored).finished, progress(scored).problems) == (0, True, [])


@pytest.mark.parametrize("line", [1, 3, 6])
def test_a_damaged_line_is_named_and_the_step_stays_true(tmp_path, line):
    folder = RunFolder(store_run(tmp_path / "run", [{REWARD: 0.5}] * 6))
    finish(folder, 6)
    metrics, lines = CurveCache(folder.metrics), folder.metrics.read_bytes().splitlines(keepends=True)
    assert not metrics.curves([]).problem
    lines[line - 1] = b"?" + lines[line - 1][1:]
    folder.metrics.write_bytes(b"".join(lines))
    os.utime(folder.metrics, (0, 0))  # the clock may not have moved since it was first written
    curves = metrics.curves([])
    assert f"damaged at line {line}." in curves.problem and len(curves.points[REWARD]) == 5
    assert (progress(folder).step, progress(folder).finished) == (6, True)
    folder.metrics.write_bytes(b"".join(lines[:2]) + b'{"st')
    assert progress(folder).step == 6 and "no whole line for the steps after 2" in progress(folder).problems[0]


@pytest.mark.parametrize("damage", DAMAGES)
def test_what_is_wrong_with_one_run_is_told_of_that_run_alone(tmp_path, damage):
    for name in "abc":
        store_readable_run(tmp_path / name)
    spoil, complaint = DAMAGES[damage]
    spoil(RunFolder(tmp_path / "b"))
    api = api_routes(Runs([tmp_path]))
    problems = {entry.name: " ".join(entry.progress.problems) for entry in api["runs"][1](None)}
    assert problems["a"] == problems["c"] == "" and complaint in problems["b"]
    query, curves = api["curves"]
    assert bool(curves(query("b")).points) == (damage != "metrics")
    assert page(RunFolder(tmp_path / "b")).totals[0].rollouts == 6


def test_a_run_keeps_its_colour_when_another_appears_and_an_arm_has_that_of_its_report(tmp_path):
    def numbers():
        return {entry.name: entry.color.number for entry in runs.entries()}

    for name in "mn":
        store_run(tmp_path / name, [])
    pair = store_pair(tmp_path / "pair", arms={"on": {}, "off": {}, "half": {}}, baseline="off")
    for arm in ("off", "on"):
        store_run(pair / arm, [{}], arm=arm)
    runs = Runs([tmp_path])
    assert numbers() == {"m": 2, "n": 3, "pair/off": 1, "pair/on": 0}
    store_run(tmp_path / "a", [])
    assert list(numbers().items()) == [("m", 2), ("n", 3), ("pair/off", 1), ("pair/on", 0), ("a", 4)]
    arms = baseline_first(group_arms(find_runs([pair])), None)
    assert {arm.name: pen.color for arm, pen in zip(arms, pens(arms), strict=True)} == {
        "off": COLORS[1],
        "on": COLORS[0],
    }


def test_a_fine_tunes_validation_loss_is_drawn_beside_its_loss_from_step_0(tmp_path):
    rows = [{"loss/mean": 3, "val/initial/loss": 4}, {"loss/mean": 2, "val/loss": 2.5}]
    points = CurveCache(RunFolder(store_run(tmp_path / "run", rows)).metrics).curves([]).points
    assert list(points.items()) == [("loss/mean", [(1, 3), (2, 2)]), ("val/loss", [(0, 4), (2, 2.5)])]
    (arm,) = group_arms(find_runs([tmp_path / "run"]))
    assert series(arm, "val/loss")[:, :2].tolist() == [[0, 4], [2, 2.5]]


def test_the_first_curves_include_each_sampling_of_the_evals(tmp_path):
    evals = {"orchestrator": {"eval": {"samplings": {"greedy": {"temperature": 0}}}}}
    run = store_run(tmp_path / "run", [{REWARD: 0.5}], overrides=evals)
    store_eval(run, 1, {("words", ""): [0.5], ("words", "greedy"): [1]})
    query, curves = api_routes(Runs([run]))["curves"]
    assert list(curves(query("run")).points) == [REWARD, EVAL_REWARD, "eval/greedy/reward/mean"]
    RunFolder(run).config.write_text("[")
    assert list(curves(query("run")).points) == [REWARD, EVAL_REWARD]


def test_only_the_eval_of_the_starting_weights_is_drawn_at_step_0(tmp_path):
    own = "eval/initials/reward/mean"  # of a source with that name
    run = store_run(tmp_path / "run", [{own: 0.5, as_initial(own): 0.25, as_initial("time/eval"): 3}])
    curves = CurveCache(RunFolder(run).metrics).curves([own, "time/eval"])
    assert curves.names == [own, "time/eval"]
    assert curves.points == {own: [(0, 0.25), (1, 0.5)], "time/eval": [(0, 3)]}


def test_curves_follow_a_file_that_grows_is_rewritten_and_is_deleted(folder):
    metrics = CurveCache(folder.metrics)

    def rewards():
        return metrics.curves([REWARD]).points.get(REWARD)

    assert metrics.curves([]).points == {REWARD: [(1, 0.1), (2, 0.3), (3, 0.5)], EVAL_REWARD: [(0, 0.2), (3, 0.6)]}
    assert metrics.curves([]).errors == {REWARD: {}, EVAL_REWARD: {0: 0.03, 3: 0.04}}
    with folder.metrics.open("ab", buffering=0) as file:
        file.write(b'damaged\n{"step": 4, "%s": 0' % REWARD.encode())
        assert len(rewards()) == 3
        file.write(b".75}\n")
    assert rewards()[3:] == [(4, 0.75)]
    write_metrics(folder.metrics, [{"step": 1, REWARD: 0.9}])  # as a resume does
    for step in range(2, 20):
        append_metrics(folder.metrics, {"step": step, REWARD: 0.9})
    assert rewards() == [(step, 0.9) for step in range(1, 20)]
    folder.metrics.write_text(f'{{"step": 1, "{REWARD}": 0.4}}\n')  # the same inode
    assert rewards() == [(1, 0.4)]
    folder.metrics.unlink()
    assert rewards() is None


def test_a_step_sums_up_its_rollouts_and_knows_its_neighbours(folder):
    shown = page(folder)
    (totals,) = shown.totals
    assert (totals.rollouts, totals.groups, totals.dropped) == (6, 3, {"error": 1})
    assert (totals.reward, totals.no_signal, totals.truncated) == (0.55, 0.5, 0.2)
    assert (totals.rewards["correct"], totals.rewards["short"]) == (0.5, 0.25)
    assert {at: count for at, count in enumerate(totals.histogram) if count} == {0: 1, 5: 1, 15: 2, 19: 1}
    assert (shown.previous, shown.next, shown.other) == (Place(2), None, Place(3, True))
    assert page(folder, None) == shown
    scored = page(folder, 3, True, source="sums (greedy)")
    assert (scored.previous, scored.sources) == (Place(0, True), ["sums", "sums (greedy)"])
    assert [each.reward for each in scored.totals] == [1]


def test_an_eval_has_a_mean_for_each_sampling_in_which_a_failure_scores_the_lowest_reward(folder):
    def means():
        shown = page(folder, 3, True)
        return {each.sampling: each.reward for each in shown.totals}, [group.reward for group in shown.groups]

    failed = {"reward": None, "dropped": "error"}
    played = [transcript(0, "", 1, rewards={"a": 1}), transcript(0, "", **failed)]
    played += [transcript(1, "", reward, rewards={"a": reward}) for reward in (-3, 2)]
    played += [transcript(2, "", 1, sampling="greedy"), transcript(3, "", sampling="greedy", **failed)]
    write_transcripts(folder.transcript(3, is_eval=True), played)
    assert means() == ({"": -0.75, "greedy": 0.5}, [-1, -0.5, 1, 0])
    assert [(each.failed_score, each.rewards) for each in page(folder, 3, True).totals] == [(-3, {"a": -0.75}), (0, {})]
    write_report(folder, 3, "eval", {}, scores=[EvalScores("sums", "", {})])  # of a release that left failures out
    assert means() == ({"": 0.25, "greedy": 1}, [1, -0.5, 1, None])


def test_a_pruned_step_has_the_mean_of_its_curve_and_not_that_of_its_samples(folder):
    write_report(folder, 1, "orchestrator", {REWARD: 0.1}, samples=read_report(folder, 1, "orchestrator").samples)
    assert (page(folder, 1).totals[0].reward, page(folder, 1).groups[0].reward) == (0.1, 1)


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ({}, [0, 3, 5]),
        ({"sort": "worst"}, [0, 5, 3]),
        ({"sort": "best"}, [1, 3, 5]),
        ({"source": "words"}, [3]),
        ({"only": "dropped"}, [2]),
        ({"only": "truncated"}, [0]),
        ({"only": "no_signal"}, [3]),
        ({"only": "malformed"}, [5]),
        ({"q": "USE THE TOOL"}, [1]),
        ({"q": "nowhere"}, []),
    ],
)
def test_groups_are_filtered_and_ordered_and_each_leads_to_a_rollout_that_fits(folder, listing, expected):
    assert [group.shown for group in page(folder, **listing).groups] == expected


def test_a_group_that_a_teacher_trains_has_signal_whatever_its_rewards(tmp_path):
    table = {"data": {"path": "a.csv"}, "rewards": ["exact_match"]}
    algo = {"type": "opd", "teacher": {"name": "teacher"}, "reward_weight": 1}
    sources = [{"name": "sums", **table}, {"name": "words", "algo": algo, **table}]
    folder = RunFolder(store_run(tmp_path / "run", [{}], overrides={"orchestrator": {"train": {"source": sources}}}))
    equal = [transcript(0, "", 1, advantage=0.0, source=name) for name in ("sums", "words")]
    write_transcripts(folder.transcript(1), equal * 2)
    shown = page(folder, 1, only="no_signal")
    assert ([group.source for group in shown.groups], shown.totals[0].no_signal) == (["sums"], 0.5)


def test_pages_hold_every_group_once(folder):
    numbers = range(2 * GROUPS_A_PAGE + 1)
    write_transcripts(folder.transcript(3), [transcript(n, "", reward) for n in numbers for reward in (0, n)])
    pages = [page(folder, page=number, sort="spread") for number in (1, 2, 99)]
    assert [group.number for each in pages for group in each.groups] == list(reversed(numbers))
    assert (pages[-1].page, pages[-1].pages) == (3, 3)


def test_a_step_that_is_cut_short_pruned_or_absent_shows_what_is_left_and_says_so(folder):
    path = folder.transcript(3)
    assert not page(folder).notice
    path.write_bytes(path.read_bytes()[:-20])
    assert page(folder).totals[0].rollouts == 5 and "the 5 rollouts that can be read" in page(folder).notice
    write_transcripts(path, [msgspec.structs.replace(TRANSCRIPTS[0], format_version=3)])
    assert not page(folder).totals and "newer prime_rl" in page(folder).notice
    path.unlink()
    assert [group.excerpt.text for group in page(folder).groups] == ["two"]
    assert "`orchestrator.transcripts.max_bytes`" in page(folder).notice
    with pytest.raises(UserError, match=r"no rollout 4 .*max_bytes"):
        rollout_page(read_step(folder, Place(3)), 4)
    folder.report(3, "orchestrator").write_text("{")
    assert "damaged" in page(folder).notice
    assert page(folder, 9).notice == "This run has no rollouts of step 9."


def test_messages_of_any_shape_are_shown(folder):
    odd = [
        {"role": "user", "content": [{"type": "text", "text": "Look:"}, {"type": "image_url", "image_url": "a.png"}]},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": 1}}, "broken"]},
        {},
    ]
    write_transcripts(folder.transcript(3), [transcript(0, "", 0, between=odd)])
    _, parts, calls, empty, _ = rollout_page(read_step(folder, Place(3)), 0).messages
    assert parts.content == 'Look:\n{"type": "image_url", "image_url": "a.png"}'
    assert [(call.name, call.arguments) for call in calls.calls] == [("f", '{"a": 1}'), ("", "broken")]
    assert (empty.role, empty.content) == ("", "")
    assert plain(odd[1:2]) == 'calls: f({"a": 1})\n\ncalls: (broken)'  # as `rollouts` and W&B have it


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('"STRASSE"', {Place(3): 2, Place(2): 2}),
        ("6\n", {Place(3): 1, Place(2): 1}),
        ("five", {Place(3, True): 1, Place(0, True): 1}),
        ("1+1", {Place(1): 1}),
        ("finish_reason", {}),
    ],
)
def test_a_search_in_slices_covers_each_step_once_while_the_run_grows(folder, monkeypatch, query, expected):
    monkeypatch.setattr(f"{search.__module__}.SLICE_S", -1)
    slices = [search(folder, query, None)]
    while slices[-1].before is not None:
        write_transcripts(folder.transcript(3 + len(slices)), TRANSCRIPTS)
        slices.append(search(folder, query, slices[-1].before))
    assert [each.left for each in slices] == [4, 3, 2, 1, 0]
    assert [(found.place, found.matches) for each in slices for found in each.steps] == list(expected.items())
    assert sum(each.incomplete for each in slices) == 1  # step 1, which has only samples


@pytest.mark.parametrize(
    ("query", "label", "text", "message"),
    [
        ("what is", "prompt", "What is 2+3?", 2),
        ("for instance", "prompt", "For instance", 1),
        ("5", "reply", "It is 5", 5),
        ('"city": "москва"', "tool call", 'tide({"city": "Москва"})', 3),
        ("HIGH", "tool result", "high", 4),
        ("hmm", "reasoning", "Hmm", 3),
        ("brest", "field ports", "Brest", None),
        ("STRASSE", "field street", "…" + "ß" * 24 + "Straße", None),
    ],
)
def test_a_hit_says_where_in_its_rollout_it_is(folder, query, label, text, message):
    call = {"function": {"name": "tide", "arguments": json.dumps({"city": "Москва"})}}  # as version 1 has them
    between = [
        {"role": "assistant", "content": "For instance"},
        {"role": "user", "content": "What is 2+3?"},
        {"role": "assistant", "reasoning_content": "Hmm", "tool_calls": [call]},
        {"role": "tool", "content": "high"},
    ]
    task = {"ports": ["Brest"], "street": "ß" * 500 + "Straße"}
    played = transcript(0, "It is 5", 1, prompt="An example?", between=between, task=task, given_replies=1)
    write_transcripts(folder.transcript(4), [played])
    newest = search(folder, query, None).steps[0]
    assert (newest.place, newest.first[0].excerpt.label, newest.first[0].excerpt.text) == (Place(4), label, text)
    assert rollout_page(read_step(folder, Place(4)), 0, query).found_in == message


def test_a_search_does_not_count_a_file_that_is_cut_short_as_searched(folder, monkeypatch):
    monkeypatch.setattr(f"{search.__module__}.SLICE_S", 60)
    assert search(folder, "nowhere", None).incomplete == 1
    folder.transcript(3).write_bytes(folder.transcript(3).read_bytes()[:-20])
    assert search(folder, "nowhere", None).incomplete == 2


def test_tokens_span_an_episodes_sequences_and_a_mask_has_each_ids_probability(folder):
    tokens = tokens_of(folder, Place(3), 1).tokens
    assert "".join(token.text for token in tokens) == "2+3a= 5"
    assert [at for at, token in enumerate(tokens) if token.starts_sequence] == [4]
    assert [token.mask_size for token in tokens] == [None, None, None, 1, None, 2, 3]
    assert [token.probability for token in tokens if token.sampled] == pytest.approx([1, 0.5, 0.3])
    mask = mask_of(folder, Place(3), 1, 6, 50)
    assert [(each.text, each.drawn) for each in mask.ids] == [("6", False), ("5", True), ("4", False)]
    assert [each.probability for each in mask.ids] == pytest.approx([0.6, 0.3, 0.1], abs=1e-3)
    cut = mask_of(folder, Place(3), 1, 6, 1)
    assert [each.id for each in cut.ids] == ids("65") and cut.has_more and not mask.has_more
    with pytest.raises(UserError, match="not sampled"):
        mask_of(folder, Place(3), 1, 4, 50)


def test_a_batch_without_the_masks_probabilities_gives_the_sampled_ids_alone(folder):
    mask = msgspec.json.decode(msgspec.json.encode(mask_of(folder, Place(3), 0, 3, 50)))
    assert [(each["text"], each["probability"]) for each in mask["ids"]] == [("6", pytest.approx(0.25)), ("5", None)]
    assert "`orchestrator.train.sampling.mask_logprobs`" in mask["notice"]


def test_where_there_are_no_tokens_it_says_why(folder):
    def why(place, index):
        shown = tokens_of(folder, place, index)
        assert not shown.tokens
        return shown.notice

    assert "last 1 batches: raise `trainer.keep_batches`" in why(Place(2), 0)
    assert "an eval has none" in why(Place(3, True), 0)
    assert "dropped as `error`" in why(Place(3), 2)
    assert "not in it: no signal" in why(Place(3), 3)
    write_transcripts(folder.transcript(3), [msgspec.structs.replace(TRANSCRIPTS[0], reward=0.5)])
    assert "doesn't hold this rollout" in why(Place(3), 0)
    folder.batch(3).write_bytes(folder.batch(3).read_bytes()[:-1])
    assert "damaged" in why(Place(3), 0)


def test_without_a_tokenizer_on_this_machine_tokens_are_ids(folder):
    shutil.rmtree(folder.weights)
    shown = tokens_of(folder, Place(3), 0)
    assert [token.text for token in shown.tokens] == [f"<{token}>" for token in ids("2+36")]
    assert "not on this machine" in shown.notice
    folder.config.with_name("launch.json").write_bytes(msgspec.json.encode({"model_dir": str(STORED / "v2/weights")}))
    assert tokens_of(folder, Place(3), 0).tokens[0].text == "2"


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_run_opens_with_its_curves_and_samples(version):
    folder = Runs([STORED]).named(version)
    points = CurveCache(folder.metrics).curves([]).points
    assert [[step for step, _ in points[name]] for name in (REWARD, EVAL_REWARD)] == [[1, 2], [0, 2]]
    samples = read_report(folder, 2, "orchestrator").samples
    assert [group.reward for group in page(folder, 2).groups] == [sample.reward for sample in samples] != []
    assert rollout_page(read_step(folder, Place(2)), 1).messages[1].content == samples[1].answer
    assert tokens_of(folder, Place(2), 1).tokens[0].mask_size == samples[1].tokens[0].mask_size
    assert [each.text for each in mask_of(folder, Place(2), 1, 0, 50).ids] == samples[1].tokens[0].candidates
    assert page(folder, 0, True).totals[0].rollouts == len(read_report(folder, 0, "eval").samples)
