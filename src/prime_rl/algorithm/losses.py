"""The built-in losses, and the terms that combine with any loss.

A loss takes its own keys of `LossConfig` as arguments. It returns each token's loss, and whether the token's policy
gradient was dropped. A NaN is never dropped, so that the step is skipped.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from prime_rl.algorithm.distributions import mask_sums, per_id
from prime_rl.algorithm.inputs import LossInputs
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.loss_inputs import LOSS_INPUTS, Axis

LOWEST_LOGPROB = -60.0  # of the sampler. An id this unlikely is never drawn, and a ratio with less could overflow


@dataclass(frozen=True, eq=False, kw_only=True)
class Sequences(LossInputs):
    """Episodes end to end. They are whole if the loss's config says that it `needs_whole_sequences`."""

    lengths: Tensor
    kl_terms: Tensor | None = None  # each token's weighted KL to its teacher and to the reference; differentiable
    hypothetical: bool = False  # a term only asks what the loss would make of these tokens

    def sums(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its episode."""
        return self.per_token(torch.segment_reduce(values, "sum", lengths=self.lengths, unsafe=True))

    def per_token(self, values: Tensor) -> Tensor:
        """One value for each episode, repeated for each of its tokens."""
        return values.repeat_interleave(self.lengths, output_size=len(self.advantages))

    def split(self) -> Iterator[LossInputs]:
        """Each episode by itself, as a copy that its receiver may overwrite."""
        rows = {Axis.TOKEN: self.lengths.tolist()}
        if self.mask_sizes is not None:
            rows[Axis.MASK_ID] = mask_sums(self.mask_sizes, self.lengths).tolist()
        inputs = {
            name: values.split(rows[declared.axis])
            for name, declared in LOSS_INPUTS.items()
            if (values := getattr(self, name)) is not None
        }
        by_total = {sum(counts): counts for counts in rows.values()}  # where the two totals agree, so do the counts
        fields = {name: values.split(by_total[len(values)]) for name, values in self.fields.items()}
        for index in range(len(self.lengths)):
            yield LossInputs(
                **{name: parts[index].clone() for name, parts in inputs.items()},
                fields={name: parts[index].clone() for name, parts in fields.items()},
            )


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
    """Each token's loss with all the terms that the config adds, or 0 if its episode's ratio is out of bounds."""
    left_out = ~inputs.loss_mask
    if config.drops_sequences:
        bounds = config.sequence_ratio_low or 0, config.sequence_ratio_high or math.inf
        left_out = _outside(inputs.sums(inputs.log_ratio), *bounds)
        logprobs = inputs.trainer_logprobs  # cut off, since a ratio may have overflowed, and zero times that is NaN
        inputs = replace(inputs, trainer_logprobs=torch.where(left_out, logprobs.detach(), logprobs))
    losses, dropped = loss(inputs)
    if config.score_centering:
        losses = losses + centering(lambda draws: loss(draws)[0], inputs)
    if config.kept_mass_coef:
        term = kept_mass_term(lambda tokens: loss(tokens)[0], inputs, config)
        losses = losses + config.kept_mass_coef * term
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


def kept_mass_term(loss: Callable[[Sequences], Tensor], inputs: Sequences, config: LossConfig) -> Tensor:
    """`-w * max(A, 0) * log M`, for the mask's share `M` of the whole softmax, and the loss's weight `w` of the token.

    A logprob over the vocabulary is that over the mask plus `log M`, so replay alone lacks the gradient of
    `-w * A * log M`. Only its good half is added: with `A < 0` it would push probability to ids that were never tried.
    No ratio restrains a mask that a stale or coarse sampler got wrong, so `M ** power` weights it too. A wide
    mask needs little of it, since the policy gradient works there, and more would end its exploration.
    """
    assert inputs.log_kept_mass is not None and inputs.mask_sizes is not None
    weights = _reward_gradient(loss, replace(inputs, hypothetical=True)).clamp(max=0)
    weights = weights * ((config.kept_mass_power or 0) * inputs.log_kept_mass.detach()).exp()
    return weights * inputs.log_kept_mass / (inputs.mask_sizes if config.kept_mass_per_id else 1)


def centering(loss: Callable[[Sequences], Tensor], inputs: Sequences) -> Tensor:
    """Score centering: take away from each token's policy gradient its mean over the sampler's draws.

    That mean is zero only if the sampler is the trainer. Otherwise it is a drift that no reward asked for.
    The result is `A * sum(q * w * log p)` over each token's mask, which is added to its loss.
    `-A * w` is the weight that the loss would give an id's `log p`, had that id been sampled.
    """
    assert inputs.trainer_mask_logprobs is not None and inputs.mask_sizes is not None
    draws = _each_id_as_if_sampled(inputs)
    weights = _reward_gradient(loss, draws)
    return -mask_sums(draws.inference_logprobs.exp() * weights * inputs.trainer_mask_logprobs, inputs.mask_sizes)


def _reward_gradient(loss: Callable[[Sequences], Tensor], inputs: Sequences) -> Tensor:
    """`-A * w` for each token, by asking the loss. What it would give at an advantage of zero is a regulariser's."""
    unrewarded = replace(inputs, advantages=torch.zeros_like(inputs.advantages))
    return logprob_gradient(loss, inputs) - logprob_gradient(loss, unrewarded)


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
