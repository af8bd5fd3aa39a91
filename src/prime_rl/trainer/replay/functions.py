"""The heads' differentiable results, computed part after part so that their memory does not grow with the batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.algorithm.distributions import mask_sums, normalize
from prime_rl.masks import SamplingMasks
from prime_rl.masks.layout import max_listed_ids
from prime_rl.trainer.replay.dense import DenseHead
from prime_rl.trainer.replay.sparse import Entries, Gradients, SparseHead

PART_IDS = 1 << 20  # each takes up to 100 bytes while its part is worked on
SPARSE_ROWS, DENSE_ROWS = 8192, 2048
KEPT_IDS = 1 << 24  # up to this many logprobs wait for the backward pass, at 4 bytes each

Head = SparseHead | DenseHead


class Parts:
    """The rows that need a head. A single id needs none: it has logprob 0 whatever the weights are.

    A row that is kept as a bitset holds over 1/32 of the vocabulary, which is also about where a matrix product
    overtakes separate dot products. With no masks, all rows are one dense part.
    """

    def __init__(self, count: int, masks: SamplingMasks | None, dtype: torch.dtype, cap: float | None) -> None:
        self.masks, dense = masks, partial(DenseHead, dtype=dtype, cap=cap)
        self._parts: list[tuple[Callable[..., Head], np.ndarray]]
        if masks is None:
            self._parts = [(dense, np.arange(count))]
            return
        is_wide = masks.counts > max_listed_ids(masks.vocab_size)
        narrow, wide = np.flatnonzero(~is_wide & (masks.counts > 1)), np.flatnonzero(is_wide)
        sizes = masks.counts[narrow]
        sparse = partial(SparseHead, keeps=bool(sizes.sum() <= KEPT_IDS), cap=cap)
        self._parts = [(sparse, narrow[span]) for span in id_spans(sizes, SPARSE_ROWS)]
        self._parts += [(dense, wide[start : start + DENSE_ROWS]) for start in range(0, len(wide), DENSE_ROWS)]

    def heads(self, hidden: Tensor, weight: Tensor, temperature: Tensor) -> Iterator[tuple[Tensor, Head]]:
        """Each part's rows, and a head that is made anew from a copy of them."""
        for head, picked in self._parts:
            rows = torch.from_numpy(picked).to(hidden.device)
            masks = None if self.masks is None else self.masks.take(picked)
            yield rows, head(hidden.index_select(0, rows), weight, masks, temperature[rows])


def id_spans(counts: np.ndarray, most_rows: int | None = None) -> list[slice]:
    """Runs of rows with about `PART_IDS` ids each, or fewer."""
    counts = counts if most_rows is None else counts.clip(min=PART_IDS // most_rows)
    runs = (counts.cumsum(dtype=np.int64) - counts) // PART_IDS
    return [slice(*bounds) for bounds in pairwise([*np.flatnonzero(np.diff(runs, prepend=-1)).tolist(), len(counts)])]


class TokenScores(torch.autograd.Function):
    """Each token's logprob and entropy."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, temperature: Tensor, tokens: Tensor, parts: Parts
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, temperature, tokens)
        ctx.set_materialize_grads(False)  # an entropy that nobody used then costs nothing going back
        ctx.parts, ctx.memos = parts, []
        logprobs, entropy = torch.zeros_like(temperature), torch.zeros_like(temperature)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, head in parts.heads(hidden, weight, temperature):
                logprobs[rows], entropy[rows], memo = head.scores(tokens[rows])
                ctx.memos.append(memo)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, temperature, tokens = ctx.saved_tensors
        gradients = Gradients(hidden, weight, ctx.needs_input_grad)
        grad = torch.zeros_like(temperature) if grad is None else grad
        with torch.autocast(hidden.device.type, enabled=False):
            for (rows, head), memo in zip(ctx.parts.heads(hidden, weight, temperature), ctx.memos, strict=True):
                grads = grad[rows], None if grad_entropy is None else grad_entropy[rows]
                gradients.set_rows(rows, head.scores_backward(tokens[rows], memo, *grads, gradients))
        return *gradients.for_autograd(), None, None, None


class MaskLogprobs(torch.autograd.Function):
    """The logprob of every id of every mask. The result is the one tensor of that size, in either direction."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, temperature: Tensor, parts: Parts) -> Tensor:
        assert parts.masks is not None
        counts = parts.masks.counts
        sizes = torch.from_numpy(counts).to(hidden.device)
        out, starts = temperature.new_zeros(int(counts.sum())), sizes.cumsum(0) - sizes
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, head in parts.heads(hidden, weight, temperature):
                head.write_logits(out, starts[rows])
        for span, logits in _pieces(out, counts):
            logits.copy_(normalize(logits, sizes[span], temperature[span]))
        ctx.save_for_backward(hidden, weight, temperature, sizes, starts, out)
        ctx.parts = parts
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, temperature, sizes, starts, logprobs = ctx.saved_tensors
        gradients, totals = Gradients(hidden, weight, ctx.needs_input_grad), torch.zeros_like(temperature)
        for span, piece in _pieces(grad, ctx.parts.masks.counts):
            totals[span] = mask_sums(piece, sizes[span])

        def logit_gradients(totals: Tensor, temperature: Tensor, rows: Tensor, places: Tensor) -> Tensor:
            return (grad[places] - logprobs[places].exp_().mul_(totals[rows])).div_(temperature[rows])

        with torch.autocast(hidden.device.type, enabled=False):
            for rows, head in ctx.parts.heads(hidden, weight, temperature):
                own_gradients = partial(logit_gradients, totals[rows], temperature[rows])
                gradients.set_rows(rows, head.logits_backward(own_gradients, starts[rows], gradients))
        return *gradients.for_autograd(), None, None


class IdLogits(torch.autograd.Function):
    """The logits of a few ids for each token, [tokens, ids], with no temperature."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, cap: float | None) -> Tensor:
        ctx.save_for_backward(hidden, weight, ids)
        ctx.cap = cap
        return _entries(hidden, weight, ids, cap).logits().view(ids.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, ids = ctx.saved_tensors
        gradients = Gradients(hidden, weight, ctx.needs_input_grad)
        rows = grad.any(dim=1).nonzero()[:, 0]  # the kept-mass term leaves out about half of the tokens
        entries = _entries(hidden[rows], weight, ids[rows], ctx.cap)
        gradients.set_rows(rows, entries.backward(grad[rows].flatten(), gradients))
        return *gradients.for_autograd(), None, None


def _entries(hidden: Tensor, weight: Tensor, ids: Tensor, cap: float | None) -> Entries:
    ids = ids.int()
    return Entries(hidden, weight, ids.flatten(), ids.new_full(ids.shape[:1], ids.shape[1]), cap)


def _pieces(values: Tensor, counts: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with a view of the `values` of its ids."""
    start = 0
    for span in id_spans(counts):
        stop = start + int(counts[span].sum())
        yield span, values[start:stop]
        start = stop
