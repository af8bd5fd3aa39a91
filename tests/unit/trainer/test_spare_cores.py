"""What the trainer does about the cores that it shares."""

import threading

import pytest
import torch

from prime_rl import spinning
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.trainer.model import linears
from tests.published_models import publish
from tests.trainer_cases import gradients, make_batch, make_trainer, plain_model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weight_gradients_from_a_thread_are_the_plain_ones_bit_for_bit(dtype, tmp_path, monkeypatch):
    folder, found, threads = publish("qwen2, untied, sharded", tmp_path), [], set()
    batch, add = make_batch(plain_model(folder)), linears._add_gradient
    monkeypatch.setattr(linears, "MIN_PRODUCTS", 0)
    monkeypatch.setattr(linears, "MAX_PENDING", 3)
    monkeypatch.setattr(linears, "_add_gradient", lambda *each: threads.add(threading.get_ident()) or add(*each))
    for cores in (1, 1000):
        monkeypatch.setattr(linears, "core_count", lambda cores=cores: cores)
        trainer = make_trainer(folder, TrainerConfig(micro_batch_tokens=24), dtype)
        trainer.forward_backward(batch)
        found.append(gradients(trainer))
        assert bool(threads) == (cores > 1) and threading.get_ident() not in threads
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_failure_on_that_thread_fails_the_pass(tiny_model, monkeypatch):
    monkeypatch.setattr(linears, "MIN_PRODUCTS", 0)
    monkeypatch.setattr(linears, "core_count", lambda: 1000)
    monkeypatch.setattr(linears, "_add_gradient", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_trainer(tiny_model, TrainerConfig()).forward_backward(make_batch(plain_model(tiny_model)))


@pytest.mark.usefixtures("two_threads")
def test_spinning_is_throttled_only_while_others_crowd_its_own_turn(monkeypatch):
    monkeypatch.setattr(spinning, "core_count", lambda: 2)
    ticks = [(2, 0), (0, 2), (0, 2), (1, 1), (1, 1), (0, 0), (2, 0)]  # cores in use: ours, and those of others
    assert list(spinning.crowded(ticks)) == [False] * 4 + [True, True, False]
