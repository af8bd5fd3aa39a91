"""The sparse head: only the logits that the masks name, and only the weight rows that they touch going back."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.masks import SamplingMasks

# Numbers in one block of the weight's gradient: it should fit a CPU's cache, and keep a GPU busy.
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 23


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
        grad, grad_hidden, grad_weight = grad.contiguous(), None, None
        if ctx.needs_input_grad[1]:  # first, so that its scratch is free again before `grad_hidden` is made
            if _adds_into_dense_grad(weight):
                _add_weight_gradient(weight.grad, hidden, rows, ids, grad)
                # Nothing is left to add, but None would skip the hooks that wait for the weight's gradient.
                grad_weight = torch.zeros_like(weight, layout=torch.sparse_coo)
            else:
                _add_weight_gradient(grad_weight := torch.zeros_like(weight), hidden, rows, ids, grad)
        if ctx.needs_input_grad[0]:
            grad_hidden = _kernels(hidden).weighted_sums(weight, offsets, ids, grad, hidden.dtype)
        return grad_hidden, grad_weight, None, None, None


def _add_weight_gradient(total: Tensor, hidden: Tensor, rows: Tensor, ids: Tensor, grad: Tensor) -> None:
    """Add to the rows of `total` that `ids` name, a block at a time: all at once, they would be most of our memory."""
    sorted_ids, order = ids.sort(stable=True)
    touched, counts = sorted_ids.long().unique_consecutive(return_counts=True)
    step = max(1, (_CPU_BLOCK if total.is_cpu else _GPU_BLOCK) // total.shape[1])
    sizes = [int(part.sum()) for part in counts.cpu().split(step)]
    for block, lengths, picks in zip(touched.split(step), counts.split(step), order.split(sizes), strict=True):
        sums = _kernels(hidden).weighted_sums(hidden, _offsets(lengths), rows[picks], grad[picks], total.dtype)
        total.index_add_(0, block, sums)


def _adds_into_dense_grad(weight: Tensor) -> bool:
    """Whether autograd would only add our gradient into a dense `.grad`, so that we may as well do that ourselves.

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
