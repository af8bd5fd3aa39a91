"""The KL between two heads over the whole vocabulary, one tile at a time, computed again for the backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.trainer.replay.tiles import EXCLUDED, HeadGradients, fast_exp, logit_tiles, product_dtype, weight_blocks


def dense_kl(
    hidden: Tensor,
    weight: Tensor,
    temperature: Tensor,
    other_hidden: Tensor,
    other_weight: Tensor,
    other_temperature: Tensor,
    forward: bool,
) -> Tensor:
    hidden = hidden.to(product_dtype(hidden, weight))
    other_hidden = other_hidden.to(product_dtype(other_hidden, other_weight))
    with torch.autocast(hidden.device.type, enabled=False):
        return _DenseKL.apply(
            hidden, weight, temperature, other_hidden.detach(), other_weight.detach(), other_temperature, forward
        )


class _DenseKL(torch.autograd.Function):
    """With logits a and b, KL(a || b) = mean under a of (a - b) - logsumexp(a) + logsumexp(b)."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, temperature, *other, ctx.is_forward = inputs
        ours, theirs = _RunningMean(temperature), _RunningMean(temperature)
        a, b = (theirs, ours) if ctx.is_forward else (ours, theirs)
        for ids, block in weight_blocks(weight, hidden.dtype):
            for (rows, own), others in zip(logit_tiles(hidden, block, temperature), _tiles(ids, *other), strict=True):
                first, second = (others, own) if ctx.is_forward else (own, others)
                a.add(rows, first, first - second)
                b.add(rows, second)
        kl = a.weighted / a.total - (a.peak - b.peak) - (a.total / b.total).log()
        ctx.save_for_backward(hidden, weight, temperature, *other, ours.logsumexp(), theirs.logsumexp(), kl)
        return kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, temperature, *other, own_total, other_total, kl = ctx.saved_tensors
        by_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        gradients, scale = HeadGradients(hidden, weight, ctx.needs_input_grad[0], by_weight), grad / temperature
        with torch.autocast(hidden.device.type, enabled=False):
            for ids, block in gradients.blocks():
                tiles = zip(logit_tiles(hidden, block, temperature), _tiles(ids, *other), strict=True)
                for (rows, own), others in tiles:
                    log_p, log_t = own.sub_(own_total[rows, None]), others.sub_(other_total[rows, None])
                    tile = fast_exp(log_p)
                    if ctx.is_forward:  # d KL(t || p) / d logit = p - t
                        tile.sub_(fast_exp(log_t))
                    else:  # d KL(p || t) / d logit = p * (log p - log t - KL)
                        tile.mul_(log_p.sub_(log_t).sub_(kl[rows, None]))
                    gradients.add(rows, tile.mul_(scale[rows, None]))
        return gradients.by_hidden, gradients.by_weight, None, None, None, None, None


def _tiles(ids: slice, hidden: Tensor, weight: Tensor, temperature: Tensor) -> Iterator[Tensor]:
    return (logits for _, logits in logit_tiles(hidden, weight[ids].to(hidden.dtype), temperature))


class _RunningMean:
    """Each row's largest logit so far and, with x = logit - peak, its sums of exp(x) and of value * exp(x)."""

    def __init__(self, like: Tensor) -> None:
        self.peak = torch.full_like(like, EXCLUDED)
        self.total, self.weighted = torch.zeros_like(like), torch.zeros_like(like)

    def add(self, rows: slice, logits: Tensor, values: Tensor | None = None) -> None:
        """Take in a tile, and overwrite it."""
        peak = torch.maximum(self.peak[rows], logits.amax(dim=1))
        carried, weights = (self.peak[rows] - peak).exp(), fast_exp(logits.sub_(peak[:, None]))
        self.peak[rows], self.total[rows] = peak, carried * self.total[rows] + weights.sum(dim=1)
        if values is not None:
            self.weighted[rows] = carried * self.weighted[rows] + values.mul_(weights).sum(dim=1)

    def logsumexp(self) -> Tensor:
        return self.peak + self.total.log()
