"""KL divergences between the trainer `p` and a teacher or a reference model `t`, for each token. `q` is the sampler."""

import math

import torch
from torch import Tensor

from prime_rl.algorithm.distributions import mask_sums
from prime_rl.configs.distillation import Direction

MAX_RATIO = 8.0  # as in the default loss: one stale token must not outweigh the batch


def kl(log_p: Tensor, log_t: Tensor, sizes: Tensor, direction: Direction = "reverse") -> Tensor:
    """The reverse KL is the sum of `p * (log p - log t)` over each mask. In the forward KL, `p` and `t` swap places."""
    if direction == "forward":
        log_p, log_t = log_t, log_p
    return mask_sums(log_p.exp() * (log_p - log_t), sizes)


def sampled_kl(log_p: Tensor, log_t: Tensor, log_q: Tensor) -> Tensor:
    """The reverse KL from the sampled token alone: a policy gradient whose advantage is `log t - log p`.

    While no ratio is capped, its value and its gradient average to those of `kl` over the sampler's draws.
    """
    ratio = (log_p - torch.maximum(log_q, log_p.detach() - math.log(MAX_RATIO))).exp()
    return ratio * (log_p - log_t).detach()


def mismatch_kl(log_p: Tensor, log_q: Tensor, sizes: Tensor) -> Tensor:
    """KL(q || p) over each mask. `p - q` sums to zero, and cancels the rounding that would drown a small result."""
    log_p, log_q = log_p.double(), log_q.double()
    return mask_sums(log_q.exp() * (log_q - log_p) + log_p.exp() - log_q.exp(), sizes)
