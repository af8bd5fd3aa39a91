"""Score centering: take away from each token's policy gradient its mean over the sampler's draws.

That mean is zero only if the sampler is the trainer. Otherwise it is a drift that no reward asked for.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from prime_rl.algorithm.distributions import mask_sums, per_id
from prime_rl.algorithm.sequences import Sequences

LOWEST_LOGPROB = -60.0  # of the sampler. An id this unlikely is never drawn, and a ratio with less could overflow


def centering(loss: Callable[[Sequences], Tensor], inputs: Sequences) -> Tensor:
    """For each token, `A * sum(q * w * log p)` over its mask, which is added to its loss.

    `-A * w` is the weight that the loss would give an id's `log p`, had that id been sampled. So we ask the loss.
    What it would give at an advantage of zero is a regulariser, whose whole purpose is its mean, and stays.
    """
    assert inputs.trainer_mask_logprobs is not None and inputs.mask_sizes is not None
    draws = _each_id_as_if_sampled(inputs)
    unrewarded = replace(draws, advantages=torch.zeros_like(draws.advantages))
    weights = logprob_gradient(loss, draws) - logprob_gradient(loss, unrewarded)
    return -mask_sums(draws.inference_logprobs.exp() * weights * inputs.trainer_mask_logprobs, inputs.mask_sizes)


@torch.enable_grad()
def logprob_gradient(loss: Callable[[Sequences], Tensor], inputs: Sequences) -> Tensor:
    """The derivative of the summed loss by each token's logprob."""
    logprobs = inputs.trainer_logprobs.detach().requires_grad_()
    total = loss(replace(inputs, trainer_logprobs=logprobs)).sum()
    if not total.requires_grad:
        return torch.zeros_like(logprobs)
    return torch.autograd.grad(total, logprobs, materialize_grads=True)[0]


def _each_id_as_if_sampled(inputs: Sequences) -> Sequences:
    log_p, log_q, sizes = inputs.trainer_mask_logprobs, inputs.inference_mask_logprobs, inputs.mask_sizes
    assert log_p is not None and log_q is not None and sizes is not None
    return Sequences(
        trainer_logprobs=log_p,
        inference_logprobs=log_q.clamp(min=LOWEST_LOGPROB),
        ref_logprobs=inputs.ref_mask_logprobs,
        advantages=per_id(inputs.advantages, sizes),
        loss_mask=per_id(inputs.loss_mask, sizes),
        entropy=None if inputs.entropy is None else per_id(inputs.entropy.detach(), sizes),
        mask_sizes=per_id(sizes, sizes),
        lengths=mask_sums(sizes, inputs.lengths),
        hypothetical=True,
    )
