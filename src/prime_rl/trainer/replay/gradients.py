"""Where the parts of a head put their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
