"""The built-in losses, and the terms that combine with any loss.

A loss takes its own keys of `LossConfig` as arguments. It returns each token's loss, and whether the token's policy
gradient was dropped. A NaN is never dropped, so that the step is skipped.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from prime_rl.algorithm.centering import centering
from prime_rl.algorithm.sequences import Sequences
from prime_rl.configs.loss import LossConfig

Losses = tuple[Tensor, Tensor]
Loss = Callable[[Sequences], Losses]


def ipo(inputs: Sequences, max_prob_gap: float, max_ratio: float, adv_tau: float, kl_tau: float) -> Losses:
    """`-advantage * ratio`, without the tokens whose probability has moved too far.

    A capped token still learns, with the cap as its weight: with no gradient, a bad token that had become far more
    likely would never be pushed back.
    """
    logprobs, sampler = inputs.trainer_logprobs, inputs.inference_logprobs
    dropped = (logprobs.detach().exp() - sampler.exp()).abs() > max_prob_gap
    denominator = torch.maximum(sampler, logprobs.detach() - math.log(max_ratio))
    losses = -adv_tau * inputs.advantages * (logprobs - denominator).exp() * ~dropped
    return losses + kl_tau * inputs.log_ratio.square() if kl_tau else losses, dropped


def reinforce(inputs: Sequences) -> Losses:
    """The plain policy gradient, with no importance ratio."""
    return -inputs.advantages * inputs.trainer_logprobs, ~inputs.loss_mask


def ppo(inputs: Sequences, ratio_low: float, ratio_high: float) -> Losses:
    return _clipped_surrogate(inputs.log_ratio, inputs.advantages, ratio_low, ratio_high)


def cispo(inputs: Sequences, ratio_low: float, ratio_high: float) -> Losses:
    """The clipped ratio is only a weight, so every token keeps a gradient."""
    weights = inputs.log_ratio.detach().exp().clamp(ratio_low, ratio_high)
    return -inputs.advantages * weights * inputs.trainer_logprobs, ~inputs.loss_mask


def icepop(inputs: Sequences, ratio_low: float, ratio_high: float) -> Losses:
    """`-advantage * ratio`, without the tokens whose ratio is outside a band."""
    dropped = _outside(inputs.log_ratio, ratio_low, ratio_high)
    return -inputs.advantages * inputs.log_ratio.masked_fill(dropped, -math.inf).exp(), dropped


def gspo(inputs: Sequences, ratio_low: float, ratio_high: float, count_single_ids: bool) -> Losses:
    """`ppo` with one ratio for a whole episode: the geometric mean of its tokens' ratios."""
    counted = inputs.loss_mask if count_single_ids or inputs.mask_sizes is None else inputs.mask_sizes > 1
    mean = inputs.sums(inputs.log_ratio) / inputs.sums(counted.to(inputs.advantages.dtype)).clamp(min=1)
    return _clipped_surrogate(mean, inputs.advantages, ratio_low, ratio_high)


def cross_entropy(inputs: Sequences) -> Losses:
    return -inputs.trainer_logprobs, ~inputs.loss_mask


LOSSES: dict[str, Callable[..., Losses]] = {
    loss.__name__: loss for loss in (ipo, reinforce, ppo, cispo, icepop, gspo, cross_entropy)
}


def built_in(config: LossConfig) -> Loss:
    return partial(LOSSES[config.type], **config.arguments)


def token_losses(loss: Loss, inputs: Sequences, config: LossConfig) -> Losses:
    """A loss with centering, the KL terms and the entropy bonus. An episode whose ratio is out of bounds has none."""
    left_out = ~inputs.loss_mask
    if config.drops_sequences:
        bounds = config.sequence_ratio_low or 0, config.sequence_ratio_high or math.inf
        left_out = _outside(inputs.sums(inputs.log_ratio), *bounds)
        logprobs = inputs.trainer_logprobs  # cut off, since a ratio may have overflowed, and zero times that is NaN
        inputs = replace(inputs, trainer_logprobs=torch.where(left_out, logprobs.detach(), logprobs))
    losses, dropped = loss(inputs)
    if config.score_centering:
        losses = losses + centering(lambda draws: loss(draws)[0], inputs)
    if inputs.kl_terms is not None:
        losses = losses + inputs.kl_terms
    if config.entropy_coef:
        assert inputs.entropy is not None
        losses = losses - config.entropy_coef * inputs.entropy
    return losses.masked_fill(left_out, 0), dropped | left_out


def _clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Losses:
    """`-min(advantage * ratio, advantage * clip(ratio))`. A clipped ratio may overflow, and do no harm."""
    ratio = log_ratio.detach().exp()
    clipped = torch.where(advantages < 0, ratio < low, ratio > high)
    free = log_ratio.masked_fill(clipped, 0).exp()
    return -advantages * torch.where(clipped, ratio.clamp(low, high), free), clipped


def _outside(log_ratio: Tensor, low: float, high: float) -> Tensor:
    ratio = log_ratio.detach().exp()
    return (ratio < low) | (ratio > high)
