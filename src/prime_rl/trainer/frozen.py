"""The models that the trainer holds and does not train: teachers, and the starting model as the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from torch import nn

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.trainer.loading import decoder_layers
from prime_rl.trainer.norms import fuse_norms
from prime_rl.trainer.packing import Indices, Pack
from prime_rl.trainer.policy import Logits, Policy, logits_at, takes_packs
from prime_rl.trainer.probe import logit_scale
from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.shards import Shards


class FrozenModel(nn.Module):
    """It is held in `dtype` alone. Its layers are sharded and its head is not, so its logits outlive its pass."""

    def __init__(self, source: ModelConfig, vocab_size: int, seq_len: int, ranks: Ranks) -> None:
        super().__init__()
        self.ranks, self.dtype = ranks, getattr(torch, source.dtype)
        shards = Shards(source, ranks, frozen=True)
        self.model = shards.model
        self.logit_scale = logit_scale(self.model)
        self.takes_packs = takes_packs(self.model, seq_len)
        fuse_norms(self.model)
        self._fit_vocabulary(vocab_size)
        self.model.requires_grad_(False)  # a resized head is a new one
        if ranks.world_size > 1:
            self._shard(shards)
        self.model.to(ranks.device)

    @torch.no_grad()
    def forward(self, pack: Pack, nodes: Indices) -> Logits:
        return logits_at(self.model, pack, nodes, self.dtype, self.logit_scale, self.ranks.device)

    @torch.no_grad()
    def _fit_vocabulary(self, size: int) -> None:
        """Models of one family pad their heads with different numbers of unused rows. A missing one gets the mean."""
        rows = len(self.model.get_output_embeddings().weight)
        if rows != size:
            self.model.resize_token_embeddings(size, mean_resizing=False)
            for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
                for table in layer.parameters():
                    table[rows:] = table[:rows].mean(dim=0)

    def _shard(self, shards: Shards) -> None:
        from torch.distributed.fsdp import fully_shard  # a slow import that one rank can do without

        mesh, layers = self.ranks.mesh(), decoder_layers(self.model)
        whole = set(self.parameters()) - {parameter for layer in layers for parameter in layer.parameters()}
        for layer in layers:
            shards.hand_over(layer)
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        fully_shard(self, mesh=mesh, ignored_params=whole)


class FrozenBase:
    """The starting model of a LoRA run: the policy with its adapter off, and no second copy."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.takes_packs = policy, bool(policy.pack_tokens)

    def __call__(self, pack: Pack, nodes: Indices) -> Logits:
        return self.policy.base_logits(pack, nodes)


Frozen = FrozenModel | FrozenBase


@dataclass(frozen=True)
class FrozenModels:
    """What the policy is measured against. A model that has several of these roles is held once."""

    algos: Mapping[str, AlgoConfig] = field(default_factory=dict)  # by source, as is the next
    teachers: Mapping[str, Frozen] = field(default_factory=dict)  # those that no server holds
    reference: Frozen | None = None
    end_tokens: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by source: those that count as one

    @classmethod
    def load(
        cls,
        start: ModelConfig,
        loss: LossConfig,
        algos: Mapping[str, AlgoConfig],
        vocab_size: int,
        seq_len: int,
        ranks: Ranks,
        policy: Policy | None = None,
        end_tokens: Mapping[str, Sequence[int]] | None = None,
    ) -> "FrozenModels":
        """`start` is the model that the run began with, whatever checkpoint it goes on from.

        `end_tokens` has what `check_teacher` returned for each teacher's name.
        """

        @cache
        def load(name: str) -> Frozen:
            if policy and policy.lora and name == _resolved(start.name):
                return FrozenBase(policy)
            return FrozenModel(start.model_copy(update={"name": name}), vocab_size, seq_len, ranks)

        names = local_teachers(algos)
        teachers = {source: load(_resolved(name)) for source, name in names.items()}
        ends = {source: end_tokens[name] for source, name in names.items()} if end_tokens else {}
        return cls(algos, teachers, load(_resolved(start.name)) if loss.needs_reference else None, ends)

    def of(self, source: str) -> list[Frozen]:
        """Those that score this source's rollouts."""
        return [model for model in (self.teachers.get(source), self.reference) if model is not None]


def local_teachers(algos: Mapping[str, AlgoConfig]) -> dict[str, str]:
    """By source, the name of each teacher that the trainer holds."""
    return {source: algo.teacher.name for source, algo in algos.items() if algo.teacher and not algo.teacher.served}


def _resolved(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name
