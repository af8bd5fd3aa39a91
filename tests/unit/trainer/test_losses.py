from dataclasses import replace

import pytest
import torch

from prime_rl.algorithm.losses import Sequences, built_in, token_losses
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.trainer import TrainerConfig
from tests.trainer_cases import (
    CUSTOM,
    LOSS_CASES,
    assert_same_gradients,
    gradients,
    make_episodes,
    make_trainer,
    plain_loss,
    plain_model,
    plain_scores,
)

DROPPING = {"ipo", "ppo", "icepop", "gspo", "gspo by token", "dropped sequences", "custom with the rest"}


@pytest.fixture(scope="module")
def model(tiny_model):
    return plain_model(tiny_model)


@pytest.fixture(scope="module")
def trainer(tiny_model):
    return make_trainer(tiny_model, TrainerConfig())


@pytest.fixture(scope="module")
def batches(model):
    return {replay: make_episodes(model, replay=replay) for replay in (True, False)}


def train(trainer, batch, loss, micro_batch_tokens=2048):
    """The metrics, the gradients, and whether each pass kept its activations."""
    policy, passes = trainer.policy, []
    policy.micro_batch_tokens, policy.micro_batch_stretch = micro_batch_tokens, 1
    trainer.zero_grad()
    with policy.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled())):
        metrics = trainer.forward_backward(batch, loss=loss)
    return metrics, gradients(trainer), passes


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("case", LOSS_CASES)
def test_each_loss_is_its_plain_formula_however_episodes_are_packed(case, replay, model, trainer, batches):
    model.zero_grad()
    loss = plain_loss(model, batches[replay], TrainerConfig(loss=LOSS_CASES[case]).loss)
    loss.backward()
    results = [
        train(trainer, batches[replay], LOSS_CASES[case], micro_batch_tokens) for micro_batch_tokens in (2048, 40, 1)
    ]
    for metrics, found, _ in results:
        assert metrics["loss/mean"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics == pytest.approx(results[0][0], abs=1e-5)
        assert_same_gradients(found, model)
        assert case not in DROPPING or 0 < metrics["is_masked/mean"] < 1


def test_an_episode_is_not_the_sum_of_its_rollouts(trainer, batches):
    apart = replace(batches[True], rollouts=[replace(rollout, episode=None) for rollout in batches[True].rollouts])
    for case in ("gspo", "dropped sequences", "ppo by sequence", "custom"):
        whole, parts = (train(trainer, batch, LOSS_CASES[case])[0]["loss/mean"] for batch in (batches[True], apart))
        assert abs(whole - parts) > 1e-3, case


def test_only_split_episodes_under_a_rule_for_sequences_cost_a_further_pass(trainer, batches):
    for case in ("ipo", "ppo by sequence", "entropy alone"):
        assert train(trainer, batches[True], LOSS_CASES[case], 1)[2] == [True] * 9
    assert train(trainer, batches[True], LOSS_CASES["gspo"])[2] == [True]
    assert train(trainer, batches[True], LOSS_CASES["gspo"], 1)[2] == [False] * 5 + [True] * 9


def test_a_custom_loss_is_called_once_an_episode_and_its_metrics_are_means(model, trainer, batches):
    rollouts = batches[True].rollouts
    ratios = [plain_scores(model, rollout)[0].detach() - torch.tensor(rollout.logprobs) for rollout in rollouts]
    episodes = [torch.cat([ratios[at] for at in each]) for each in ([0, 4, 7], [1, 6], [2], [3], [5], [8])]
    weights = torch.cat([episode.cumsum(0).sigmoid() for episode in episodes])
    metrics = train(trainer, batches[True], CUSTOM, 1)[0]
    assert metrics["loss/length"] == pytest.approx(len(weights) / 6)
    assert metrics["loss/weight"] == pytest.approx(weights.mean().item(), abs=1e-5)
    assert metrics["loss/long"] == 1


def test_a_dropped_episode_whose_ratio_overflows_leaves_the_gradient_finite():
    logprobs, config = torch.zeros(2, requires_grad=True), LossConfig(type="ppo", sequence_ratio_high=2)
    sampler, everything = torch.tensor([-95.0, 0]), torch.ones(2, dtype=torch.bool)
    inputs = Sequences(logprobs, sampler, None, -torch.ones(2), everything, lengths=torch.tensor([1, 1]))
    token_losses(built_in(config), inputs, config)[0].sum().backward()
    assert logprobs.grad.tolist() == [0, 1]
