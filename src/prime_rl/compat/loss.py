"""`trainer.loss`, as it was released."""

import torch
from torch import Tensor

from prime_rl.algorithm import losses
from prime_rl.algorithm.sequences import Sequences
from prime_rl.configs.loss import LossConfig


def token_losses(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, config: LossConfig
) -> tuple[Tensor, Tensor]:
    """A built-in loss for each token of one sequence, and whether the token was dropped."""
    everything, lengths = torch.ones_like(logprobs, dtype=torch.bool), torch.tensor([logprobs.numel()])
    inputs = Sequences(logprobs, sampler_logprobs, None, advantages, everything, lengths=lengths.to(logprobs.device))
    return losses.built_in(config)(inputs)
