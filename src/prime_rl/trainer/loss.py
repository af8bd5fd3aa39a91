"""The RL loss."""

import math

import torch
from torch import Tensor

from prime_rl.configs.trainer import LossConfig


def token_losses(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, config: LossConfig
) -> tuple[Tensor, Tensor]:
    """`-advantage * ratio` for each token, and whether it was dropped for having moved too far.

    A capped token still learns, with the cap as its weight: with no gradient, a bad token that had become far more
    likely would never be pushed back. A NaN is not dropped, so that the step is skipped.
    """
    dropped = (logprobs.detach().exp() - sampler_logprobs.exp()).abs() > config.max_prob_gap
    denominator = torch.maximum(sampler_logprobs, logprobs.detach() - math.log(config.max_ratio))
    return -advantages * (logprobs - denominator).exp() * ~dropped, dropped
