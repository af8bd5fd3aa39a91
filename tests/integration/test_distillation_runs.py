"""Teachers, the reference and score centering, from the config to the metrics."""

import json
import math
import tomllib

import numpy as np
import pytest
import torch

from prime_rl.analysis.compare.publish import publish
from prime_rl.analysis.dashboard.tokens import mask_of, tokens_of
from prime_rl.analysis.steps import Place
from prime_rl.configs.shared import WandbConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report
from tests.distillation_cases import plain_draws
from tests.integration.orchestrating import REWARD, SAMPLING, metrics, play, probe, proxy, rollouts, settings
from tests.integration.reference import load_model
from tests.integration.runs import SHORT, run

MIXED = """
inference.weight_bits = 4
trainer.loss = {{ type = "reinforce", score_centering = true, reference_kl = 0.1 }}
orchestrator.train.sampling.min_tokens_to_keep = 2

[[orchestrator.train.source]]
name = "taught"
data.path = "{table}"
group_size = 1
sampling.temperature = 0.8
algo = {{ type = "opd", teacher.name = "{teacher}" }}

[[orchestrator.train.source]]
name = "reverse-text"
env.taskset = {{ id = "reverse-text", instruction = "", prompts.generate = {{ min_words = 2, max_words = 4 }} }}
"""


def write_table(folder):
    (path := folder / "prompts.csv").write_text("prompt\n" + "".join(f"word {letter}\n" for letter in "abcdefgh"))
    return path


def logits_of(model, rollout):
    tokens = torch.tensor(rollout.token_ids).long()
    return model(tokens[None]).logits[0, :-1][rollout.sampled[1:]].double()


def over_masks(model, batch, with_draws=False):
    """Each sampled token's distribution over its mask, or over that and its tail draws."""
    found = []
    for each in batch:
        rows = zip(logits_of(model, each) / each.temperature, each.masks.to_lists(), strict=True)
        for n, (row, ids) in enumerate(rows):
            draws, shifts = plain_draws(each, n, ids) if with_draws else ([], 0)
            found.append(torch.cat([row[ids], row[draws] + shifts]).log_softmax(0))
    return found


def mean_kl(first, second):
    return np.mean([(p.exp() * (p - q)).sum().item() for p, q in zip(first, second, strict=True)])


def test_a_run_learns_from_a_teacher_and_from_rewards_with_a_reference_and_centering(tiny_model, tmp_path):
    (tmp_path / "mixed.toml").write_text(MIXED.format(table=write_table(tmp_path), teacher=tiny_model))
    done = run("rl", [*SHORT, "@", tmp_path / "mixed.toml", "--max-steps", "2"], tmp_path)
    folder, (first, second) = RunFolder(done.folder), done.metrics
    batch = rollouts(folder)
    taught = [each for each in batch if each.source == "taught"]
    assert taught and all(math.isnan(each.reward) and each.advantage == 0 for each in taught)
    assert any(each.advantage for each in batch) and first[REWARD] == first["train/reverse-text/reward/mean"]

    start = load_model(json.loads(folder.config.with_name("launch.json").read_text())["model_dir"])
    expected = mean_kl(*(over_masks(model, taught, with_draws=True) for model in (start, load_model(tiny_model))))
    assert first["teacher_kl/all/mean"] == pytest.approx(expected, rel=1e-3)
    assert first["reference_kl/all/mean"] == pytest.approx(0, abs=1e-6) and second["reference_kl/all/mean"] > 1e-5
    sent = [
        row.double().log_softmax(0)
        for each in batch
        for row in torch.tensor(each.fields["mask_logprobs"]).split(each.masks.counts.tolist())
    ]
    assert min(map(len, sent)) == 2 and first["replay/singleton_fraction"] == 0
    assert first["mismatch_kl/mask/mean"] == pytest.approx(mean_kl(sent, over_masks(start, batch)), rel=1e-2)
    assert first["mismatch_kl/mask/mean"] > 1e-4  # of the rounding alone

    assert "teacher KL" in done.output and "eval/reverse-text/reward/mean" in second
    assert "mask_logprobs" not in tomllib.loads(folder.config.read_text())["orchestrator"]["train"]["sampling"]
    index = [each.source for each in read_transcripts(folder.transcript(1))].index("taught")
    at, token = next((at, each) for at, each in enumerate(tokens_of(folder, Place(1), index).tokens) if each.sampled)
    shown = mask_of(folder, Place(1), index, at, 128).ids
    assert sum(each.probability for each in shown) == pytest.approx(1, abs=1e-2)
    assert next(each.probability for each in shown if each.drawn) == pytest.approx(token.probability, rel=1e-2)
    publish([folder.path], tmp_path, WandbConfig(mode="disabled"))
    assert "Teacher KL" in next(tmp_path.glob("*.html")).read_text()


def served(server, url=None, **teacher):
    return {"type": "opd", "teacher": {"name": server.model, "base_url": url or server.url, **teacher}}


@pytest.mark.parametrize("sampling", [SAMPLING, {"max_completion_tokens": 6}], ids=["masks", "no masks"])
def test_a_served_teacher_scores_its_own_sources_alone(tiny_server, tiny_model, tmp_path, sampling):
    top_k = 3 if "top_p" in sampling else 0
    table = {"data": {"path": write_table(tmp_path)}, "group_size": 1, "algo": served(tiny_server, top_k=top_k)}
    config = settings(table, probe(), sampling=sampling, refill=True, eval={"sampling": SAMPLING, "num_examples": 2})
    folder, model = play(tiny_server, tmp_path / "run", config), load_model(tiny_model)
    assert {each.source for each in rollouts(folder)} == {"prompts", "probe"}
    for each in rollouts(folder):
        if each.source == "probe":
            assert not each.fields
            continue
        assert set(config.algos["prompts"].teacher_fields(bool(top_k))) <= each.fields.keys()
        expected = logits_of(model, each).log_softmax(-1)[
            range(len(each.logprobs)), each.token_ids[each.sampled].tolist()
        ]
        np.testing.assert_allclose(each.fields["teacher_token_logprobs"], expected, atol=1e-4)
    kept = [each for each in read_transcripts(folder.transcript(1)) if each.source == "prompts"]
    assert {(each.reward, each.advantage, each.dropped, each.detail) for each in kept} == {(None, None, None, "")}
    assert [each.episode for each in kept] == [each.episode for each in rollouts(folder) if each.source == "prompts"]
    assert metrics(folder)["train/no_signal_fraction"] == 0
    assert {each.source for each in read_report(folder, 0, "eval").scores} == {"probe"}


def test_an_environment_that_gives_no_reward_can_be_distilled_on(tiny_server, tmp_path):
    algo = {"type": "opd", "teacher": {"name": "held by the trainer"}}
    folder = play(tiny_server, tmp_path, settings(probe("never"), group_size=1, algo=algo))
    assert len(rollouts(folder)) == 8 and all(math.isnan(each.reward) for each in rollouts(folder))
    assert REWARD not in metrics(folder) and metrics(folder)["train/dropped/no_reward"] == 0


def test_a_served_teacher_that_does_not_fit_or_fails_stops_the_run(tiny_server, tmp_path):
    with pytest.raises(UserError, match="top 20 ids at most"):
        play(tiny_server, tmp_path / "early", settings(algo=served(tiny_server, top_k=21)))
    assert not RunFolder(tmp_path / "early").transcripts.exists()

    def tamper(route, request, reply):
        return len(request.get("token_ids", ())) > 2 and b"{}"  # the check at the start sends two

    with proxy(tiny_server, tamper) as between, pytest.raises(UserError, match=f"teacher at {between.url} gives no"):
        play(tiny_server, tmp_path / "late", settings(algo=served(tiny_server, between.url)))
