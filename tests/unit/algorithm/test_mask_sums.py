"""What the sums over a mask promise, shown by drawing every id of a small mask in turn."""

import pytest
import torch

from prime_rl.algorithm import LossOutputs
from prime_rl.algorithm.distributions import (
    draw_weights,
    entropy,
    entropy_with_tail,
    kl,
    kl_with_tail,
    mismatch_kl,
    normalize,
    sampled_kl,
)
from prime_rl.algorithm.losses import Sequences, built_in, centering, token_losses
from prime_rl.configs.loss import LossConfig
from prime_rl.errors import UserError
from prime_rl.trainer.custom_loss import CustomLoss, try_loss

SIZE = 6


def gated(inputs):
    return LossOutputs(-(inputs.advantages * (3 * inputs.log_ratio).sigmoid()).sum())


def averaged(inputs):
    return LossOutputs(-(inputs.advantages * inputs.trainer_logprobs).mean())


def drops_far_episodes(inputs):
    return LossOutputs(gated(inputs).loss * (inputs.log_ratio.sum() < 4))


def custom(function):
    return {"type": "custom", "import_path": f"{__name__}:{function.__name__}"}


LOSSES = [{"type": "reinforce"}, {"max_ratio": 2}, {"type": "ppo"}, {"type": "cispo", "ratio_high": 2}]
LOSSES += [{"type": "icepop", "ratio_low": 0.7, "ratio_high": 2}, custom(gated)]


def distributions(seed, spread=1.5):
    """The trainer's logits, and the logprobs of a sampler that is far from it."""
    logits, noise = torch.randn(2, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return logits.requires_grad_(), (logits.detach() + spread * noise).log_softmax(0)


def mean_update(table, logits, log_q, advantage):
    """The gradient by the logits, averaged over the sampler's draws. Token `a` is the one that drew id `a`."""
    config, log_p = LossConfig(**table), logits.log_softmax(0)
    inputs = Sequences(
        log_p,
        log_q,
        None,
        torch.full_like(log_q, advantage),
        torch.ones(SIZE, dtype=torch.bool),
        mask_sizes=torch.full((SIZE,), SIZE),
        trainer_mask_logprobs=log_p.repeat(SIZE),
        inference_mask_logprobs=log_q.repeat(SIZE),
        lengths=torch.ones(SIZE, dtype=torch.int64),
    )
    losses, _ = token_losses(CustomLoss(config) if config.type == "custom" else built_in(config), inputs, config)
    return torch.autograd.grad((log_q.exp() * losses).sum(), logits)[0]


@pytest.mark.parametrize("advantage", [1.3, -0.7])
@pytest.mark.parametrize("table", LOSSES, ids=lambda table: table.get("type", "ipo"))
def test_the_centred_update_under_a_constant_advantage_is_zero_whatever_the_sampler(table, advantage):
    for seed, spread in enumerate([1.5, 1.5, 3, 3, 10]):
        logits, log_q = distributions(seed, spread)
        centred = mean_update({**table, "score_centering": True}, logits, log_q, advantage)
        assert centred.abs().max() < (1e-7 if "import_path" in table else 1e-12)
    assert mean_update(table, *distributions(0), advantage).abs().max() > 1e-2


def test_an_id_that_the_sampler_all_but_rules_out_keeps_the_centred_update_finite():
    logits, log_q = torch.zeros(SIZE, requires_grad=True), torch.tensor([-5e4, 0, 0, 0, 0, 0]).log_softmax(0)
    log_p, one = logits.log_softmax(0), torch.ones(1, dtype=torch.int64)
    whole = {"trainer_mask_logprobs": log_p, "inference_mask_logprobs": log_q, "mask_sizes": SIZE * one}
    inputs = Sequences(log_p[1:2], log_q[1:2], None, -one.float(), one.bool(), lengths=one, **whole)
    config = LossConfig(type="ppo", ratio_low=0, score_centering=True)  # so no ratio is clipped, and the term is flat
    centering(lambda draws: built_in(config)(draws)[0], inputs).backward()
    assert logits.grad.abs().max() < 1e-5


def test_centering_leaves_a_regulariser_alone():
    centred = mean_update({"kl_tau": 0.5, "score_centering": True}, *distributions(0), advantage=1)
    regulariser = mean_update({"kl_tau": 0.5}, *distributions(0), advantage=0)
    assert regulariser.norm() > 0.1
    torch.testing.assert_close(centred, regulariser)


@pytest.mark.parametrize("function", [averaged, drops_far_episodes])
def test_a_custom_loss_that_is_not_token_level_cannot_be_centred(function):
    try_loss(LossConfig(**custom(function)))
    with pytest.raises(UserError, match=r"test_mask_sums\.py, line \d+: .*depends on the rest of its episode"):
        try_loss(LossConfig(**custom(function), score_centering=True))


def test_the_sampled_estimate_averages_to_the_sum_over_the_mask_and_so_does_its_gradient():
    (logits, log_q), (_, log_t) = distributions(0, spread=0.5), distributions(1)
    exact = kl(logits.log_softmax(0), log_t, torch.tensor([SIZE]))[0]
    mean = (log_q.exp() * sampled_kl(logits.log_softmax(0), log_t, log_q)).sum()
    torch.testing.assert_close(*((each, torch.autograd.grad(each, logits)) for each in (mean, exact)))


def test_a_stale_tokens_estimate_has_a_capped_weight():
    log_p = torch.tensor([-1.0], requires_grad=True)
    sampled_kl(log_p, torch.tensor([-3.0]), torch.tensor([-200.0])).backward()
    assert log_p.grad.item() == pytest.approx(8 * 2)


def test_a_mismatch_far_below_the_rounding_of_float32_is_still_measured():
    (logits, log_q), sizes = distributions(0, spread=1e-4), torch.tensor([SIZE])
    exact = (log_q.exp() * (log_q - logits.log_softmax(0))).sum().item()
    assert exact < 1e-8
    assert mismatch_kl(normalize(logits, sizes), log_q.float(), sizes).item() == pytest.approx(exact, rel=0.02)


def test_with_the_tail_the_entropy_is_unbiased_and_the_kls_gradient_nears_the_dense_one_as_draws_grow():
    torch.manual_seed(0)
    logits, log_t, rows = torch.randn(12).requires_grad_(), torch.randn(12).log_softmax(0), 20_000
    log_p = logits.log_softmax(0)
    inside_p, inside_t = (each - each[:3].logsumexp(0) for each in (log_p, log_t))  # the mask is the first three ids
    (dense,) = torch.autograd.grad((log_p.exp() * (log_p - log_t)).sum(), logits, retain_graph=True)
    tail, errors = log_p[3:].detach().log_softmax(0), []
    for draws in (1, 4, 16):
        ids = tail.exp().expand(rows, -1).multinomial(draws, replacement=True)
        weights, size = draw_weights(tail[ids]), torch.tensor([3])
        inside = kl(inside_p[:3], inside_t[:3], size)
        whole = kl_with_tail(inside, inside_p[3 + ids], inside_t[3 + ids], weights).mean()
        errors.append((torch.autograd.grad(whole, logits, retain_graph=True)[0] - dense).norm() / dense.norm())
        found = entropy_with_tail(entropy(inside_p[:3], size), inside_p[3 + ids], weights)
        assert found.mean().item() == pytest.approx(-(log_p.exp() * log_p).sum().item(), abs=0.01)
    assert errors[2] < errors[1] / 2 < errors[0] / 4 and errors[2] < 0.1
