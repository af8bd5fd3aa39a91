"""Adapters that have left zero, and the plain model that each stands for."""

import torch
from transformers import Conv1D

from prime_rl.configs.trainer import LoRAConfig
from tests.trainer_cases import make_trainer, plain_model

LORA = LoRAConfig(rank=3, alpha=5)  # an odd rank, which two ranks can't share evenly


def lora_trainer(folder, config, dtype="float32", lora=LORA, **more):
    """With a random B, without which A would get no gradient. It is the same on any number of ranks."""
    trainer = make_trainer(folder, config, dtype, lora=lora, **more)
    policy = trainer.policy
    torch.manual_seed(0)
    for name, master in policy.master_weights.items():
        if "lora_B" in name:
            whole = 0.03 * torch.randn(master.shape)
            own = whole.chunk(policy.ranks.world_size)[policy.ranks.rank]
            (master.detach().to_local() if hasattr(master, "to_local") else master).copy_(own)
    policy.cast_master_weights()
    return trainer


def lora_policy(*arguments, **options):
    return lora_trainer(*arguments, **options).policy


def merged_model(folder, master_weights, lora=LORA):
    """The plain model with `W + alpha / rank * B @ A` for weights, and the leaves A and B by their names."""
    model = plain_model(folder).requires_grad_(False)
    leaves = {name: master.detach().cpu().clone().requires_grad_() for name, master in master_weights.items()}
    for name in {name.partition(".lora_")[0] for name in leaves}:
        layer = model.get_submodule(name)
        update = (
            lora.alpha / lora.rank * leaves[f"{name}.lora_B.default.weight"] @ leaves[f"{name}.lora_A.default.weight"]
        )
        weight = layer.weight + (update.T if isinstance(layer, Conv1D) else update)
        del layer.weight
        layer.weight = weight
    return model, Leaves(leaves)


class Leaves(dict):
    def named_parameters(self):
        return self.items()
