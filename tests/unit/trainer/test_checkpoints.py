"""When the trainer saves, and what it leaves alone."""

import os
import signal
from dataclasses import replace

import pytest

from prime_rl.configs.shared import CheckpointConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.run.checkpoints import verify_checkpoint
from prime_rl.run.folder import steps_in
from prime_rl.trainer import loop
from prime_rl.trainer.rl import train
from tests.trainer_cases import make_batch, make_run, plain_model

CONFIG = TrainerConfig(optim={"lr": 1e-4})
ALWAYS = 1e-9


@pytest.fixture(scope="module")
def batches(tiny_model):
    model = plain_model(tiny_model)
    return [make_batch(model, step, groups=1) for step in range(1, 7)]


def timed_by_step(folder):
    return {step: verify_checkpoint(folder.checkpoint(step)).timed for step in steps_in(folder.checkpoints)}


def test_only_timed_checkpoints_are_pruned_and_not_the_one_that_a_run_stopped_at(tiny_model, batches, tmp_path):
    ckpt = CheckpointConfig(interval=3, interval_s=ALWAYS)
    run = make_run(tmp_path, tiny_model, batches[:1], max_steps=6, ckpt=ckpt, solo=True)
    with pytest.raises(UserError, match="needs batch 2"):
        train(CONFIG, run)
    train(CONFIG, make_run(tmp_path, tiny_model, batches, ckpt=ckpt, start_step=1))
    assert timed_by_step(run.folder) == {1: False, 3: False, 5: True, 6: False}


def test_a_finished_run_that_is_taken_further_keeps_its_earlier_weights(tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches[:2], ckpt=CheckpointConfig())
    train(CONFIG, replace(run, max_steps=1))
    before = (run.folder.weights / "model.safetensors").read_bytes()
    train(CONFIG, replace(run, start_step=1))
    (aside,) = tmp_path.glob("set_aside_*/weights/model.safetensors")
    assert aside.read_bytes() == before != (run.folder.weights / "model.safetensors").read_bytes()


def test_a_signal_does_not_cut_the_final_weights_short(tiny_model, batches, tmp_path, monkeypatch):
    save_model, run = loop.save_model, make_run(tmp_path, tiny_model, batches[:1])
    monkeypatch.setattr(loop, "save_model", lambda *given: (os.kill(os.getpid(), signal.SIGINT), save_model(*given)))
    train(CONFIG, run)
    assert (run.folder.weights / "model.safetensors").exists()
