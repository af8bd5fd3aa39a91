"""Agents, grammars, hints, advantages by token and curricula, from a real server to the trainer."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from prime_rl import Trainer
from prime_rl.analysis.dashboard.conversations import rollout_page
from prime_rl.analysis.dashboard.tokens import tokens_of
from prime_rl.analysis.steps import Place, read_step
from prime_rl.errors import UserError
from prime_rl.monitors.transcript_text import rollout_lines
from prime_rl.orchestrator.sources import load_sources
from prime_rl.rollouts.batch import read_batch
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.tiny_model import character_tokenizer
from tests.distillation_cases import all_logits
from tests.integration.orchestrating import metrics, play, rollouts, settings
from tests.integration.servers import start_server
from tests.trainer_cases import plain_model

CODE, EXAMPLES = Path(__file__).with_name("agents.py"), Path(__file__).parents[2] / "examples"
SAMPLING = {"top_p": 0.9, "max_completion_tokens": 24, "tail_samples": 4}
TOKENIZER = character_tokenizer(128)


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,Answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(10)))
    return lambda name="rows", **keys: {"name": name, "data": {"path": path, "eval_fraction": 0.2}, **keys}


def trained(server, folder, config=None):
    """The trainer's metrics of the first batch, which it must score as the server did."""
    trainer = Trainer(server.model, dtype="float32", algos=config.algos if config else None)
    found = trainer.forward_backward(read_batch(folder.batch(1)))
    assert found["mismatch_kl/all/max"] < 1e-6 and trainer.optim_step()["optim/grad_norm"] > 0
    return found


def replies(transcript):
    return [message["content"] or "" for message in transcript.messages if message["role"] == "assistant"]


def test_every_call_of_a_plain_or_an_async_agent_is_trained_on(tiny_server, table, tmp_path):
    leaving = table("async", agent=f"{CODE}:leaves_the_reward", rewards=[f"{CODE}:picked"])
    config = settings(table("plain", agent=f"{CODE}:plain"), leaving, sampling=SAMPLING, eval={"num_examples": 1})
    folder = play(tiny_server, tmp_path / "run", config)
    trained(tiny_server, folder)
    transcripts = read_transcripts(folder.transcript(1))
    assert sorted(each.source for each in transcripts if each.episode is not None) == ["async"] * 4 + ["plain"] * 4
    for each in transcripts:
        own = [rollout for rollout in rollouts(folder) if rollout.episode == each.episode]
        turns = sum(int((np.diff(rollout.sampled.astype(int)) == 1).sum()) for rollout in own)
        assert turns == len(replies(each)) == {"plain": 5, "async": 3}[each.source]
        if each.source == "plain":
            said = json.loads(each.extra["said"])
            assert said == {"last": replies(each)[-1], "answer": each.task["Answer"]} and len(said["last"]) == 3
            assert each.rewards == {"agent": sum(map(ord, said["last"])) / 1000}
        else:
            assert replies(each)[-1].startswith("{") and list(each.rewards) == ["picked"]
            assert json.loads(each.extra["roles"]) == [message["role"] for message in each.messages]
    assert {"eval/plain/reward/mean", "eval/async/reward/mean"} < metrics(folder, 0, "eval").keys()
    assert rollout_page(read_step(folder, Place(1, False)), 0).extra == transcripts[0].extra
    assert "extra" in list(rollout_lines(transcripts[0]))[-1]


def test_an_agent_that_fails_loses_its_rollout_and_one_that_runs_out_of_room_is_scored(tiny_server, table, tmp_path):
    flawed, endless = table("flawed", agent=f"{CODE}:flawed"), table("endless", agent=f"{CODE}:endless")
    flawed["data"]["eval_fraction"] = endless["data"]["eval_fraction"] = 0
    config = settings(flawed, endless | {"rewards": [f"{CODE}:ordinals"], "ratio": 0.1}, batch_size=26, group_size=2)
    transcripts = read_transcripts(play(tiny_server, tmp_path / "run", config).transcript(1))
    details = {each.task["prompt"][0]: each.detail for each in transcripts if each.dropped}
    assert details.keys() == {"0", "1"}
    assert re.search(r"agents.py, line 4\d: the agent .* failed on .*rows.csv.*ZeroDivisionError", details["0"])
    assert "must return a finite number" in details["1"]
    cut = [each for each in transcripts if each.source == "endless"]
    assert cut and all(each.finish_reason == "length" and each.reward is not None for each in cut)


def test_an_agents_grammar_is_refused_without_replay(tiny_server, table, tmp_path):
    config = settings(table(agent=f"{CODE}:plain"), sampling={"max_completion_tokens": 6})
    with pytest.raises(UserError, match="`structured_outputs` rules ids out, so without replay"):
        play(tiny_server, tmp_path / "run", config)


def test_stop_strings_grammars_and_bans_shape_replies_and_replay_exactly(tiny_server, table, tmp_path):
    cases = {
        "regex": ({"regex": "[a-c]{2}[0-9]", "top_k": 0, "min_tokens": 9}, "[a-c]{2}[0-9]"),
        "both": ({"regex": "[a-z]{4}", "top_p": 0.5}, "[a-z]{4}"),
        "schema": ({"json_schema": {"type": "integer", "minimum": 1, "maximum": 99}}, r"\d\d?"),
        "stop": ({"regex": "[a-z]{2}![a-z]+", "stop": "!"}, "[a-z]{2}!"),
        "least": ({"allowed_token_ids": TOKENIZER.convert_tokens_to_ids(list("xyz"))}, "[xyz]{12}"),
        "banned": ({"regex": "[a-d]{3,}", "bad_words": ["a", "bb"], "min_tokens": 8}, "(?!.*bb)[b-d]{8,}"),
    }
    sources = [
        table(name, rewards=[f"{CODE}:ordinals"], sampling=keys | {"tail_samples": 4})
        for name, (keys, _) in cases.items()
    ]
    config = settings(*sources, sampling={"max_completion_tokens": 12}, batch_size=36, eval={"num_examples": 1})
    folder = play(tiny_server, tmp_path / "run", config)
    assert trained(tiny_server, folder)["replay/kept_mass/mean"] > 0.9
    for path in (folder.transcript(1), folder.transcript(0, is_eval=True)):
        assert {each.source for each in read_transcripts(path)} == cases.keys()
        for each in read_transcripts(path):
            assert re.fullmatch(cases[each.source][1], *replies(each)), each
    first = {rollout.source: rollout for rollout in rollouts(folder)}
    assert [TOKENIZER.decode(mask) for mask in first["regex"].masks.to_lists()] == [
        "abc",
        "abc",
        "0123456789",
        "<|end|>",
    ]
    assert np.isinf(first["regex"].fields["tail_logprobs"]).all()
    assert re.fullmatch("[a-z]+", TOKENIZER.decode(first["both"].fields["tail_ids"][:4].ravel()))


def test_the_policy_with_a_hint_is_its_own_teacher(tiny_server, table, tmp_path):
    opsd, scored = {"type": "opsd", "template": "See {demonstration}", "kl_over": "vocabulary"}, [f"{CODE}:ordinals"]
    config = settings(
        table("task", algo=opsd | {"demo_key": "answer"}),
        table("group", algo=opsd | {"demo_from": "group", "demo_min_reward": 0.1}, rewards=scored),
        table("feedback", algo=opsd | {"demo_from": "feedback", "reward_weight": 1}, rewards=scored),
        table("hopeless", algo=opsd | {"demo_from": "group", "demo_min_reward": 99}, rewards=scored),
        batch_size=20,
    )
    folder = play(tiny_server, tmp_path / "run", config)
    transcripts, model, kls = read_transcripts(folder.transcript(1)), plain_model(tiny_server.model), []
    assert {each.source for each in transcripts if each.episode is None} == {"hopeless"}
    for each, rollout in zip([each for each in transcripts if each.episode is not None], rollouts(folder), strict=True):
        best = max(
            (other for other in transcripts if other.group == each.group and other is not each),
            key=lambda other: other.reward or 0,
        )
        hint = {"task": each.task["Answer"], "group": replies(best)[0], "feedback": each.extra.get("feedback")}[
            each.source
        ]
        assert each.extra["hint"] == hint
        lead = TOKENIZER.encode(f"<|system|>See {hint}<|end|>")
        with torch.no_grad():
            hinted = model(torch.tensor([[*lead, *rollout.token_ids]])).logits[0, len(lead) : -1][rollout.sampled[1:]]
            log_p, log_t = all_logits(model, rollout).log_softmax(1), hinted.double().log_softmax(1)
        kls += (log_p.exp() * (log_p - log_t)).sum(1).tolist()
    assert trained(tiny_server, folder, config)["teacher_kl/all/mean"] == pytest.approx(np.mean(kls), rel=1e-3)


def test_the_token_baseline_reaches_the_batch_the_transcripts_and_the_dashboard(tiny_server, table, tmp_path):
    algo = {"type": "custom", "import_path": f"{EXAMPLES}/token_baseline.py:token_baseline", "needs": ["mask_logprobs"]}
    config = settings(table(algo=algo, agent=f"{CODE}:plain"), batch_size=4).with_mask_logprobs()
    folder = play(tiny_server, tmp_path / "run", config)
    trained(tiny_server, folder)
    transcripts, firsts = read_transcripts(folder.transcript(1)), {}
    for rollout in rollouts(folder):
        firsts.setdefault(rollout.episode, rollout)
    squares = [np.exp(2.0 * each.fields["mask_logprobs"][: each.masks.counts[0]]).sum() for each in firsts.values()]
    energy = 1 - 2 * np.exp([each.logprobs[0] for each in firsts.values()]) + squares
    rewards = np.array([each.reward for each in transcripts])
    expected = rewards - np.average(rewards, weights=energy)
    np.testing.assert_allclose([each.token_advantages[0] for each in firsts.values()], expected, atol=1e-5)
    assert all(len(each.turn_advantages) == 5 for each in transcripts)
    shown = [token.advantage for token in tokens_of(folder, Place(1, False), 0).tokens if token.sampled]
    assert shown[0] == firsts[0].token_advantages[0] and np.mean(shown) == pytest.approx(
        transcripts[0].advantage, abs=1e-7
    )


def test_a_curriculum_of_ones_own_chooses_the_same_tasks_after_a_resume(tiny_server, table, tmp_path):
    sampler = {"type": "custom", "import_path": f"{CODE}:Ladder", "kwargs": {"stride": 3}}
    config = settings(table(rewards=[f"{CODE}:ordinals"], curriculum={"sampler": sampler}))

    def outcome(folder):
        prompts = [each.task["prompt"] for step in (3, 4) for each in read_transcripts(folder.transcript(step))]
        return prompts, metrics(folder, 4)["train/rows/curriculum/earned"]

    unbroken = outcome(folder := play(tiny_server, tmp_path / "run", config, max_steps=4))
    earned = sum(each.reward for step in range(1, 5) for each in read_transcripts(folder.transcript(step)))
    assert unbroken[1] == pytest.approx(earned) and len(set(unbroken[0])) > 1
    trained(tiny_server, folder)
    for step in (3, 4):
        folder.transcript(step).unlink()
    Trainer(tiny_server.model, dtype="float32").save_weights(folder.broadcast(2))
    position = read_batch(folder.batch(2)).data_position
    with start_server(tiny_server.model, dtype="float32", weights_dir=tmp_path) as own:
        assert outcome(play(own, folder.path, config, max_steps=4, start_step=2, data_position=position)) == unbroken


def test_a_judge_of_verifiers_scores_rollouts_and_its_reasons_are_kept(tiny_server, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", tiny_server.token)
    (prompt := tmp_path / "prompt.txt").write_text("Is {response} right?")
    sampling = {"max_tokens": 20, "structured_outputs": {"choice": ["Verdict: yes", "Verdict: no"]}}
    judge = {"id": "reference", "model": tiny_server.model, "prompt": prompt, "answer_field": "prompt"}
    judge |= {"api_key_var": "JUDGE_KEY", "sampling": sampling}

    def judged(**keys):
        taskset = {"id": "reverse-text", "prompts": {"generate": {"count": 50}}, "task": {"judges": [judge | keys]}}
        config = settings({"env": {"taskset": taskset | {"instruction": ""}}})
        return play(tiny_server, tmp_path / "run", config) if keys else load_sources(config)

    with pytest.raises(UserError, match="'reference' would send rollouts to https"):
        judged()
    trained(tiny_server, folder := judged(base_url=f"{tiny_server.url}/v1"))
    for each in read_transcripts(folder.transcript(1)):
        assert each.extra["judge reference"] == ("Verdict: no", "Verdict: yes")[int(each.rewards["reference"])]
