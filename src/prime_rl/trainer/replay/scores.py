"""Log-probabilities of sampled tokens, over their masks or over the whole vocabulary.

Throughout: `hidden` is [n, d], `weight` [vocab, d], `tokens` [n], `temperature` a scalar or [n], and each result is
float32 [n] unless it says otherwise. `hidden` and `weight` may differ in dtype. Under FSDP2, pass the weight while it
is unsharded. With a `soft_cap`, a product `z` gives the logit `soft_cap * tanh(z / soft_cap)`.
"""

import numpy as np
import torch
from torch import Tensor

from prime_rl.algorithm.distributions import draw_weights, kept_from_draws
from prime_rl.masks import SamplingMasks
from prime_rl.masks.layout import max_listed_ids
from prime_rl.trainer.replay.dense import DenseHead, dense_kl, dense_top_ids
from prime_rl.trainer.replay.functions import DENSE_ROWS, IdLogits, MaskLogprobs, Parts, TokenScores, id_spans
from prime_rl.trainer.replay.tiles import product_dtype


def replay_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    masks: SamplingMasks,
    temperature: float | Tensor = 1.0,
    *,
    soft_cap: float | None = None,
) -> Tensor:
    """Each token's differentiable logprob, normalised over its mask. ValueError if a token is not in its mask."""
    return replay_scores(hidden, weight, tokens, masks, temperature, soft_cap=soft_cap)[0]


def replay_scores(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    masks: SamplingMasks,
    temperature: float | Tensor = 1.0,
    *,
    entropy_grad: bool = False,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`replay_logprobs`, and the entropy over each mask, which is differentiable only with `entropy_grad`."""
    _check_head(hidden, weight, masks)
    tokens, temperature = _tokens(tokens, hidden), _temperatures(temperature, hidden)
    on_host = tokens.cpu().numpy()
    for span in id_spans(masks.counts):
        if len(outside := np.flatnonzero(~masks[span].contains(on_host[span]))):
            at = span.start + int(outside[0])
            raise ValueError(f"token {on_host[at]} at position {at} is not in its mask of {masks.counts[at]} ids")
    return _scores(hidden, weight, tokens, masks, temperature, entropy_grad, soft_cap)


def mask_logprobs(
    hidden: Tensor,
    weight: Tensor,
    masks: SamplingMasks,
    temperature: float | Tensor = 1.0,
    *,
    soft_cap: float | None = None,
) -> Tensor:
    """The differentiable logprob of every id of every mask, normalised within its mask.

    The result is float32 [total ids], row after row in the order of `masks.to_lists()`.
    """
    _check_head(hidden, weight, masks)
    parts = Parts(len(hidden), masks, product_dtype(hidden, weight), soft_cap)
    return MaskLogprobs.apply(hidden, weight, _temperatures(temperature, hidden), parts)


def log_kept_mass(
    hidden: Tensor,
    weight: Tensor,
    masks: SamplingMasks,
    tail_ids: Tensor,
    tail_logprobs: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    soft_cap: float | None = None,
) -> Tensor:
    """The differentiable log of the probability that the whole vocabulary's softmax puts inside each mask.

    The tails are [n, k]: ids drawn from outside each mask, and their logprobs among all the ids outside, which are
    -inf where there is no tail. With the weights that drew them, the value is exact and the gradient unbiased. With
    k = 0 it takes the dense head.
    """
    _check_head(hidden, weight, masks)
    tail_ids, tail_logprobs = (torch.as_tensor(each, device=hidden.device) for each in (tail_ids, tail_logprobs))
    if tail_ids.ndim != 2 or tail_ids.shape != tail_logprobs.shape or len(tail_ids) != len(hidden):
        shapes = f"{tuple(tail_ids.shape)} and {tuple(tail_logprobs.shape)}"
        raise ValueError(f"expected tail ids and logprobs of one shape, [{len(hidden)}, k], got {shapes}")
    if not masks.counts.all():
        raise ValueError(f"the mask at position {masks.counts.argmin()} is empty")
    anchors, temperature = _tokens(torch.from_numpy(masks.lowest_ids()), hidden), _temperatures(temperature, hidden)
    inside, _ = _scores(hidden, weight, anchors, masks, temperature, False, soft_cap)
    if not tail_ids.shape[1]:
        return full_scores(hidden, weight, anchors, temperature, soft_cap=soft_cap)[0] - inside
    tail_ids = torch.where(tail_logprobs.isinf(), anchors[:, None], tail_ids)
    draws = inside[:, None] + logit_gaps(hidden, weight, anchors, tail_ids, temperature, soft_cap=soft_cap)
    return kept_from_draws(draws, draw_weights(tail_logprobs.float()))


def logit_gaps(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    ids: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    soft_cap: float | None = None,
) -> Tensor:
    """[n, k] How far the logprob of each of `ids` lies above its row's token's, under any normalisation."""
    _check_head(hidden, weight)
    ids = torch.cat([_tokens(tokens, hidden)[:, None], ids], dim=1)
    if len(outside := ((ids < 0) | (ids >= len(weight))).nonzero()):
        at, column = outside[0].tolist()
        raise ValueError(f"id {int(ids[at, column])} at position {at} is not in the vocabulary of {len(weight)}")
    logits = IdLogits.apply(hidden, weight, ids, soft_cap)
    return (logits[:, 1:] - logits[:, :1]) / _temperatures(temperature, hidden)[:, None]


def full_scores(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    entropy_grad: bool = False,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's differentiable logprob over the whole vocabulary, and that entropy, as in `replay_scores`."""
    _check_head(hidden, weight)
    tokens = _tokens(tokens, hidden)
    outside = ((tokens < 0) | (tokens >= len(weight))).nonzero()
    if len(outside):
        at = int(outside[0])
        raise ValueError(f"token {int(tokens[at])} at position {at} is not in the vocabulary of {len(weight)}")
    return _scores(hidden, weight, tokens, None, _temperatures(temperature, hidden), entropy_grad, soft_cap)


@torch.no_grad()
def mask_mass(
    hidden: Tensor,
    weight: Tensor,
    masks: SamplingMasks,
    temperature: float | Tensor = 1.0,
    *,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The probability that the whole vocabulary's softmax puts inside each mask, and that softmax's entropy."""
    _check_head(hidden, weight, masks)
    temperature, dtype = _temperatures(temperature, hidden), product_dtype(hidden, weight)
    mass, entropy = torch.zeros_like(temperature), torch.zeros_like(temperature)
    for span in id_spans(masks.counts.clip(max=max_listed_ids(masks.vocab_size)), DENSE_ROWS):
        head = DenseHead(hidden[span], weight, masks[span], temperature[span], dtype, soft_cap)
        mass[span], entropy[span] = head.mass()
    return mass, entropy


def full_kl(
    hidden: Tensor,
    weight: Tensor,
    other_hidden: Tensor,
    other_weight: Tensor,
    temperature: float | Tensor = 1.0,
    other_temperature: float | Tensor = 1.0,
    *,
    forward: bool = False,
    soft_cap: float | None = None,
    other_soft_cap: float | None = None,
) -> Tensor:
    """KL(own || other) over the whole vocabulary, or with `forward` KL(other || own). The other gets no gradient."""
    _check_head(hidden, weight)
    _check_head(other_hidden, other_weight)
    if (len(hidden), len(weight)) != (len(other_hidden), len(other_weight)):
        shapes = [(len(hidden), len(weight)), (len(other_hidden), len(other_weight))]
        raise ValueError(f"expected two heads with the same tokens and vocabulary, got {shapes[0]} and {shapes[1]}")
    own = hidden, weight, _temperatures(temperature, hidden)
    other = other_hidden, other_weight, _temperatures(other_temperature, hidden)
    return dense_kl(*own, *other, forward, (soft_cap, other_soft_cap))


@torch.no_grad()
def top_ids(hidden: Tensor, weight: Tensor, k: int) -> Tensor:
    """[n, k] The ids of each token's largest logits, the largest first. This takes all the logits, a tile at a time."""
    _check_head(hidden, weight)
    return dense_top_ids(hidden, weight, min(k, len(weight)))


def _scores(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    masks: SamplingMasks | None,
    temperature: Tensor,
    entropy_grad: bool,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    parts = Parts(len(hidden), masks, product_dtype(hidden, weight), soft_cap)
    logprobs, entropy = TokenScores.apply(hidden, weight, temperature, tokens, parts)
    return logprobs, entropy if entropy_grad else entropy.detach()


def _check_head(hidden: Tensor, weight: Tensor, masks: SamplingMasks | None = None) -> None:
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1]:
        raise ValueError(f"expected hidden [n, d] and weight [vocab, d], got {hidden.shape} and {weight.shape}")
    if hidden.device != weight.device:
        raise ValueError(f"hidden is on {hidden.device}, but the weight is on {weight.device}")
    if hasattr(weight, "placements") or (weight.numel() and not weight.untyped_storage().size()):
        raise ValueError("the output weight is sharded: call the head inside the forward of the module that owns it")
    if masks is not None and len(masks) != len(hidden):
        raise ValueError(f"expected one mask for each of {len(hidden)} hidden states, got {len(masks)}")
    if masks is not None and masks.vocab_size != len(weight):
        raise ValueError(f"the masks have a vocabulary of {masks.vocab_size}, but the weight has {len(weight)} rows")


def _tokens(tokens: Tensor, hidden: Tensor) -> Tensor:
    tokens = torch.as_tensor(tokens, device=hidden.device)
    if tokens.shape != hidden.shape[:1] or (len(tokens) and tokens.is_floating_point()):
        raise ValueError(f"expected {len(hidden)} integer tokens, got {tokens.dtype} of shape {tuple(tokens.shape)}")
    return tokens.long()


def _temperatures(temperature: float | Tensor, hidden: Tensor) -> Tensor:
    values = torch.as_tensor(temperature, dtype=torch.float32).detach()
    if values.shape not in [(), (1,), (len(hidden),)]:
        raise ValueError(f"expected one temperature or {len(hidden)}, got shape {tuple(values.shape)}")
    valid = (values > 0) & values.isfinite()
    if not valid.all():
        raise ValueError(f"a temperature must be positive and finite, got {values[~valid][0].item()}")
    return values.to(hidden.device).expand(len(hidden))
