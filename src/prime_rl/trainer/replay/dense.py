"""The dense head and the dense KL: all the logits, one tile at a time, computed again for the backward pass."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay.sparse import Gradients, places
from prime_rl.trainer.replay.tiles import (
    EXCLUDED,
    HeadGradients,
    RunningSoftmax,
    fast_exp,
    logit_tiles,
    product_dtype,
    spans,
    weight_blocks,
)


class DenseHead:
    """Has the methods of `SparseHead`, over the masks or, with none, the whole vocabulary. Factors are in `dtype`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        masks: SamplingMasks | None,
        temperature: Tensor,
        dtype: torch.dtype,
        cap: float | None,
    ) -> None:
        self.hidden, self.weight, self.temperature, self.cap = hidden.to(dtype), weight, temperature, cap
        self.bitsets = None if masks is None else torch.from_numpy(masks.to_bitsets()).to(hidden.device)

    def scores(self, tokens: Tensor) -> tuple[Tensor, Tensor, Any]:
        softmax, chosen = RunningSoftmax(self.temperature), torch.zeros_like(self.temperature)
        for ids, block in weight_blocks(self.weight, self.hidden.dtype):
            columns, here = _locate(tokens, ids)
            for rows, logits in logit_tiles(self.hidden, block, self.temperature, self.cap):
                chosen[rows] += torch.where(here[rows], logits.gather(1, columns[rows]), 0)[:, 0]
                softmax.add(rows, self._exclude(logits, rows, ids))
        entropy = softmax.entropy()
        return chosen - softmax.peak - softmax.total.log(), entropy, (softmax.peak, softmax.total, entropy)

    def scores_backward(
        self, tokens: Tensor, memo: Any, grad: Tensor, grad_entropy: Tensor | None, gradients: Gradients
    ) -> Tensor | None:
        (peak, total, entropy), temperature = memo, self.temperature
        sums, scale = self._sums(gradients), (grad / temperature)[:, None]
        for ids, block in sums.blocks():
            columns, here = _locate(tokens, ids)
            for rows, logits in logit_tiles(self.hidden, block, temperature, self.cap):
                # d logprob / d logit = (one_hot(token) - probabilities) / temperature
                # d entropy / d logit = -probabilities * (log(probabilities) + entropy) / temperature
                tile = fast_exp(self._exclude(logits, rows, ids).sub_(peak[rows, None]))
                if grad_entropy is not None:
                    logits.add_((entropy[rows] - total[rows].log())[:, None]).mul_(tile)
                    logits.mul_((grad_entropy[rows] / temperature[rows] / total[rows])[:, None])
                tile.mul_(-scale[rows] / total[rows, None])
                if grad_entropy is not None:
                    tile.sub_(logits)
                sums.add(rows, tile.scatter_add_(1, columns[rows], scale[rows] * here[rows]))
        return sums.by_hidden

    def write_logits(self, out: Tensor, starts: Tensor) -> None:
        cursors = starts.clone()
        for ids, block in weight_blocks(self.weight, self.hidden.dtype):
            for rows, logits in logit_tiles(self.hidden, block, cap=self.cap):
                in_tile, in_out = self._next_entries(cursors, rows, ids)
                out[in_out] = logits[in_tile]

    def logits_backward(
        self, logit_gradients: Callable[[Tensor, Tensor], Tensor], starts: Tensor, gradients: Gradients
    ) -> Tensor | None:
        sums, cursors = self._sums(gradients), starts.clone()
        for ids, block in sums.blocks():
            for rows in spans(self.hidden, axis=0):
                in_tile, in_out = self._next_entries(cursors, rows, ids)
                tile = self.temperature.new_zeros(rows.stop - rows.start, len(block))
                tile[in_tile] = logit_gradients(in_tile[0] + rows.start, in_out)
                sums.add(rows, tile)
        return sums.by_hidden

    def mass(self) -> tuple[Tensor, Tensor]:
        """The mass inside each mask, and the entropy over the whole vocabulary, from one pass over the logits."""
        kept, everything = RunningSoftmax(self.temperature), RunningSoftmax(self.temperature)
        for ids, block in weight_blocks(self.weight, self.hidden.dtype):
            for rows, logits in logit_tiles(self.hidden, block, self.temperature, self.cap):
                kept.add(rows, self._exclude(logits.clone(), rows, ids))
                everything.add(rows, logits)
        return (kept.peak - everything.peak).exp() * kept.total / everything.total, everything.entropy()

    def _sums(self, gradients: Gradients) -> HeadGradients:
        return HeadGradients(self.hidden, self.weight, gradients.by_hidden is not None, gradients.by_weight, self.cap)

    def _bits(self, rows: slice, ids: slice) -> Tensor:
        """A byte for each logit of a tile, which is 0 outside the masks."""
        assert self.bitsets is not None
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=self.bitsets.device)
        unpacked = self.bitsets[rows, ids.start // 8 : (ids.stop + 7) // 8, None] & bits
        return unpacked.flatten(1)[:, : ids.stop - ids.start]

    def _exclude(self, logits: Tensor, rows: slice, ids: slice) -> Tensor:
        return logits if self.bitsets is None else logits.masked_fill_(self._bits(rows, ids) == 0, EXCLUDED)

    def _next_entries(self, cursors: Tensor, rows: slice, ids: slice) -> tuple[tuple[Tensor, ...], Tensor]:
        """The masks' entries in a tile: where they are in it, and their places from each row's cursor, which moves."""
        in_tile = self._bits(rows, ids).nonzero(as_tuple=True)
        sizes = in_tile[0].bincount(minlength=rows.stop - rows.start)
        in_out = places(cursors[rows], sizes, in_tile[0])
        cursors[rows] += sizes
        return in_tile, in_out


def dense_top_ids(hidden: Tensor, weight: Tensor, k: int) -> Tensor:
    hidden = hidden.to(product_dtype(hidden, weight))
    best = torch.full((len(hidden), k), -torch.inf, device=hidden.device)
    best_ids = torch.zeros_like(best, dtype=torch.int64)
    for ids, block in weight_blocks(weight, hidden.dtype):
        for rows, logits in logit_tiles(hidden, block):
            values, columns = logits.topk(min(k, len(block)), sorted=False)
            best[rows], picks = torch.cat([best[rows], values], dim=1).topk(k)
            best_ids[rows] = torch.cat([best_ids[rows], columns + ids.start], dim=1).gather(1, picks)
    return best_ids


def _locate(tokens: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """[n, 1] each: a valid column of the block for each token, and whether the token really is there."""
    columns = tokens[:, None] - ids.start
    clamped = columns.clamp(0, ids.stop - ids.start - 1)
    return clamped, clamped == columns


def dense_kl(
    hidden: Tensor,
    weight: Tensor,
    temperature: Tensor,
    other_hidden: Tensor,
    other_weight: Tensor,
    other_temperature: Tensor,
    forward: bool,
    caps: tuple[float | None, float | None],
) -> Tensor:
    hidden = hidden.to(product_dtype(hidden, weight))
    other_hidden = other_hidden.to(product_dtype(other_hidden, other_weight))
    with torch.autocast(hidden.device.type, enabled=False):
        return _DenseKL.apply(
            hidden, weight, temperature, other_hidden.detach(), other_weight.detach(), other_temperature, forward, caps
        )


class _DenseKL(torch.autograd.Function):
    """With logits a and b, KL(a || b) = mean under a of (a - b) - logsumexp(a) + logsumexp(b)."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, temperature, *other, ctx.is_forward, ctx.caps = inputs
        ours, theirs = _RunningMean(temperature), _RunningMean(temperature)
        a, b = (theirs, ours) if ctx.is_forward else (ours, theirs)
        for ids, block in weight_blocks(weight, hidden.dtype):
            tiles = logit_tiles(hidden, block, temperature, ctx.caps[0]), _tiles(ids, ctx.caps[1], *other)
            for (rows, own), others in zip(*tiles, strict=True):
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
        gradients = HeadGradients(hidden, weight, ctx.needs_input_grad[0], by_weight, ctx.caps[0])
        scale = grad / temperature
        with torch.autocast(hidden.device.type, enabled=False):
            for ids, block in gradients.blocks():
                tiles = logit_tiles(hidden, block, temperature, ctx.caps[0]), _tiles(ids, ctx.caps[1], *other)
                for (rows, own), others in zip(*tiles, strict=True):
                    log_p, log_t = own.sub_(own_total[rows, None]), others.sub_(other_total[rows, None])
                    tile = fast_exp(log_p)
                    if ctx.is_forward:  # d KL(t || p) / d logit = p - t
                        tile.sub_(fast_exp(log_t))
                    else:  # d KL(p || t) / d logit = p * (log p - log t - KL)
                        tile.mul_(log_p.sub_(log_t).sub_(kl[rows, None]))
                    gradients.add(rows, tile.mul_(scale[rows, None]))
        return gradients.by_hidden, gradients.by_weight, None, None, None, None, None, None


def _tiles(ids: slice, cap: float | None, hidden: Tensor, weight: Tensor, temperature: Tensor) -> Iterator[Tensor]:
    return (logits for _, logits in logit_tiles(hidden, weight[ids].to(hidden.dtype), temperature, cap))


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
