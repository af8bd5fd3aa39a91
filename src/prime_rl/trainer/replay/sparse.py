"""The sparse head: only the logits that the masks name, and only the weight rows that they touch going back."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.masks import SamplingMasks


def sparse_scores(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    masks: SamplingMasks,
    temperature: Tensor,
    entropy_grad: bool = False,
) -> tuple[Tensor, Tensor]:
    """Logprobs and entropies, in float32 throughout. Each token must be in its mask.

    An entry is one id of one mask. `rows`, `ids` and `logits` have an element for each entry.
    """
    offsets, rows, ids = entries(masks, hidden.device)
    logits = _MaskedLogits.apply(hidden, weight, offsets, rows, ids)
    if not len(masks):
        return logits, logits if entropy_grad else logits.detach()

    def per_row(values: Tensor, reduce: str) -> Tensor:
        return torch.segment_reduce(values, reduce, offsets=offsets, unsafe=True)

    def per_entry(values: Tensor) -> Tensor:
        return values.index_select(0, rows)

    logits = (logits - per_entry(per_row(logits.detach(), "max"))) / per_entry(temperature)
    weights = logits.exp()
    total = per_row(weights, "sum")
    logprobs = per_row(torch.where(ids == per_entry(tokens), logits, 0), "sum") - total.log()
    with torch.set_grad_enabled(entropy_grad and torch.is_grad_enabled()):
        return logprobs, total.log() - per_row(weights * logits, "sum") / total


def sparse_logits(hidden: Tensor, weight: Tensor, masks: SamplingMasks, picked: np.ndarray) -> Tensor:
    """The float32 logit of each entry of the `picked` rows. The others are neither read nor copied."""
    return _MaskedLogits.apply(hidden, weight, *entries(masks, hidden.device, picked))


def entries(
    masks: SamplingMasks, device: torch.device, picked: np.ndarray | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's entries begin, and each entry's row and id. A row that is not `picked` has none."""
    arrays = masks.to_ids() if picked is None else (masks.take(picked).to_ids()[0], masks.counts * picked)
    ids, counts = (torch.from_numpy(array).to(device) for array in arrays)
    return _offsets(counts), torch.repeat_interleave(counts, output_size=len(ids)), ids


class _MaskedLogits(torch.autograd.Function):
    """`(hidden @ weight.T)[rows, ids]`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, offsets: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, offsets, rows, ids)
        return _kernels(hidden).dots(hidden, weight, rows, ids)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, offsets, rows, ids = ctx.saved_tensors
        weighted_sums = _kernels(hidden).weighted_sums
        grad, grad_hidden, grad_weight = grad.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            grad_hidden = weighted_sums(weight, offsets, ids, grad, hidden.dtype)
        if ctx.needs_input_grad[1]:
            sorted_ids, order = ids.sort(stable=True)
            touched, counts = sorted_ids.long().unique_consecutive(return_counts=True)
            sums = weighted_sums(hidden, _offsets(counts), rows[order], grad[order], weight.dtype)
            if _adds_into_dense_grad(weight):
                grad_weight = torch.sparse_coo_tensor(
                    touched[None], sums, weight.shape, is_coalesced=True, check_invariants=False
                )
            else:
                grad_weight = torch.zeros_like(weight).index_copy_(0, touched, sums)
        return grad_hidden, grad_weight, None, None, None


def _adds_into_dense_grad(weight: Tensor) -> bool:
    """Whether autograd will only add our gradient into a dense `.grad`, so that nobody sees that it was sparse.

    Zeroing and adding a whole dense gradient takes several times as long as the rest of the head.
    """
    if not weight.is_leaf or weight.grad is None or weight.grad.is_sparse or weight._backward_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)  # type: ignore[attr-defined]
    except RuntimeError:  # torch's way of saying that this is autograd.grad(), which hands the gradient out
        return False


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _kernels(tensor: Tensor) -> ModuleType:
    if tensor.device.type == "cpu":
        from prime_rl.trainer.replay import cpu_kernels

        return cpu_kernels
    from prime_rl.trainer.replay import gpu_kernels

    return gpu_kernels
