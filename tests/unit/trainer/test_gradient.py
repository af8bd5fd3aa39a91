import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from prime_rl.algorithm.losses import Sequences, built_in
from prime_rl.configs.shared import RandomModelConfig
from prime_rl.configs.trainer import LossConfig, TrainerConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout, Shard, read_batch
from prime_rl.tiny_model import save_random_model
from prime_rl.trainer.batch import check_rollouts
from tests.trainer_cases import (
    SEQ_LEN,
    assert_same_gradients,
    assert_trains_as_plain,
    gradients,
    make_batch,
    make_trainer,
    plain_loss,
    plain_model,
)

CONFIG = TrainerConfig(loss={"kept_mass_coef": 0})


def changed(batch, **changes):
    return replace(batch, rollouts=[replace(rollout, **changes) for rollout in batch.rollouts])


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(("tokens", "stretch", "recompute"), [(2048, 1, False), (8, 2.5, True), (1, 1, False)])
def test_loss_and_gradient_are_the_plain_ones_however_the_batch_is_packed(
    tiny_model, replay, tokens, stretch, recompute
):
    config = TrainerConfig(
        micro_batch_tokens=tokens,
        micro_batch_stretch=stretch,
        activation_checkpointing=recompute,
        loss={"max_ratio": 1.5},
    )
    batch = make_batch(plain_model(tiny_model), replay=replay, noise=0.5)
    metrics = assert_trains_as_plain(tiny_model, replace(batch, rollouts=batch.rollouts + batch.rollouts[:1]), config)
    assert 0 < metrics["is_masked/mean"] < 1


@pytest.mark.parametrize(("settings", "passes"), [({}, 1), ({"micro_batch_stretch": 1}, 3)])
def test_a_group_shares_a_pass_beyond_the_budget_unless_that_is_turned_off(tiny_model, settings, passes):
    config, done = TrainerConfig(micro_batch_tokens=4, **settings), []
    batch = make_batch(plain_model(tiny_model), groups=1, replay=False)
    prompted = [
        replace(each, token_ids=np.pad(each.token_ids, (30, 0)), sampled=np.pad(each.sampled, (30, 0)))
        for each in batch.rollouts
    ]
    trainer = make_trainer(tiny_model, config)
    trainer.after_micro_batch = lambda: done.append(1)
    trainer.forward_backward(prompted)
    assert len(done) == passes


def test_the_comparison_of_gradients_notices_any_one_that_is_zeroed(tiny_model):
    model = plain_model(tiny_model)
    plain_loss(model, make_batch(model), CONFIG.loss).backward()
    plain = {name: weight.grad for name, weight in model.named_parameters()}
    assert sum("norm" in name for name in plain) == 13
    for name, gradient in plain.items():
        with pytest.raises(AssertionError, match=name):
            assert_same_gradients({**plain, name: 0 * gradient}, model, tolerance=0.02, dtype="bfloat16")


@pytest.mark.parametrize("step", [1, 2])
def test_the_stored_batches_give_the_loss_and_gradients_of_the_release_that_wrote_them(step):
    """Stored for each weight: its gradient's norm, and its product with the cosines of 0, 1, 2 and so on."""
    stored = Path(__file__).parents[2] / "stored"
    released = json.loads((stored / "v1_gradients.json").read_text())[str(step)]
    trainer = make_trainer(stored / "v1/weights", CONFIG, seq_len=128)
    metrics = trainer.forward_backward(read_batch(stored / f"v1/rollouts/step_{step}.batch"))
    assert {name: metrics[name] for name in released["metrics"]} == pytest.approx(
        released["metrics"], rel=1e-5, abs=1e-7
    )
    assert trainer.policy.master_weights.keys() == released["gradients"].keys()
    for name, (norm, product) in released["gradients"].items():
        gradient = trainer.policy.master_weights[name].grad.flatten().double()
        found = gradient.norm().item(), (gradient @ torch.arange(len(gradient)).double().cos()).item()
        assert found == pytest.approx((norm, product), rel=0, abs=1e-5 * norm), name


def test_the_default_loss_has_the_kept_mass_term():
    """On a trained model, whose masks hold enough of its probability for the term to count."""
    stored = Path(__file__).parents[2] / "stored/v1"
    batch, found = read_batch(stored / "rollouts/step_2.batch"), []
    trainer = make_trainer(stored / "weights", TrainerConfig(), seq_len=128)
    recipe = {"kept_mass_power": 16, "kept_mass_per_id": True}
    for loss in (None, recipe | {"kept_mass_coef": 50}, {"kept_mass_coef": 0}, recipe | {"kept_mass_coef": 5000}):
        trainer.forward_backward(batch, loss=loss)
        found.append(torch.cat([each.flatten() for each in gradients(trainer).values()]))
        trainer.zero_grad()
    term, hundredfold = found[0] - found[2], found[3] - found[2]  # these masks are wide, so the term is small
    assert torch.equal(found[0], found[1]) and hundredfold.norm() > 0.1 * found[2].norm()
    assert (100 * term - hundredfold).norm() < 0.01 * hundredfold.norm()


@pytest.mark.parametrize("replay", [True, False])
def test_bfloat16_differs_only_by_rounding(tiny_model, replay):
    batch = make_batch(plain_model(tiny_model), replay=replay)
    config = TrainerConfig(micro_batch_tokens=24, loss={"max_prob_gap": 1})
    assert_trains_as_plain(tiny_model, batch, config, dtype="bfloat16", tolerance=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.02)])
def test_a_gpu_gives_the_plain_gradient(tiny_model, replay, dtype, tolerance):
    batch, config = make_batch(plain_model(tiny_model), replay=replay), TrainerConfig(loss={"max_prob_gap": 1})
    assert_trains_as_plain(tiny_model, batch, config, dtype=dtype, tolerance=tolerance, device="cuda")


@pytest.fixture(scope="module")
def qwen3_vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    save_random_model(RandomModelConfig(num_layers=1, hidden_size=64), folder)
    model = plain_model(folder)
    model.resize_token_embeddings(151_936, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("replay", [True, False])
def test_the_vocabulary_of_qwen3(qwen3_vocabulary, replay):
    batch = make_batch(plain_model(qwen3_vocabulary), replay=replay, groups=1, top_k=512)
    assert_trains_as_plain(qwen3_vocabulary, batch, CONFIG)


@pytest.mark.parametrize("replay", [True, False])
def test_a_pass_makes_nothing_as_large_as_the_tied_embedding(qwen3_vocabulary, replay):
    batch = make_batch(plain_model(qwen3_vocabulary), replay=replay, groups=1)
    trainer = make_trainer(qwen3_vocabulary, CONFIG, "bfloat16")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        trainer.forward_backward(batch)
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert 0 < largest < trainer.policy.model.lm_head.weight.nbytes / 10


GROWTH = """
import sys, numpy, psutil
from prime_rl.configs.trainer import TrainerConfig
from tests.trainer_cases import make_batch, make_trainer, plain_model
trainer = make_trainer(sys.argv[1], TrainerConfig(), "bfloat16")
rollouts, sizes = make_batch(plain_model(sys.argv[1]), group_size=32).rollouts, []
for count in range(64, 4, -1):
    trainer.forward_backward(rollouts[:count])
    sizes.append(psutil.Process().memory_info().rss)
print((sizes[-1] - sizes[8]) >> 20)
"""


@pytest.mark.slow
@pytest.mark.preloaded
def test_memory_stays_flat_while_the_size_of_packs_changes(tiny_model):
    grown_mib = subprocess.check_output([sys.executable, "-c", GROWTH, tiny_model], cwd=Path(__file__).parents[3])
    assert int(grown_mib) < 60


def test_the_loss_drops_far_tokens_and_caps_the_ratio():
    logprobs = torch.tensor([0.5, 0.9, 0.1, 0.2, 0.2]).log().requires_grad_()
    sampler = torch.tensor([0.4, 0.5, 0.5, 1e-4, 1e-44]).log()
    advantages, everything = torch.tensor([2.0, 1, 1, -1, 1]), torch.ones(5, dtype=torch.bool)
    inputs = Sequences(logprobs, sampler, None, advantages, everything, lengths=torch.tensor([5]))
    losses, dropped = built_in(LossConfig(max_ratio=8))(inputs)
    losses.sum().backward()
    assert dropped.tolist() == [False, True, True, False, False]
    assert losses.tolist() == logprobs.grad.tolist() == pytest.approx([-2.5, 0, 0, 8, -8])


def test_with_the_same_weights_the_ratio_is_one_with_replay_and_the_kept_mass_without(tiny_model):
    batch, trainer = make_batch(plain_model(tiny_model)), make_trainer(tiny_model, CONFIG)
    on, off = (trainer.forward_backward(each) for each in (batch, changed(batch, masks=None)))
    assert on["replay/ratio/mean"] == on["replay/on_policy/ratio"] == pytest.approx(1, abs=1e-5)
    assert on["mismatch_kl/all/mean"] < 1e-9 and on["replay/abs_log_ratio/p99"] < 1e-4
    assert off["replay/ratio/mean"] == pytest.approx(on["replay/kept_mass/mean"], rel=1e-4)
    assert off["replay/ratio/mean"] < 0.5 and "replay/kept_mass/mean" not in off
    assert off["entropy/all/mean"] == pytest.approx(on["entropy/full_vocab/mean"], rel=1e-5)
    assert 0 < on["entropy/all/mean"] < np.log(6)


def test_a_wrong_temperature_shows_in_the_mismatch(tiny_model):
    batch = changed(make_batch(plain_model(tiny_model)), temperature=0.4)
    assert make_trainer(tiny_model, CONFIG).forward_backward(batch)["mismatch_kl/all/mean"] > 0.002


def test_the_tail_of_the_mismatch_is_that_of_its_worst_tokens(tiny_model):
    batch, errors = make_batch(plain_model(tiny_model), groups=4, group_size=6), np.array([2.0, 1.0, 0.5])
    assert 100 < sum(len(rollout.logprobs) for rollout in batch.rollouts) < 200  # so one token is past the percentile
    batch.rollouts[0].logprobs[:3] -= errors
    metrics = make_trainer(tiny_model, CONFIG).forward_backward(batch)
    tail = [metrics["mismatch_kl/all/max"], metrics["mismatch_kl/all/p99"]]
    assert tail == pytest.approx((np.expm1(errors) - errors)[:2], rel=1e-4)


def test_stale_tokens_are_reported_apart(tiny_model):
    model, trainer = plain_model(tiny_model), make_trainer(tiny_model, CONFIG)
    fresh, stale = make_batch(model, 5), changed(make_batch(model, 5, noise=1.0, top_k=40), policy_version=2)
    both = replace(fresh, rollouts=fresh.rollouts + stale.rollouts)
    fresh, stale, both = (trainer.forward_backward(batch) for batch in (fresh, stale, both))
    assert both["replay/on_policy/mismatch_kl"] < 1e-9 < 0.1 < both["mismatch_kl/all/mean"]
    assert both["replay/kept_mass/staleness_0"] == pytest.approx(fresh["replay/kept_mass/mean"], rel=1e-4)
    assert both["replay/kept_mass/staleness_2"] == pytest.approx(stale["replay/kept_mass/mean"], rel=1e-4)
    assert "replay/on_policy/ratio" not in stale


def rollout_of(ids=(5, 6), mask=(6, 7), vocab_size=128, temperature=1.0):
    masks = None if mask is None else SamplingMasks.from_lists([mask], vocab_size)
    sampled = np.arange(len(ids)) == 1
    return Rollout(np.int32(ids), sampled, np.float32([0]), masks, temperature, 1.0, 0.0, 0, 0, "test")


def test_single_id_masks_give_no_gradient(tiny_model):
    trainer = make_trainer(tiny_model, CONFIG)
    assert trainer.forward_backward(Batch(1, [rollout_of(mask=[6])]))["replay/ratio/mean"] == 1
    assert not any(master.grad.any() for master in trainer.policy.master_weights.values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"mask": None}, "has no masks"),
        ({"mask": [7]}, "not in its mask"),
        ({"vocab_size": 100}, "vocabulary of 100"),
        ({"ids": [128, 6]}, "outside the model's vocabulary"),
        ({"ids": [6] * (SEQ_LEN + 1)}, "seq_len"),
        ({"temperature": 0.0}, "temperature 0"),
    ],
)
def test_a_rollout_that_cannot_be_replayed_is_named(fault, message):
    with pytest.raises(UserError, match=f"batch 3: rollout 1 .*{message}"):
        check_rollouts(Shard.of(Batch(3, [rollout_of(), rollout_of(**fault)])), 128, SEQ_LEN)
