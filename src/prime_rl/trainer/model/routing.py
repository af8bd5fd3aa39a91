"""Routing replay: each token takes the experts that the server chose for it.

A router of transformers scores the experts, takes the best with `topk`, and makes their gate weights from the scores.
Only the answer of that `topk` is replaced. The weights are still the router's own work, so it still has a gradient.

The routes of a micro-batch are an argument of each decoder layer, and hold only while it runs. So a layer that
is recomputed gets them again, and a micro-batch without them, such as a reference's, chooses its own.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Rollout, Shard
from prime_rl.trainer.model.loading import decoder_layers, meta_model
from prime_rl.trainer.model.probe import SEQUENCES, hidden_states
from prime_rl.trainer.packing import ExpertRoutes, pack_sequences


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


CPU = torch.device("cpu")


def check_routers(source: ModelConfig) -> None:
    """As much as can be tried without the model's weights, which may take minutes to load."""
    model = meta_model(source)
    with _refusing(model):
        _find_routers(model)


def switch_to_routing_replay(model: PreTrainedModel) -> Routers:
    """From here on, a micro-batch that has routes is run with them. A model that would not follow them is refused."""
    with _refusing(model):
        routers = _find_routers(model)
        routers.attach(decoder_layers(model))
        _try_whole_model(model, routers)
    return routers


@contextmanager
def _refusing(model: PreTrainedModel) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise UserError(
            f"The routes of {type(model).__name__} can't be replayed: {error}. "
            "Set `trainer.enable_router_replay = false`."
        ) from error


def _find_routers(model: PreTrainedModel) -> Routers:
    config, layers = model.config.get_text_config(), decoder_layers(model)
    found = [(at, each) for at, layer in enumerate(layers) for each in layer.modules() if hasattr(each, "experts")]
    if not found:
        raise NotImplementedError("none of its layers has a module of `experts`")
    if len(dict(found)) < len(found) or len(layers) != config.num_hidden_layers:
        raise NotImplementedError("its routers don't match its layers one to one")
    kinds = {(type(block), *(weight.shape for weight in block.parameters())): block for _, block in found}
    sizes = {_try_block(block, config.hidden_size) for block in kinds.values()}
    if len(sizes) > 1:
        raise NotImplementedError("its layers differ in their numbers of experts")
    return Routers(dict(found), len(layers), *sizes.pop())


class _NoExperts(nn.Module):
    """Stands in for a block's experts, and notes what the router gives them."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.ids, self.weights = top_k_index, top_k_weights
        return torch.zeros_like(hidden_states)


@torch.no_grad()
def _try_block(block: nn.Module, width: int) -> tuple[int, int]:
    """Its number of experts and its top-k. A copy with random weights is run, so the block's own may be absent."""
    name, generator, given = type(block).__name__, torch.Generator().manual_seed(0), _NoExperts()
    experts = block.get_submodule("experts")
    block = copy.deepcopy(block, {id(experts): given}).to_empty(device=CPU).float().eval()
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.copy_(torch.randn(tensor.shape, generator=generator) / width**0.5)
    hidden = torch.randn(1, 64, width, generator=generator)
    try:
        block(hidden)
        num_experts, (tokens, top_k) = cast(int, experts.num_experts), given.ids.shape
    except Exception as error:  # it is another library's code, called as most such blocks are
        raise NotImplementedError(f"{name} does not hand its experts their ids and gate weights") from error
    own, weights = given.ids, given.weights

    def weights_of(chosen: Tensor) -> Tensor:
        with ForcedChoice(chosen, num_experts) as choice:
            block(hidden)
        if len(choice.own) != 1 or not torch.equal(given.ids, chosen):
            raise NotImplementedError(f"{name} does not choose its experts with one top-k")
        return given.weights

    if not torch.allclose(weights_of(own.flip(1)), weights.flip(1)):
        raise NotImplementedError(f"{name} weighs its experts by their order, which the server does not send")
    others = (own + torch.randint(num_experts, (tokens, 1), generator=generator)) % num_experts
    if not (weights_of(others) > 0).all():
        raise NotImplementedError(f"{name} gives no weight to experts that it would not have chosen")
    return num_experts, top_k


@torch.no_grad()
def _try_whole_model(model: PreTrainedModel, routers: Routers) -> None:
    """Each layer's experts must be called with the random routes that the pass was given."""
    (micro_batch,) = pack_sequences(SEQUENCES[:1], 0)
    shape = len(micro_batch.token_ids), len(routers.blocks), routers.num_experts
    routes = ExpertRoutes.of(np.sort(np.random.default_rng(0).random(shape).argsort()[..., : routers.top_k]), CPU)
    called: list[list[list[int]]] = []

    def note(_experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        called.append((kwargs["top_k_index"] if "top_k_index" in kwargs else args[1]).tolist())

    with ExitStack() as hooks:
        for block in routers.blocks.values():
            hooks.enter_context(block.get_submodule("experts").register_forward_pre_hook(note, with_kwargs=True))
        hidden_states(model, replace(micro_batch, routes=routes), CPU)
    if called != routes.experts.transpose(0, 1).tolist():
        raise NotImplementedError("its experts are not called with the routes that its layers are given")
