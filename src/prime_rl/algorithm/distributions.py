"""Distributions over masks, and the KL divergences between them.

The masks of many tokens lie end to end, so a tensor of logprobs has an element for each id of each mask, and `sizes`
says how many ids each token has. Sums are taken in float64, since a mask can hold the whole vocabulary.

Tail draws extend a sum beyond the mask. A draw's logprob is on its mask's scale, on which the mask sums to 1, and its
log weight says how much of the tail it stands for. Both are [tokens, draws].
"""

import math

import torch
from torch import Tensor

from prime_rl.configs.algorithm import Direction


def mask_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """For each token, the sum of `values` over its mask."""
    return _reduce(values.double(), "sum", sizes).to(values.dtype)


def per_id(values: Tensor, sizes: Tensor) -> Tensor:
    """One value for each token, repeated for each id of its mask."""
    return values.repeat_interleave(sizes, dim=0)


def normalize(logits: Tensor, sizes: Tensor, temperature: Tensor | None = None) -> Tensor:
    """The float32 log-softmax within each mask. `temperature` has a value for each token."""
    logits = logits.double() if temperature is None else logits.double() / per_id(temperature, sizes)
    logits = logits - per_id(_reduce(logits.detach(), "max", sizes), sizes)
    return (logits - per_id(mask_sums(logits.exp(), sizes).log(), sizes)).float()


def entropy(log_p: Tensor, sizes: Tensor) -> Tensor:
    return -mask_sums(log_p.exp() * log_p, sizes)


def _reduce(values: Tensor, how: str, sizes: Tensor) -> Tensor:
    return torch.segment_reduce(values, how, lengths=sizes, unsafe=True) if len(sizes) else values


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


def draw_weights(tail_logprobs: Tensor) -> Tensor:
    """`-log(k r)` for `k` draws that had the probabilities `r`, and -inf for a draw that was not made."""
    return (-tail_logprobs - math.log(tail_logprobs.shape[1])).masked_fill(tail_logprobs.isinf(), -math.inf)


def kept_from_draws(draws: Tensor, weights: Tensor) -> Tensor:
    """The log of each mask's share of the whole distribution."""
    return -torch.nn.functional.pad((draws + weights).double(), (1, 0)).logsumexp(dim=1).float()


def kl_with_tail(inside: Tensor, draws_p: Tensor, draws_t: Tensor, weights: Tensor) -> Tensor:
    """The reverse KL over the mask and the draws together, from that `inside` the mask."""
    kept_p, kept_t = kept_from_draws(draws_p, weights), kept_from_draws(draws_t, weights)
    outside = ((draws_p + weights + kept_p[:, None]).exp() * (draws_p - draws_t)).sum(dim=1)
    return kept_p.exp() * inside + outside + kept_p - kept_t


def entropy_with_tail(inside: Tensor, draws: Tensor, weights: Tensor) -> Tensor:
    kept = kept_from_draws(draws, weights)
    return kept.exp() * inside - ((draws + weights + kept[:, None]).exp() * draws).sum(dim=1) - kept
