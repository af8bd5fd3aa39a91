"""The dense head: all the logits, one tile at a time, computed again for the backward pass instead of stored."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay.tiles import (
    EXCLUDED,
    HeadGradients,
    RunningSoftmax,
    fast_exp,
    logit_tiles,
    product_dtype,
    weight_blocks,
)


def dense_scores(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    masks: SamplingMasks | None,
    temperature: Tensor,
    entropy_grad: bool = False,
) -> tuple[Tensor, Tensor]:
    """Logprobs and entropies over the masks or, with none, over the whole vocabulary."""
    bitsets = None if masks is None else torch.from_numpy(masks.to_bitsets()).to(hidden.device)
    dtype = product_dtype(hidden, weight, replay=masks is not None)
    with torch.autocast(hidden.device.type, enabled=False):
        logprobs, entropy = _DenseScores.apply(hidden.to(dtype), weight, tokens, bitsets, temperature)
    return logprobs, entropy if entropy_grad else entropy.detach()


def dense_mass(hidden: Tensor, weight: Tensor, masks: SamplingMasks, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """The mass inside each mask, and the entropy over the whole vocabulary, from one pass over the logits."""
    bitsets = torch.from_numpy(masks.to_bitsets()).to(hidden.device)
    hidden = hidden.to(product_dtype(hidden, weight, replay=False))
    kept, everything = RunningSoftmax(temperature), RunningSoftmax(temperature)
    for ids, block in weight_blocks(weight, hidden.dtype):
        for rows, logits in logit_tiles(hidden, block, temperature):
            kept.add(rows, _exclude(logits.clone(), bitsets, rows, ids))
            everything.add(rows, logits)
    return (kept.peak - everything.peak).exp() * kept.total / everything.total, everything.entropy()


def dense_top_ids(hidden: Tensor, weight: Tensor, k: int) -> Tensor:
    hidden = hidden.to(product_dtype(hidden, weight, replay=False))
    best = torch.full((len(hidden), k), -torch.inf, device=hidden.device)
    best_ids = torch.zeros_like(best, dtype=torch.int64)
    for ids, block in weight_blocks(weight, hidden.dtype):
        for rows, logits in logit_tiles(hidden, block):
            values, columns = logits.topk(min(k, len(block)), sorted=False)
            best[rows], picks = torch.cat([best[rows], values], dim=1).topk(k)
            best_ids[rows] = torch.cat([best_ids[rows], columns + ids.start], dim=1).gather(1, picks)
    return best_ids


class _DenseScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, bitsets: Tensor | None, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        softmax, chosen = RunningSoftmax(temperature), torch.zeros_like(temperature)
        for ids, block in weight_blocks(weight, hidden.dtype):
            columns, here = _locate(tokens, ids)
            for rows, logits in logit_tiles(hidden, block, temperature):
                chosen[rows] += torch.where(here[rows], logits.gather(1, columns[rows]), 0)[:, 0]
                softmax.add(rows, _exclude(logits, bitsets, rows, ids))
        entropy = softmax.entropy()
        ctx.save_for_backward(hidden, weight, tokens, bitsets, temperature, softmax.peak, softmax.total, entropy)
        ctx.set_materialize_grads(False)  # an entropy that nobody used then costs nothing going back
        return chosen - softmax.peak - softmax.total.log(), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, bitsets, temperature, peak, total, entropy = ctx.saved_tensors
        gradients = HeadGradients(hidden, weight, ctx.needs_input_grad)
        scale = ((torch.zeros_like(temperature) if grad is None else grad) / temperature)[:, None]
        with torch.autocast(hidden.device.type, enabled=False):
            for ids, block in gradients.blocks():
                columns, here = _locate(tokens, ids)
                for rows, logits in logit_tiles(hidden, block, temperature):
                    # d logprob / d logit = (one_hot(token) - probabilities) / temperature
                    # d entropy / d logit = -probabilities * (log(probabilities) + entropy) / temperature
                    tile = fast_exp(_exclude(logits, bitsets, rows, ids).sub_(peak[rows, None]))
                    if grad_entropy is not None:
                        logits.add_((entropy[rows] - total[rows].log())[:, None]).mul_(tile)
                        logits.mul_((grad_entropy[rows] / temperature[rows] / total[rows])[:, None])
                    tile.mul_(-scale[rows] / total[rows, None])
                    if grad_entropy is not None:
                        tile.sub_(logits)
                    gradients.add(rows, tile.scatter_add_(1, columns[rows], scale[rows] * here[rows]))
        return gradients.by_hidden, gradients.by_weight, None, None, None


def _locate(tokens: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """[n, 1] each: a valid column of the block for each token, and whether the token really is there."""
    columns = tokens[:, None] - ids.start
    clamped = columns.clamp(0, ids.stop - ids.start - 1)
    return clamped, clamped == columns


def _exclude(logits: Tensor, bitsets: Tensor | None, rows: slice, ids: slice) -> Tensor:
    if bitsets is None:
        return logits
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    outside = (bitsets[rows, ids.start // 8 : (ids.stop + 7) // 8, None] & bits) == 0
    return logits.masked_fill_(outside.flatten(1)[:, : logits.shape[1]], EXCLUDED)
