"""A transformers model, set up for training from the outside: precision, sharding and recomputation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from prime_rl.configs.lora import LoRAConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import OptimizationConfig, TrainerConfig
from prime_rl.errors import UserError
from prime_rl.jit import limit_product_caches
from prime_rl.trainer.compiling import compile_layers
from prime_rl.trainer.loading import decoder_layers
from prime_rl.trainer.norms import fuse_norms
from prime_rl.trainer.packing import Indices, Pack, pack_sequences
from prime_rl.trainer.probe import hidden_states, logit_scale, switch_to_tree_attention
from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.shards import Shards

logger = logging.getLogger(__name__)

CACHED_PRODUCTS = 64  # one pass needs a few dozen


@dataclass(frozen=True)
class Logits:
    """`scale * hidden @ weight.T`, not yet multiplied out."""

    hidden: Tensor
    weight: Tensor
    scale: float


class Policy(nn.Module):
    """The model computes in `dtype`. The optimiser updates `masters`, which are float32 and collect the gradient.

    With `lora` only the adapter has masters, and the base is held once, in `dtype`.
    """

    def __init__(
        self,
        source: ModelConfig,
        config: OptimizationConfig,
        seq_len: int,
        ranks: Ranks,
        lora: LoRAConfig | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        limit_product_caches(CACHED_PRODUCTS)
        self.ranks = ranks
        self.dtype: torch.dtype = getattr(torch, source.dtype)
        # No dropout: the trainer must score what the server sampled.
        shards = Shards(source, ranks, frozen=lora is not None)
        self.model = shards.model
        self.vocab_size = self.model.get_output_embeddings().weight.shape[0]
        self.logit_scale = logit_scale(self.model)
        self.pack_tokens = config.micro_batch_tokens if takes_packs(self.model, seq_len) else 0
        self.pack_stretch = config.micro_batch_stretch
        self.routers = None
        if isinstance(config, TrainerConfig) and config.enable_router_replay:
            from prime_rl.trainer.routing_probe import switch_to_routing_replay

            self.routers = switch_to_routing_replay(self.model)  # first, so that a recomputed layer gets its routes
        self.lora = None
        if lora:
            from prime_rl.trainer.lora import LoRA  # only such a run pays for importing PEFT

            self.lora = LoRA(shards, lora)
        if compile:  # which fuses the norms with their neighbours
            compile_layers(self.model, ranks.device)
        else:
            fuse_norms(self.model)
        layers = decoder_layers(self.model)
        if config.activation_checkpointing:
            if not layers:
                raise UserError(f"{type(self.model).__name__} does not support `activation_checkpointing`.")
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.masters = self._shard(shards) if ranks.world_size > 1 else self._keep_whole()

    def pack(self, sequences: Sequence[np.ndarray]) -> list[Pack]:
        ranks = self.ranks
        return pack_sequences(sequences, self.pack_tokens, ranks.rank, ranks.world_size, stretch=self.pack_stretch)

    def forward(self, pack: Pack, nodes: Indices, loss_of: Callable[[Logits], Tensor]) -> Tensor:
        """The loss of the logits at `nodes`. It is taken in here because only in here is a sharded head whole."""
        logits = logits_at(self.model, pack, nodes, self.dtype, self.logit_scale, self.ranks.device)
        nothing = logits.hidden[:0].sum().float()  # the backward pass must reach every layer on every rank
        return nothing + loss_of(logits) if len(nodes) else nothing

    @torch.no_grad()
    def base_logits(self, pack: Pack, nodes: Indices) -> Logits:
        """With the adapter off. A sharded head stays whole until the next backward pass ends."""
        assert self.lora is not None
        with self.lora.off():
            return logits_at(self.model, pack, nodes, self.dtype, self.logit_scale, self.ranks.device)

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
            if self.ranks.world_size > 1:  # FSDP would leave the embedding and the head whole for a backward pass
                self.reshard()  # type: ignore[operator]

    def trained(self) -> dict[str, Tensor]:
        """The parameters that have masters."""
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad or not self.lora}

    @torch.no_grad()
    def refresh(self) -> None:
        """Cast the masters to `dtype`, once for all the passes of a step. FSDP does its own casting."""
        if self.ranks.world_size == 1 and self.dtype != torch.float32:
            torch._foreach_copy_(list(self.trained().values()), list(self.masters.values()))

    def _keep_whole(self) -> dict[str, Tensor]:
        self.model.to(self.ranks.device)
        masters = {}
        for name, parameter in self.trained().items():
            masters[name] = master = parameter.detach()
            parameter.data = master.to(self.dtype)
            parameter.grad_dtype = torch.float32
            parameter.grad = master.grad = torch.zeros_like(master)
        # Its gradient is then a few rows added to the one above, not another vocabulary-sized tensor.
        self.model.get_input_embeddings().sparse = True
        return masters

    def _shard(self, shards: Shards) -> dict[str, Tensor]:
        # A slow import that one rank can do without.
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        mesh = self.ranks.mesh()
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (
            *decoder_layers(self.model),
            self,
        ):  # the root holds the embedding and the head, which may be tied
            shards.hand_over(module)
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision)
            # The loss is already divided by the tokens of all ranks, so gradients add up.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            sharded.set_reduce_scatter_unused_params(True)
        register_fsdp_forward_method(self, "base_logits")
        return self.trained()


def logits_at(
    model: PreTrainedModel, pack: Pack, nodes: Indices, dtype: torch.dtype, scale: float, device: torch.device
) -> Logits:
    hidden = hidden_states(model, pack, dtype, device).index_select(0, torch.from_numpy(nodes).to(device)).to(dtype)
    head = model.get_output_embeddings()
    if head.bias is None:
        return Logits(hidden, head.weight, scale)
    weight = torch.cat([head.weight, head.bias[:, None]], dim=1)  # one more column of the product
    return Logits(functional.pad(hidden, (0, 1), value=1.0), weight, scale)


def takes_packs(model: PreTrainedModel, seq_len: int) -> bool:
    """Switch the model to tree attention if it can be, and say if not."""
    if reason := switch_to_tree_attention(model, seq_len):
        logger.warning("%s takes one sequence a pass, which is slower: %s.", type(model).__name__, reason)
    return not reason
