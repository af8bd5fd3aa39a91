"""The models that the trainer holds and does not train: teachers, and the starting model as the reference."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.models.teacher import check_teacher
from prime_rl.trainer.model.loading import ShardedModel, decoder_layers
from prime_rl.trainer.model.norms import fuse_norms
from prime_rl.trainer.model.policy import Logits, Policy, enable_packing, hidden_at
from prime_rl.trainer.model.probe import head_shape
from prime_rl.trainer.packing import Indices, MicroBatch
from prime_rl.trainer.ranks import Ranks


class FrozenModel(nn.Module):
    """It is held in `dtype` alone. Its layers are sharded and its head is not, so its logits outlive its pass."""

    def __init__(self, source: ModelConfig, vocab_size: int, seq_len: int, ranks: Ranks) -> None:
        super().__init__()
        self.ranks, self.dtype = ranks, getattr(torch, source.dtype)
        sharded_model = ShardedModel(source, ranks, frozen=True)
        self.model = sharded_model.model
        self.head_shape = head_shape(self.model)
        self.can_pack = enable_packing(self.model, seq_len)
        fuse_norms(self.model)
        self._fit_vocabulary(vocab_size)
        self.model.requires_grad_(False)  # a resized head is a new one
        if ranks.world_size > 1:
            self._shard(sharded_model)
        self.model.to(ranks.device)

    @torch.no_grad()
    def forward(self, micro_batch: MicroBatch, nodes: Indices) -> Logits:
        hidden = hidden_at(self.model, micro_batch, nodes, self.dtype, self.ranks.device)
        return Logits.of(self.model, hidden, self.head_shape)

    @torch.no_grad()
    def _fit_vocabulary(self, size: int) -> None:
        """Models of one family pad their heads with different numbers of unused rows. A missing one gets the mean."""
        rows = len(self.model.get_output_embeddings().weight)
        if rows != size:
            self.model.resize_token_embeddings(size, mean_resizing=False)
            for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
                for table in layer.parameters():
                    table[rows:] = table[:rows].mean(dim=0)

    def _shard(self, sharded_model: ShardedModel) -> None:
        from torch.distributed.fsdp import fully_shard  # a slow import that one rank can do without

        mesh, layers = self.ranks.mesh(), decoder_layers(self.model)
        whole = set(self.parameters()) - {parameter for layer in layers for parameter in layer.parameters()}
        for layer in layers:
            sharded_model.hand_over(layer)
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        fully_shard(self, mesh=mesh, ignored_params=whole)


class FrozenBase:
    """The starting model of a LoRA run: the policy with its adapter off, and no second copy."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.can_pack = policy, bool(policy.micro_batch_tokens)

    @torch.no_grad()
    def __call__(self, micro_batch: MicroBatch, nodes: Indices) -> Logits:
        assert self.policy.lora is not None
        with self.policy.lora.off():
            return self.policy.logits(micro_batch, nodes)


class Hinted:
    """The teacher of self-distillation: the policy as it is now, or the starting model. The step gives it the hints."""

    def __init__(self, logits: Callable[[MicroBatch, Indices], Logits], can_pack: bool) -> None:
        self.logits, self.can_pack = logits, can_pack

    @torch.no_grad()
    def __call__(self, micro_batch: MicroBatch, nodes: Indices) -> Logits:
        logits = self.logits(micro_batch, nodes)
        return replace(logits, weight=logits.weight.detach())


Frozen = FrozenModel | FrozenBase | Hinted


class FrozenModels:
    """What the policy is measured against. A model that has several of these roles is held once."""

    def __init__(self, policy: Policy, start: ModelConfig, seq_len: int, algos: Mapping[str, AlgoConfig]) -> None:
        """`start` is the model that the training began with, whatever checkpoint it goes on from."""
        self.policy, self.start, self.seq_len, self.algos = policy, start, seq_len, algos
        self._loaded: dict[str, Frozen] = {}
        names = {
            source: algo.teacher.name for source, algo in algos.items() if algo.teacher and not algo.teacher.served
        }
        # By source: the end tokens that count as one, and the teachers that no server holds.
        self.end_tokens = {source: check_teacher(name, start, seq_len) for source, name in names.items()}
        self.teachers = {source: self.load(name) for source, name in names.items()}
        readers = {source: algo.demo_reader for source, algo in algos.items() if algo.type == "opsd"}
        hinted = {"policy": Hinted(policy.logits, bool(policy.micro_batch_tokens))}
        if "reference" in readers.values():
            hinted["reference"] = Hinted(reference := self.load_reference(), reference.can_pack)
        self.teachers |= {source: hinted[reader or "policy"] for source, reader in readers.items()}

    def load_reference(self) -> Frozen:
        """The starting model, which is read when a loss first needs it."""
        return self.load(self.start.name)

    def load(self, name: str) -> Frozen:
        policy, name = self.policy, _resolved(name)
        if name not in self._loaded:
            if policy.lora and name == _resolved(self.start.name):
                self._loaded[name] = FrozenBase(policy)
            else:
                source = self.start.model_copy(update={"name": name})
                self._loaded[name] = FrozenModel(source, policy.vocab_size, self.seq_len, policy.ranks)
        return self._loaded[name]


def _resolved(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name
