"""The heads' two differentiable results, computed part after part in each direction."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.algorithm.distributions import mask_sums, normalize
from prime_rl.trainer.replay.gradients import Gradients
from prime_rl.trainer.replay.parts import Parts, id_spans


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


def _pieces(values: Tensor, counts: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with a view of the `values` of its ids."""
    start = 0
    for span in id_spans(counts):
        stop = start + int(counts[span].sum())
        yield span, values[start:stop]
        start = stop
