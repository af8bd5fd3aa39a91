"""PEFT's LoRA layers in a frozen model: which linear layers get them, and what they compute, on and off."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from prime_rl.configs.trainer import LoRAConfig
from prime_rl.errors import UserError
from prime_rl.models.adapter_info import BASE_KEY, AdapterInfo, BaseFiles
from prime_rl.models.folder import ORIGIN_FILE, model_folder, origin, revision_of
from prime_rl.trainer.model.assembly import Assembly
from prime_rl.trainer.model.loading import ShardedModel, decoder_layers
from prime_rl.trainer.ranks import tensor_file_checksums
from prime_rl.transport.weights import name_matcher

logger = logging.getLogger(__name__)

ADAPTER = "default"  # PEFT's name for a model's only one
PLAIN = (nn.Linear.forward, Conv1D.forward)  # a subclass may compute something else
ROUTED = {"experts", "gate", "router", "shared_expert_gate"}  # what transformers calls experts, and their routers


class LoRA:
    """Adds the adapter to the model. Its A is drawn from torch's CPU generator and its B is zero, both in float32."""

    def __init__(self, sharded_model: ShardedModel, config: LoRAConfig) -> None:
        model, ranks = sharded_model.model, sharded_model.ranks
        targets, folder = choose_targets(model, config.target_modules), model_folder(model.name_or_path)
        # A server proves with these that it has the same base.
        self.base_checksums = Assembly(model, sharded_model.weights(), model.dtype, ranks).checksums()
        in_files = name_matcher(self.base_checksums)  # which is how the server finds a layer
        for name in targets:
            if in_files(f"{name}.weight") not in self.base_checksums:
                raise UserError(f"{name} has another name in the model's files. Leave it out of `lora.target_modules`.")
        settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            BASE_KEY: _public_name(folder),
            **({"revision": commit} if (commit := revision_of(folder)) else {}),
            "r": config.rank,
            "lora_alpha": config.alpha,
            "lora_dropout": config.dropout,
            "target_modules": targets,
            "fan_in_fan_out": isinstance(model.get_submodule(targets[0]), Conv1D),
        }
        self.info = AdapterInfo(settings, BaseFiles(checksums=tensor_file_checksums(folder, ranks)))
        try:
            inject_adapter_in_model(LoraConfig(**settings), model)
        except ValueError as error:
            raise UserError(f"PEFT can't adapt this model. Set `lora.target_modules`. {error}") from error
        self._on = True
        for layer in map(model.get_submodule, targets):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.lora_dropout.train()
            layer.forward = partial(self._forward, layer)

    @contextmanager
    def off(self) -> Iterator[None]:
        """PEFT's own switch also freezes the adapter, and FSDP would take that for good at its first pass."""
        self._on = False
        try:
            yield
        finally:
            self._on = True

    def _forward(self, layer: Any, inputs: Tensor) -> Tensor:
        """In place of PEFT's, which adds the update to the base's rounded output: in bfloat16, a small one is lost.

        Here it joins the product's float32 sum. The bias comes last, since it would swallow the update in the same way.
        """
        base, rows = layer.base_layer, inputs.reshape(-1, inputs.shape[-1])
        weight = base.weight if isinstance(base, Conv1D) else base.weight.T
        if self._on:
            narrow = layer.lora_A[ADAPTER](layer.lora_dropout[ADAPTER](rows)) * layer.scaling[ADAPTER]
            outputs = torch.addmm(layer.lora_B[ADAPTER](narrow), rows, weight)
        else:
            outputs = rows @ weight
        outputs = outputs.view(*inputs.shape[:-1], weight.shape[1])
        return outputs if base.bias is None else outputs + base.bias


def choose_targets(model: PreTrainedModel, patterns: list[str] | None) -> list[str]:
    """The whole names of the layers to adapt. PEFT would read a short one as a fused tensor of experts too."""
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    weighted = {
        name: module for name, module in model.named_modules() if next(module.parameters(False), None) is not None
    }
    routed = [name for name in weighted if ROUTED & set(name.split("."))]
    linear = [name for name, module in weighted.items() if type(module).forward in PLAIN and module in inside]
    if not (allowed := [name for name in linear if name not in routed]):
        raise UserError(f"{type(model).__name__} has no plain linear layers for LoRA to adapt.")
    if routed:
        logger.info("LoRA leaves the experts and their routers frozen.")
    for pattern in patterns or ():
        refused = [name for name in weighted if _matches(pattern, name) and name not in allowed]
        if ours := [name for name in refused if name in routed]:
            raise _refusal(f"{pattern!r} matches {ours[0]}, and experts and routers can't be adapted", allowed)
        if ours := [name for name in refused if isinstance(weighted[name], nn.Linear | nn.Embedding)]:
            raise _refusal(
                f"{pattern!r} matches {ours[0]}, and only the decoder layers' plain linear layers can be adapted",
                allowed,
            )
        if not any(_matches(pattern, name) for name in allowed):
            but = ", and experts can't be adapted" if routed else ""
            raise _refusal(f"{pattern!r} matches no linear layer{but}", allowed)
    return [name for name in allowed if patterns is None or any(_matches(pattern, name) for pattern in patterns)]


def _matches(pattern: str, name: str) -> bool:
    """A plain name is one whole part of the module's path. Anything else is searched for in the path."""
    return pattern in name.split(".") if re.fullmatch(r"\w+", pattern) else re.search(pattern, name) is not None


def _refusal(problem: str, allowed: list[str]) -> UserError:
    names = dict.fromkeys(name.rpartition(".")[2] for name in allowed)
    return UserError(f"In `lora.target_modules`, {problem}. Choose among {', '.join(names)}.")


def _public_name(folder: Path) -> str:
    """The hub id, if the folder is the hub's own copy and not a model that was trained from it."""
    return (not (folder / ORIGIN_FILE).exists() and origin(folder)) or str(folder)
