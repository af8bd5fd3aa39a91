"""Routing replay: each token takes the experts that the server chose for it.

A router of transformers scores the experts, takes the best with `topk`, and makes their gate weights from the scores.
Only the answer of that `topk` is replaced. The weights are still the router's own work, so it still has a gradient.

The routes of a micro-batch are an argument of each decoder layer, and hold only while it runs. So a layer that
is recomputed gets them again, and a micro-batch without them, such as a reference's, chooses its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.share import Shard
from prime_rl.trainer.packing import ExpertRoutes


class ForcedChoice(TorchFunctionMode):
    """Within it, a `topk` over [tokens, experts] picks `chosen`. `own` collects what it would have picked."""

    def __init__(self, chosen: Tensor, num_experts: int) -> None:
        super().__init__()
        self.chosen, self.num_experts = chosen, num_experts
        self.own: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if scores.shape[1:] != (self.num_experts,) or result.indices.shape != self.chosen.shape:
            return result  # some routers first choose among groups of experts
        self.own.append(result.indices)
        return torch.return_types.topk((scores.gather(1, self.chosen), self.chosen))


@dataclass(frozen=True)
class Routers:
    """Where a model chooses experts."""

    blocks: Mapping[int, nn.Module]  # each holds a router and its experts; by the index of their decoder layer
    num_layers: int
    num_experts: int
    top_k: int

    def attach(self, layers: Sequence[nn.Module]) -> None:
        """Make the layers take the argument `routes`."""
        columns = {index: column for column, index in enumerate(self.blocks)}
        for index, layer in enumerate(layers):
            layer.forward = partial(self._run_layer, layer.forward, self.blocks.get(index), columns.get(index))

    def read(self, batch: Shard) -> list[np.ndarray]:
        """Each rollout's routes, [input tokens, routers, top-k]. They are sets, and come in rising order."""
        routes = []
        for index, rollout in batch.numbered():
            try:
                routes.append(self._read(rollout))
            except ValueError as error:
                raise UserError(f"Can't replay the routes of batch {batch.step}: rollout {index} {error}.") from error
        return routes

    def _read(self, rollout: Rollout) -> np.ndarray:
        sent = rollout.fields.get("routed_experts")
        if sent is None:
            raise ValueError("has no `routed_experts`; sample it with `routed_experts` on")
        if sent.shape[1:] != (self.num_layers, self.top_k) or sent.dtype.kind not in "iu":
            raise ValueError(
                f"has {sent.dtype} of shape {list(sent.shape[1:])} for each token, "
                f"and the model needs ids for {self.num_layers} layers of {self.top_k} experts"
            )
        layers = list(self.blocks)  # the rows of dense layers mean nothing
        routes = np.sort(sent[:, layers], axis=2)
        faults = {
            f"an expert that is not among the model's {self.num_experts}": (routes < 0) | (routes >= self.num_experts),
            "the same expert twice": routes[..., 1:] == routes[..., :-1],
        }
        for fault, found in faults.items():
            if found.any():
                token, column, _ = np.argwhere(found)[0]
                raise ValueError(
                    f"has {fault}: {routes[token, column].tolist()} at token {token}, layer {layers[column]}"
                )
        return routes.astype(np.min_scalar_type(self.num_experts - 1), copy=False)

    def _run_layer(
        self,
        forward: Callable[..., Any],
        block: nn.Module | None,
        column: int | None,
        *args: Any,
        routes: ExpertRoutes | None = None,
        **kwargs: Any,
    ) -> Any:
        if routes is None or block is None:
            return forward(*args, **kwargs)
        own_forward = block.forward
        block.forward = partial(self._route, own_forward, routes.experts[:, column], routes.overruled[:, column])
        try:
            return forward(*args, **kwargs)
        finally:
            block.forward = own_forward

    def _route(self, forward: Callable[..., Any], chosen: Tensor, overruled: Tensor, *args: Any, **kwargs: Any) -> Any:
        with ForcedChoice(chosen.contiguous(), self.num_experts) as choice:
            output = forward(*args, **kwargs)
        (own,) = choice.own
        overruled.copy_((own.sort(dim=1).values != chosen).any(dim=1))
        return output
