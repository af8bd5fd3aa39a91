"""Linear layers whose weights get their gradients on a thread of their own, for a CPU with cores to spare.

A trainer that shares the CPU with a server has half the cores, and the server's half is idle once it has sampled a
batch. Further threads within a product would wait for each other whenever the server is busy. But nothing in a backward
pass waits for a weight's gradient, so those products can run whenever a core is free, and the result is the same.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from prime_rl.host import core_count

MIN_PRODUCTS = 2**26  # of numbers, in a layer. Fewer don't repay the handing over
MAX_PENDING = 64  # each keeps an input and a gradient, which together are less than what the backward pass has freed


class WeightGradients:
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._pending: deque[Future[None]] = deque()
        for module in (module for layer in layers for module in layer.modules()):
            if type(module) is nn.Linear and module.weight.requires_grad:
                module.forward = partial(self._forward, module)  # type: ignore[method-assign]

    @contextmanager
    def on_spare_cores(self) -> Iterator[None]:
        """Around a forward pass and its backward pass. The gradients are complete on the way out."""
        if 2 * (threads := torch.get_num_threads()) > core_count():
            yield
            return
        try:
            with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,)) as self._thread:
                yield
            self._await(0)
        finally:
            self._thread = None
            self._pending.clear()

    def _forward(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if self._thread is None or x.numel() * layer.out_features < MIN_PRODUCTS:
            return functional.linear(x, layer.weight, layer.bias)
        return _Linear.apply(x, layer.weight, layer.bias, self)

    def add(self, total: Tensor, upstream: Tensor, x: Tensor) -> None:
        assert self._thread is not None
        self._await(MAX_PENDING - 1)
        self._pending.append(self._thread.submit(_add_gradient, total, upstream, x))

    def _await(self, pending: int) -> None:
        while len(self._pending) > pending:
            self._pending.popleft().result()


def _add_gradient(total: Tensor, upstream: Tensor, x: Tensor) -> None:
    total.add_(upstream.t() @ x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gradients: WeightGradients) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gradients, ctx.total = gradients, weight.grad
        return functional.linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        rows = upstream.detach().reshape(-1, len(weight))
        ctx.gradients.add(ctx.total, rows, x.detach().reshape(len(rows), -1))
        return upstream @ weight, None, rows.sum(0) if ctx.needs_input_grad[2] else None, None
