"""`sft` in a run folder: resuming, validating, and offering weights to the evals."""

import os
import shutil
import signal
from dataclasses import replace
from itertools import cycle, islice

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from prime_rl.errors import UserError
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import write_report
from tests import sft_cases
from tests.sft_cases import CHATS, HELD_OUT, SMALL_MODEL, sft_run
from tests.trainer_cases import make_run, metrics_of, plain_model

SCHEDULE = {"scheduler": {"type": "linear", "warmup_steps": 1}}
DROPOUT = {"model": {"lora": {"rank": 2, "dropout": 0.5}}, "optim": {"type": "muon", "lr": 0.02}}
UNPACKED = {"data": {"batch_size": None}, "batch_size": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return sft_run(tmp_path_factory.mktemp("unbroken"), SMALL_MODEL, **SCHEDULE)


def results(run, steps=(1, 2, 3, 4)):
    kept = ("loss", "optim", "data", "val")
    return [{name: value for name, value in metrics_of(run, step).items() if name.startswith(kept)} for step in steps]


def weights_of(run):
    return load_file(next(run.folder.weights.glob("*.safetensors")))


def plain_validation_loss(folder):
    model, tokenizer, losses = plain_model(folder), AutoTokenizer.from_pretrained(folder), []
    for messages in HELD_OUT:
        ids, learned = [], []
        for message in messages:
            own = tokenizer.encode(f"<|{message['role']}|>{message['content']}<|end|>")
            ids += own
            learned += [False, *[message["role"] == "assistant"] * (len(own) - 1)]
        logits = model(torch.tensor([ids])).logits[0, :-1]
        losses.append(cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")[learned[1:]])
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("settings", [SCHEDULE, DROPOUT, UNPACKED], ids=["packed", "muon with dropout", "unpacked"])
def test_a_run_that_is_stopped_inside_a_step_resumes_to_the_same_bits(settings, tmp_path):
    whole = sft_run(tmp_path / "whole", SMALL_MODEL, **settings)

    def signalling():
        yield from islice(conversations := cycle(CHATS), int(metrics_of(whole, 3)["data/conversations"]) + 1)
        os.kill(os.getpid(), signal.SIGTERM)
        yield from conversations

    with pytest.raises(SystemExit):
        sft_run(tmp_path / "broken", SMALL_MODEL, conversations=signalling(), **settings)
    assert steps_in(RunFolder(tmp_path / "broken").checkpoints) == [2, 3]
    resumed = sft_run(tmp_path / "broken", SMALL_MODEL, start_step=3, **settings)
    assert results(resumed) == results(whole)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)


def test_the_validation_loss_is_plain_transformers_on_that_steps_weights(unbroken):
    assert metrics_of(unbroken, 1)["val/initial/loss"] == pytest.approx(plain_validation_loss(SMALL_MODEL), rel=1e-5)
    final = plain_validation_loss(unbroken.folder.weights)
    assert metrics_of(unbroken, 4)["val/loss"] == pytest.approx(final, rel=1e-5)


def test_validation_changes_no_training_and_has_no_dropout(tmp_path):
    every = sft_run(tmp_path / "every", SMALL_MODEL, **DROPOUT)
    rare = sft_run(tmp_path / "rare", SMALL_MODEL, **DROPOUT, val={"interval": 3, "eval_on_start": False})
    torch.testing.assert_close(weights_of(every), weights_of(rare), rtol=0, atol=0)
    assert [step for step in (1, 2, 3, 4) if any("val/" in name for name in metrics_of(rare, step))] == [3, 4]
    frozen = DROPOUT | {"optim": {"type": "muon", "lr": 0}, "max_steps": 6}
    sft_run(rare.folder.path, SMALL_MODEL, start_step=4, **frozen)
    assert len({metrics_of(rare, step)["val/loss"] for step in (4, 5, 6)}) == 1
    without = sft_run(tmp_path / "without", SMALL_MODEL, **DROPOUT | {"model": {"lora": {"rank": 2}}})
    assert metrics_of(without, 4)["loss/mean"] != metrics_of(every, 4)["loss/mean"]


def test_validation_data_of_which_nothing_fits_is_refused_before_any_step(tmp_path):
    with pytest.raises(UserError, match=r"Every conversation of `val\.data` is longer than `seq_len` = 4"):
        sft_run(tmp_path, SMALL_MODEL, val={"data": {"seq_len": 4}})
    assert not list(tmp_path.iterdir())


def test_a_resume_can_start_the_data_and_the_schedule_afresh(unbroken, tmp_path):
    shutil.copytree(unbroken.folder.path, path := tmp_path / "run")
    skips = {"skip_dataloader": True, "skip_scheduler": True}
    afresh = results(sft_run(path, SMALL_MODEL, start_step=4, max_steps=8, ckpt=skips, **SCHEDULE), (5, 6, 7, 8))
    for name in ("optim/lr", "data/conversations"):
        assert [row[name] for row in afresh] == [row[name] for row in results(unbroken)]
    shutil.rmtree(path / "checkpoints/step_8")
    assert results(sft_run(path, SMALL_MODEL, start_step=6, max_steps=8, **SCHEDULE), (7, 8)) == afresh[2:]


def test_training_waits_for_one_eval_before_it_offers_the_next_and_a_resume_offers_it(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(sft_cases, "make_run", lambda *a, **k: replace(make_run(*a, **k), wait_timeout_s=0.01))
    folder = RunFolder(tmp_path)
    for start_step, eval_steps, awaited in [(0, [0, 1, 3, 4], 0), (0, [0, 1, 3, 4], 1), (3, [1, 3, 4], 3)]:
        with pytest.raises(UserError, match=f"for the eval of step {awaited}"):
            sft_run(tmp_path, SMALL_MODEL, start_step=start_step, eval_steps=eval_steps, **SCHEDULE)
        assert max(steps_in(folder.broadcasts), default=0) == awaited
        write_report(folder, awaited, "eval", {})
    sft_run(tmp_path, SMALL_MODEL, start_step=4, eval_steps=[3, 4], **SCHEDULE)
    assert steps_in(folder.broadcasts) == [3, 4]
    torch.testing.assert_close(load_file(folder.broadcast(4) / "model.safetensors"), weights_of(unbroken))
