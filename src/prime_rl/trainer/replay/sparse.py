"""The sparse head: a dot product for each id of each mask."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay.tiles import cap_slopes, capped


class Gradients:
    """One tensor for `hidden` and one for `weight`, or None if it is not `wanted`, however many parts there are.

    Where it can be, the weight's is its `.grad` itself. Zeroing and adding another one takes several times as long as
    the rest of the sparse head, and is most of the memory of the dense one.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> None:
        self._weight, self._in_place = weight, wanted[1] and _adds_into_dense_grad(weight)
        self.by_hidden = torch.zeros_like(hidden) if wanted[0] else None
        self.by_weight = weight.grad if self._in_place else torch.zeros_like(weight) if wanted[1] else None

    def set_rows(self, rows: Tensor, by_hidden: Tensor | None) -> None:
        if self.by_hidden is not None and by_hidden is not None:
            self.by_hidden.index_copy_(0, rows, by_hidden.to(self.by_hidden.dtype))

    def for_autograd(self) -> tuple[Tensor | None, Tensor | None]:
        if self._in_place:  # nothing is left to add, but None would skip the hooks that wait for the weight's gradient
            return self.by_hidden, torch.zeros_like(self._weight, layout=torch.sparse_coo)
        return self.by_hidden, self.by_weight


def _adds_into_dense_grad(weight: Tensor) -> bool:
    """Whether autograd would only add our gradient into a dense `.grad`, so that we may as well do that ourselves."""
    if not weight.is_leaf or weight.grad is None or weight.grad.is_sparse or weight._backward_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)  # type: ignore[attr-defined]
    except RuntimeError:  # torch's way of saying that this is autograd.grad(), which hands the gradient out
        return False


# Numbers in one block of the weight's gradient: it should fit a CPU's cache, and keep a GPU busy.
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 23


class Entries:
    """Some ids for each row of `hidden`. An entry is one of them: `rows` and `ids` have an element for each entry."""

    def __init__(self, hidden: Tensor, weight: Tensor, ids: Tensor, sizes: Tensor, cap: float | None) -> None:
        self.hidden, self.weight, self.ids, self.sizes, self.cap = hidden, weight, ids, sizes, cap
        self.offsets, self.rows = _offsets(sizes), torch.repeat_interleave(sizes, output_size=len(ids))

    def logits(self) -> Tensor:
        return capped(_kernels(self.hidden).dots(self.hidden, self.weight, self.rows, self.ids), self.cap)

    def backward(self, logit_gradients: Tensor, gradients: Gradients) -> Tensor | None:
        """Add to the weight's gradient, and return that of `hidden`."""
        if self.cap:
            logit_gradients = cap_slopes(self.logits(), self.cap).mul_(logit_gradients)
        if gradients.by_weight is not None:
            _add_weight_gradient(gradients.by_weight, self.hidden, self.rows, self.ids, logit_gradients)
        if gradients.by_hidden is None:
            return None
        return _kernels(self.hidden).weighted_sums(
            self.weight, self.offsets, self.ids, logit_gradients, self.hidden.dtype
        )


class SparseHead(Entries):
    """The ids of the masks, in float32 throughout.

    Unless it `keeps` the entries' logprobs for the backward pass, it computes them again there, and keeps nothing at
    all: a small tensor from each part would pin the freed memory around it.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, masks: SamplingMasks, temperature: Tensor, keeps: bool, cap: float | None
    ) -> None:
        ids, sizes = (torch.from_numpy(array).to(hidden.device) for array in masks.to_ids())
        super().__init__(hidden, weight, ids, sizes, cap)
        self.temperature, self.keeps = temperature, keeps

    def scores(self, tokens: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Logprobs, entropies, and a memo for `scores_backward`. Each token must be in its mask."""
        log_p = self._logprobs()
        logprobs = self._per_row(torch.where(self._is_sampled(tokens), log_p, 0), "sum")
        return logprobs, self._entropy(log_p), log_p if self.keeps else None

    def scores_backward(
        self, tokens: Tensor, memo: Any, grad: Tensor, grad_entropy: Tensor | None, gradients: Gradients
    ) -> Tensor | None:
        """Add to the weight's gradient, and return that of `hidden`. The formulas are in `DenseHead`."""
        log_p, scale = self._logprobs() if memo is None else memo, self._per_entry(grad / self.temperature)
        probabilities = log_p.exp()
        logit_gradients = (self._is_sampled(tokens).float() - probabilities).mul_(scale)
        if grad_entropy is not None:
            spread = (log_p + self._per_entry(self._entropy(log_p))).mul_(probabilities)
            logit_gradients -= spread.mul_(self._per_entry(grad_entropy / self.temperature))
        return self.backward(logit_gradients, gradients)

    def write_logits(self, out: Tensor, starts: Tensor) -> None:
        """Each row's go into `out` from its place in `starts` on, with no temperature."""
        out[places(starts, self.sizes, self.rows)] = self.logits()

    def logits_backward(
        self, logit_gradients: Callable[[Tensor, Tensor], Tensor], starts: Tensor, gradients: Gradients
    ) -> Tensor | None:
        """As `scores_backward`. `logit_gradients` gives those of some entries, from their rows and places."""
        return self.backward(logit_gradients(self.rows, places(starts, self.sizes, self.rows)), gradients)

    def _logprobs(self) -> Tensor:
        logits = self.logits()
        logits.sub_(self._per_entry(self._per_row(logits, "max"))).div_(self._per_entry(self.temperature))
        return logits.sub_(self._per_entry(self._per_row(logits.exp(), "sum").log()))

    def _entropy(self, log_p: Tensor) -> Tensor:
        return -self._per_row(log_p.exp().mul_(log_p), "sum")

    def _is_sampled(self, tokens: Tensor) -> Tensor:
        return self.ids == self._per_entry(tokens.int())

    def _per_row(self, values: Tensor, reduce: str) -> Tensor:
        return torch.segment_reduce(values, reduce, offsets=self.offsets, unsafe=True)

    def _per_entry(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows)


def places(starts: Tensor, sizes: Tensor, rows: Tensor) -> Tensor:
    """Where entries that lie row after row belong, if each row's `sizes` entries go from its place in `starts` on."""
    shifts = starts - _offsets(sizes)[:-1]
    return shifts.index_select(0, rows).add_(torch.arange(len(rows), device=rows.device))


def _add_weight_gradient(total: Tensor, hidden: Tensor, rows: Tensor, ids: Tensor, grad: Tensor) -> None:
    """Add to the rows of `total` that `ids` name, a block at a time: all at once, they would be most of our memory."""
    sorted_ids, order = ids.sort(stable=True)
    touched, counts = sorted_ids.long().unique_consecutive(return_counts=True)
    step = max(1, (_CPU_BLOCK if total.is_cpu else _GPU_BLOCK) // total.shape[1])
    sizes = [int(part.sum()) for part in counts.cpu().split(step)]
    for block, lengths, picks in zip(touched.split(step), counts.split(step), order.split(sizes), strict=True):
        sums = _kernels(hidden).weighted_sums(hidden, _offsets(lengths), rows[picks], grad[picks], total.dtype)
        total.index_add_(0, block, sums)


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _kernels(tensor: Tensor) -> ModuleType:
    if tensor.device.type == "cpu":
        from prime_rl.trainer.replay import cpu_kernels

        return cpu_kernels
    from prime_rl.trainer.replay import gpu_kernels

    return gpu_kernels
