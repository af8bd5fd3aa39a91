import os
import resource
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from prime_rl.configs.shared import CheckpointConfig, WeightBroadcastConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.deltas import read_weights
from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.rollouts.batch import Batch, write_batch
from prime_rl.run.checkpoints import verify_checkpoint
from prime_rl.run.folder import steps_in
from prime_rl.trainer import heads
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.rl import train
from prime_rl.trainer.state import checkpoint
from prime_rl.trainer.state.restoring import broadcast_checkpoints
from tests.trainer_cases import make_batch, make_run, metrics_of, plain_loss, plain_model

pytestmark = pytest.mark.slow

CONFIG = TrainerConfig(optim={"lr": 1e-4}, scheduler={"type": "cosine", "warmup_steps": 1}, micro_batch_tokens=32)


@pytest.fixture(scope="module")
def batches(tiny_model):
    model = plain_model(tiny_model)
    return [make_batch(model, step) for step in range(1, 5)]


@pytest.fixture(scope="module")
def unbroken(tiny_model, batches, tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("unbroken"), tiny_model, batches, dtype="bfloat16")
    train(CONFIG, run)
    return run


def weights_in(folder):
    return dict(read_weights(folder))


def assert_identical(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second), rtol=0, atol=0)


def poisoned(batch):
    return replace(batch, rollouts=[replace(batch.rollouts[0], advantage=float("nan")), *batch.rollouts[1:]])


@contextmanager
def files_limited_to(size):
    """A write past `size` bytes fails, as on a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_steps_equal_plain_adamw_with_clipping(tiny_model, batches, tmp_path):
    config = TrainerConfig(optim={"lr": 1e-4, "max_norm": 0.5, "weight_decay": 1.0}, micro_batch_tokens=32)
    run = make_run(tmp_path, tiny_model, batches[:2])
    train(config, run)
    model = plain_model(tiny_model)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=1.0)
    for batch in batches[:2]:
        adamw.zero_grad()
        plain_loss(model, batch, config.loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        adamw.step()
        assert norm > 0.5 and metrics_of(run, batch.step)["optim/grad_norm"] == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(plain_model(run.folder.weights).state_dict(), model.state_dict(), rtol=0, atol=1e-5)


def test_the_last_broadcast_is_the_final_model_in_the_compute_dtype(unbroken, tiny_model):
    final, last = weights_in(unbroken.folder.weights), unbroken.folder.broadcast(4)
    assert {path.name for path in last.iterdir()} == {"checksums.json", "config.json", "model.safetensors"}
    assert final.keys() == weights_in(tiny_model).keys()
    torch.testing.assert_close(weights_in(last), {name: w.bfloat16() for name, w in final.items()}, rtol=0, atol=0)
    assert any((weight.bfloat16().float() != weight).any() for weight in final.values())
    assert AutoConfig.from_pretrained(last).dtype == torch.bfloat16
    assert AutoConfig.from_pretrained(unbroken.folder.weights).dtype == torch.float32
    assert AutoTokenizer.from_pretrained(unbroken.folder.weights).chat_template


def test_a_checkpoint_is_broadcast_for_an_eval_as_it_was_in_training(tiny_model, batches, tmp_path):
    run = make_run(tmp_path / "run", tiny_model, batches[:1], dtype="bfloat16", ckpt=CheckpointConfig())
    train(CONFIG, run)
    broadcast_checkpoints(run.folder, [1], evals := make_run(tmp_path / "evals", tiny_model, dtype="bfloat16"))
    for name in ("model.safetensors", "checksums.json", "config.json"):
        assert (evals.folder.broadcast(1) / name).read_bytes() == (run.folder.broadcast(1) / name).read_bytes()


def test_each_step_is_reported(unbroken, batches):
    assert [metrics_of(unbroken, step)["optim/lr"] for step in range(1, 5)] == pytest.approx(
        [1e-4, 1e-4, 7.5e-5, 2.5e-5]
    )
    metrics = metrics_of(unbroken, 1)
    assert metrics["perf/tokens"] == sum(len(rollout.token_ids) for rollout in batches[0].rollouts)
    assert {f"time/{name}" for name in ("step", "wait_for_batch", "forward_backward", "broadcast_weights")} < {*metrics}


def test_old_broadcasts_batches_and_checkpoints_are_pruned(tiny_model, batches, tmp_path):
    ckpt = CheckpointConfig(interval=1, keep_last=1, keep_interval=3)
    run = make_run(tmp_path, tiny_model, batches, keep_broadcasts=2, ckpt=ckpt)
    train(TrainerConfig(keep_batches=3), run)
    assert steps_in(run.folder.broadcasts) == steps_in(run.folder.checkpoints) == [3, 4]
    assert steps_in(run.folder.batches) == [2, 3, 4]


def test_alone_it_repeats_another_run_and_keeps_its_batches(unbroken, tiny_model, tmp_path):
    config = CONFIG.model_copy(update={"batches_from": unbroken.folder.path, "keep_batches": 1})
    run = make_run(tmp_path, tiny_model, dtype="bfloat16", max_steps=4, solo=True)
    train(config, run)
    assert_identical(run.folder.weights, unbroken.folder.weights)
    assert steps_in(unbroken.folder.batches) == [1, 2, 3, 4]
    with pytest.raises(UserError, match=r"needs batch 5.*only batches 1 to 4"):
        train(config, replace(run, max_steps=5))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_abandons_the_step_and_a_resume_reaches_the_same_weights(
    number, unbroken, tiny_model, batches, tmp_path, monkeypatch
):
    run = make_run(tmp_path, tiny_model, batches, dtype="bfloat16", ckpt=CheckpointConfig())
    replay_scores, handler = heads.replay_scores, signal.getsignal(number)

    def signal_in_step_three(*arguments, **options):
        if run.folder.broadcast(2).exists():
            os.kill(os.getpid(), number)
        return replay_scores(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(heads, "replay_scores", signal_in_step_three)
        train(CONFIG, run)
    assert stopped.value.code == 128 + number and signal.getsignal(number) == handler
    assert steps_in(run.folder.checkpoints) == steps_in(run.folder.reports)[-1:] == [2]
    info = verify_checkpoint(run.folder.checkpoint(2))
    assert (info.run_id, info.data_position) == ("abc", {"test": 20})
    assert all(name.endswith(".safetensors") for name in info.checksums)

    (run.folder.broadcast(2) / "model.safetensors").unlink()
    train(CONFIG, replace(run, start_step=2))
    assert_identical(run.folder.broadcast(2), unbroken.folder.broadcast(2))
    assert_identical(run.folder.weights, unbroken.folder.weights)


SEVERAL = CONFIG.model_copy(update={"epochs": 2, "mini_batches": 2})


def test_epochs_and_mini_batches_are_plain_steps_at_the_batchs_learning_rate(tiny_model, batches, tmp_path):
    scheduler = {"type": "linear", "warmup_steps": 2}
    optim = {"type": "sgd", "momentum": 0, "lr": 0.1, "max_norm": 0, "weight_decay": 0}
    config = TrainerConfig(optim=optim, scheduler=scheduler, loss={"type": "ppo"}, epochs=2, mini_batches=2)
    train(config, run := make_run(tmp_path, tiny_model, batches[:2]))
    model = plain_model(tiny_model)
    for batch in batches[:2]:
        for half in [batch.rollouts[:3], batch.rollouts[3:]] * 2:
            plain_loss(model, Batch(1, half), config.loss).backward()
            torch.optim.SGD(model.parameters(), lr=0.05 * batch.step).step()
            model.zero_grad()
    torch.testing.assert_close(plain_model(run.folder.weights).state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    first = metrics_of(run, 1)
    assert first["mismatch_kl/all/max"] < 1e-10 and first["drift/mismatch_kl/mean"] > 1e-5
    assert steps_in(run.folder.broadcasts) == [1, 2]


@pytest.mark.parametrize(("fault", "saved"), [("signal", [1, 2]), ("error", [1]), ("kill", [1])])
def test_a_step_that_is_cut_short_between_its_updates_resumes_bit_for_bit(fault, saved, tiny_model, batches, tmp_path):
    whole, run = (
        make_run(tmp_path / name, tiny_model, batches[:3], ckpt=CheckpointConfig(interval=1)) for name in "ab"
    )
    train(SEVERAL, whole)
    step, updates = Optimizer.step, count(1)

    def faulty(*arguments):
        metrics = step(*arguments)
        if next(updates) == 6:
            if fault != "signal":
                raise UserError("a loss failed") if fault == "error" else KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGTERM)
        return metrics

    with patch.object(Optimizer, "step", faulty), pytest.raises((SystemExit, UserError, KeyboardInterrupt)):
        train(SEVERAL, run)
    assert steps_in(run.folder.checkpoints) == saved and run.folder.finishing.exists() == (fault == "signal")
    train(SEVERAL, replace(run, start_step=saved[-1]))
    assert_identical(run.folder.weights, whole.folder.weights)


def test_a_bad_last_mini_batch_is_found_while_the_step_before_can_be_saved(tiny_model, batches, tmp_path):
    bad = replace(batches[1], rollouts=[*batches[1].rollouts[:-1], replace(batches[1].rollouts[-1], temperature=0)])
    run = make_run(tmp_path, tiny_model, [batches[0], bad], ckpt=CheckpointConfig())
    with pytest.raises(UserError, match="has temperature 0"):
        train(SEVERAL, run)
    assert steps_in(run.folder.checkpoints) == [1]


def test_a_signal_ends_the_wait_for_a_batch(tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches[:1], max_steps=2, ckpt=CheckpointConfig())
    over = threading.Event()

    def signal_when_waiting():
        while not over.wait(0.01):
            if run.folder.report(1, "trainer").exists() and run.folder.status("trainer").exists():
                return os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=signal_when_waiting).start()
    try:
        with pytest.raises(SystemExit):
            train(CONFIG, run)
    finally:
        over.set()
    assert steps_in(run.folder.checkpoints) == [1]


def test_resuming_a_finished_run_only_publishes_its_weights(tiny_model, batches, tmp_path):
    run = make_run(tmp_path / "run", tiny_model, batches[:1], ckpt=CheckpointConfig())
    train(CONFIG, run)
    run.folder.weights.rename(tmp_path / "before")
    train(CONFIG, replace(run, start_step=1))
    assert_identical(run.folder.weights, tmp_path / "before")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, batch: path.unlink(), r"waited 0\.05 s for batch 2"),
        (lambda path, batch: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path, batch: write_batch(path, replace(batch, step=7)), "holds the batch of step 7"),
        (lambda path, batch: write_batch(path, Batch(2, [])), "no sampled tokens"),
    ],
)
def test_a_missing_or_bad_batch_stops_the_run_with_a_checkpoint(spoil, message, tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches, ckpt=CheckpointConfig(), wait_timeout_s=0.05)
    spoil(run.folder.batch(2), batches[1])
    with pytest.raises(UserError, match=message):
        train(CONFIG, run)
    assert steps_in(run.folder.checkpoints) == [1]


def test_a_step_that_is_not_finite_is_skipped_and_counted_across_a_resume(tiny_model, batches, tmp_path):
    mixed = [poisoned(batches[0]), batches[1], poisoned(batches[2]), batches[3]]
    run = make_run(tmp_path, tiny_model, mixed, ckpt=CheckpointConfig(interval=1), keep_broadcasts=4)
    config = TrainerConfig(optim={"lr": 1e-4, "max_skipped_steps": 1})
    for start_step in (0, 1):
        train(config, replace(run, start_step=start_step))
        assert [metrics_of(run, step)["optim/skipped_steps"] for step in range(1, 5)] == [1, 1, 2, 2]
        assert_identical(run.folder.broadcast(1), tiny_model)
        assert_identical(run.folder.broadcast(3), run.folder.broadcast(2))
        assert all(weight.isfinite().all() for weight in weights_in(run.folder.weights).values())


def test_gradients_that_are_not_finite_stop_the_run_when_they_go_on(tiny_model, batches, tmp_path, monkeypatch):
    replay_scores = heads.replay_scores

    def with_infinite_gradient(*arguments, **options):
        logprobs, entropy = replay_scores(*arguments, **options)
        logprobs.register_hook(lambda grad: grad * torch.inf)
        return logprobs, entropy

    monkeypatch.setattr(heads, "replay_scores", with_infinite_gradient)
    run = make_run(tmp_path, tiny_model, batches)
    with pytest.raises(UserError, match="not finite in 3 steps in a row"):
        train(TrainerConfig(optim={"max_skipped_steps": 2}), run)
    assert_identical(run.folder.broadcast(2), tiny_model)


@pytest.mark.parametrize(("limit", "failing"), [(1 << 20, "broadcasts/step_1"), (4 << 20, "checkpoints/step_2")])
def test_a_full_disk_is_named_and_leaves_the_previous_checkpoint(limit, failing, tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches[:2], ckpt=CheckpointConfig(keep_last=1))
    train(CONFIG, replace(run, max_steps=1))
    with files_limited_to(limit), pytest.raises(UserError, match=f"Can't write .*{failing}.*File too large"):
        train(CONFIG, replace(run, start_step=1))
    assert [path.name for path in run.folder.checkpoints.iterdir()] == ["step_1"]
    assert verify_checkpoint(run.folder.checkpoint(1)).step == 1


@contextmanager
def first_seal_waiting_for(path, fault=None):
    """The first checkpoint is finished only once this file exists, which gives a failure if nothing else goes on."""
    seal, calls = checkpoint.seal_checkpoint, count()

    def late(*arguments, **options):
        if not next(calls):
            deadline = time.monotonic() + 30
            while not path.exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            if fault:
                raise fault
        seal(*arguments, **options)

    with patch.object(checkpoint, "seal_checkpoint", late):
        yield


def test_training_goes_on_during_a_save_which_is_still_of_its_own_step(unbroken, tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches, dtype="bfloat16", ckpt=CheckpointConfig(interval=1))
    with first_seal_waiting_for(run.folder.broadcast(2)):
        train(CONFIG, run)
    for step in (1, 2):  # the second went through the memory of the first's copy
        assert verify_checkpoint(run.folder.checkpoint(step)).data_position == {"test": 10 * step}
        train(CONFIG, replace(run, start_step=step, ckpt=None))
        assert_identical(run.folder.weights, unbroken.folder.weights)


def test_a_save_that_fails_in_the_background_stops_the_run_with_a_newer_one(tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches, ckpt=CheckpointConfig(interval=1))
    with (
        first_seal_waiting_for(run.folder.broadcast(2), OSError(28, "No space left")),
        pytest.raises(UserError, match=r"Can't write .*step_1: No space"),
    ):
        train(CONFIG, run)
    assert [path.name for path in run.folder.checkpoints.iterdir()] == ["step_2"]


def test_a_host_with_no_room_for_a_copy_saves_in_the_foreground(tiny_model, batches, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "available_memory", lambda: 2**20)
    monkeypatch.setattr(checkpoint.dcp, "async_save", None)
    train(CONFIG, run := make_run(tmp_path, tiny_model, batches[:2], ckpt=CheckpointConfig(interval=1)))
    assert steps_in(run.folder.checkpoints) == [1, 2] and caplog.text.count("no room for a copy") == 1


@pytest.mark.parametrize("why_whole", [None, "the setting", "a server"])
def test_small_steps_are_published_as_deltas_unless_whole_weights_are_wanted(tiny_model, batches, tmp_path, why_whole):
    settings = {"broadcast": WeightBroadcastConfig(max_delta_share=0)} if why_whole == "the setting" else {}
    run = make_run(tmp_path, tiny_model, batches, dtype="bfloat16", **settings)
    if why_whole == "a server":
        write_atomically(run.folder.no_deltas, b"it rounds its weights")
    train(TrainerConfig(optim={"lr": 3e-7}), run)
    first, *later = (metrics_of(run, step)["weight_broadcast/bytes"] for step in range(1, 5))
    assert all(size > 0.99 * first if why_whole else size < first / 20 for size in later)
    final = {name: each.bfloat16() for name, each in weights_in(run.folder.weights).items()}
    torch.testing.assert_close(weights_in(run.folder.broadcast(4)), final, rtol=0, atol=0)


def test_a_damaged_checkpoint_is_refused(tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches[:2], ckpt=CheckpointConfig())
    train(CONFIG, replace(run, max_steps=1))
    with next(run.folder.checkpoint(1).glob("*.safetensors")).open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    with pytest.raises(UserError, match="is damaged"):
        train(CONFIG, replace(run, start_step=1))


def test_with_nccl_the_weights_go_to_the_sender(unbroken, tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches, dtype="bfloat16", broadcast=WeightBroadcastConfig(type="nccl"))
    sent = {}
    train(CONFIG, run, lambda path, tensors, wait: sent.update({path: {n: t.clone() for n, t in tensors}}))
    torch.testing.assert_close(sent[run.folder.broadcast(3)], weights_in(unbroken.folder.broadcast(3)), rtol=0, atol=0)
    assert len(sent) == 4 and not run.folder.broadcasts.exists()


def test_a_stop_request_ends_the_wait_for_an_nccl_receiver_with_a_checkpoint(tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches, broadcast=WeightBroadcastConfig(type="nccl"), ckpt=CheckpointConfig())
    answers = []

    def sender(destination, tensors, wait):
        threading.Timer(0.1, run.folder.stop_request.touch).start()
        answers.append(wait(destination / "never"))

    with pytest.raises(SystemExit):
        train(CONFIG, run, sender)
    assert (answers, steps_in(run.folder.checkpoints)) == ([False], [1])


def test_the_final_model_names_the_end_tokens_of_the_renderer(tiny_model, batches, tmp_path):
    run = make_run(tmp_path, tiny_model, batches[:1])
    train(CONFIG, run, end_token_ids=[6])
    assert GenerationConfig.from_pretrained(run.folder.weights).eos_token_id == [2, 6]
