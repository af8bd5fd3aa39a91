"""A transformers model, set up for training from the outside: precision, sharding, compilation and recomputation."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import MICRO_BATCH_STRETCH, MICRO_BATCH_TOKENS, LoRAConfig, TrainerConfig
from prime_rl.errors import UserError
from prime_rl.jit import limit_product_caches
from prime_rl.models.folder import has_experts
from prime_rl.spinning import yield_busy_cores
from prime_rl.trainer.model.linears import WeightGradients
from prime_rl.trainer.model.loading import ShardedModel, decoder_layers
from prime_rl.trainer.model.norms import fuse_norms
from prime_rl.trainer.model.probe import HeadShape, head_shape, hidden_states, switch_to_tree_attention
from prime_rl.trainer.model.routing import switch_to_routing_replay
from prime_rl.trainer.packing import Indices, MicroBatch
from prime_rl.trainer.ranks import Ranks

logger = logging.getLogger(__name__)

CACHED_PRODUCTS = 64  # one micro-batch needs a few dozen


@dataclass(frozen=True)
class Logits:
    """`hidden @ weight.T`, not yet multiplied out, and what the head does to that."""

    hidden: Tensor
    weight: Tensor
    shape: HeadShape

    @classmethod
    def of(cls, model: PreTrainedModel, hidden: Tensor, shape: HeadShape) -> "Logits":
        head = model.get_output_embeddings()
        if head.bias is None:
            return cls(hidden, head.weight, shape)
        weight = torch.cat([head.weight, head.bias[:, None]], dim=1)  # one more column of the product
        return cls(functional.pad(hidden, (0, 1), value=1.0), weight, shape)


class Policy(nn.Module):
    """The model computes in `dtype`. Its `master_weights` are float32, collect the gradient and take the updates.

    With `lora` only the adapter has master weights, and the base is held once, in `dtype`.
    """

    def __init__(
        self, source: ModelConfig, config: TrainerConfig, seq_len: int, ranks: Ranks, lora: LoRAConfig | None = None
    ) -> None:
        super().__init__()
        limit_product_caches(CACHED_PRODUCTS)
        if ranks.device.type == "cpu":
            yield_busy_cores()
        self.ranks = ranks
        self.dtype: torch.dtype = getattr(torch, source.dtype)
        # No dropout: the trainer must score what the server sampled.
        sharded_model = ShardedModel(source, ranks, frozen=lora is not None)
        self.model = sharded_model.model
        self.vocab_size = self.model.get_output_embeddings().weight.shape[0]
        self.head_shape = head_shape(self.model)
        tokens = config.micro_batch_tokens or MICRO_BATCH_TOKENS
        self.micro_batch_tokens = tokens if enable_packing(self.model, seq_len) else 0
        self.micro_batch_stretch = config.micro_batch_stretch or MICRO_BATCH_STRETCH
        self.routers = None
        if config.enable_router_replay:  # first, so that a recomputed layer gets its routes
            self.routers = switch_to_routing_replay(self.model)
        elif config.enable_router_replay is None and not config.model.compile and has_experts(Path(source.name)):
            with suppress(UserError):  # unset means wherever it can be done
                self.routers = switch_to_routing_replay(self.model)
        self.lora = None
        if lora:
            from prime_rl.trainer.model.lora import LoRA  # only such a run pays for importing PEFT

            self.lora = LoRA(sharded_model, lora)
        if config.model.compile:  # which fuses the norms with their neighbours
            _compile_layers(self.model, ranks.device)
        else:
            fuse_norms(self.model)
        layers = decoder_layers(self.model)
        if config.activation_checkpointing:
            if not layers:
                raise UserError(f"{type(self.model).__name__} does not support `activation_checkpointing`.")
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.master_weights = self._shard(sharded_model) if ranks.world_size > 1 else self._keep_whole()
        is_plain = not (lora or config.model.compile or config.activation_checkpointing or ranks.world_size > 1)
        self.weight_gradients = WeightGradients(layers if is_plain and ranks.device.type == "cpu" else ())

    def forward(self, micro_batch: MicroBatch, nodes: Indices) -> Tensor:
        return hidden_at(self.model, micro_batch, nodes, self.dtype, self.ranks.device)

    def logits(self, micro_batch: MicroBatch, nodes: Indices) -> Logits:
        """Run the model. A sharded head stays whole until the next backward pass ends, or until `reshard_head`."""
        return Logits.of(self.model, self(micro_batch, nodes), self.head_shape)

    def reshard_head(self) -> None:
        if self.ranks.world_size > 1:
            self.reshard()  # type: ignore[operator]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """With no gradient, and without an adapter's dropout."""
        dropouts = [module for module in self.modules() if isinstance(module, nn.Dropout) and module.training]
        for dropout in dropouts:
            dropout.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for dropout in dropouts:
                dropout.train()
            self.reshard_head()

    def trained(self) -> dict[str, Tensor]:
        """The parameters that have master weights."""
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad or not self.lora}

    @torch.no_grad()
    def cast_master_weights(self) -> None:
        """Copy the master weights into the model, in `dtype`, once for the whole step. FSDP does its own casting."""
        if self.ranks.world_size == 1 and self.dtype != torch.float32:
            torch._foreach_copy_(list(self.trained().values()), list(self.master_weights.values()))

    def _keep_whole(self) -> dict[str, Tensor]:
        self.model.to(self.ranks.device)
        master_weights = {}
        for name, parameter in self.trained().items():
            master_weights[name] = master = parameter.detach()
            parameter.data = master.to(self.dtype)
            parameter.grad_dtype = torch.float32
            parameter.grad = master.grad = torch.zeros_like(master)
        # Its gradient is then a few rows added to the one above, not another vocabulary-sized tensor.
        self.model.get_input_embeddings().sparse = True
        return master_weights

    def _shard(self, sharded_model: ShardedModel) -> dict[str, Tensor]:
        # A slow import that one rank can do without.
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = self.ranks.mesh()
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # The root holds the embedding and the head, which may be tied. The loss reads the head after the root has run.
        for module in (*decoder_layers(self.model), self):
            sharded_model.hand_over(module)
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=module is not self)
            # The loss is already divided by the tokens of all ranks, so gradients add up.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            sharded.set_reduce_scatter_unused_params(True)
        return self.trained()


def hidden_at(
    model: PreTrainedModel, micro_batch: MicroBatch, nodes: Indices, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return hidden_states(model, micro_batch, device).index_select(0, torch.from_numpy(nodes).to(device)).to(dtype)


def enable_packing(model: PreTrainedModel, seq_len: int) -> bool:
    """Switch the model to tree attention, and return whether that worked. If not, warn."""
    if reason := switch_to_tree_attention(model, seq_len):
        logger.warning("%s takes one sequence at a time, which is slower: %s.", type(model).__name__, reason)
    return not reason


def _compile_layers(model: PreTrainedModel, device: torch.device) -> None:
    """Compile each decoder layer, for any number of tokens. `packed_attention` keeps itself out of the graph."""
    if not (layers := decoder_layers(model)):
        raise UserError(f"{type(model).__name__} does not support `compile`.")
    variable, usual = ("CXX", ["g++"]) if device.type == "cpu" else ("CC", ["gcc", "clang"])
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        raise UserError(
            f"`compile` needs the compiler {' or '.join(names)}. Install it, or name another in {variable}."
        )
    # A layer has a version with and without gradients, and for each kind of attention. Past the limit it runs eagerly.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    for layer in layers:
        layer.forward = partial(_without_gradients, layer, torch.compile(layer.forward, dynamic=True))


def _without_gradients(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch compiles nothing that reads a bfloat16 weight with a float32 `.grad`, so those are put aside meanwhile."""
    gradients = {weight: weight.grad for weight in layer.parameters() if weight.grad is not None}
    try:
        for weight in gradients:
            weight.grad = None
        return forward(*args, **kwargs)
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient
