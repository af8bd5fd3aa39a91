"""PEFT's LoRA layers in a frozen model: which linear layers get them, and how they are switched off."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import Conv1D, PreTrainedModel

from prime_rl.adapter_info import BASE_KEY, AdapterInfo, BaseFiles
from prime_rl.configs.lora import LoRAConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import ORIGIN_FILE, model_folder, origin
from prime_rl.trainer.loading import base_checksums, decoder_layers

logger = logging.getLogger(__name__)

ROUTED = {"experts", "gate", "router", "shared_expert_gate"}  # what transformers calls experts, and their routers


class LoRA:
    """Adds the adapter to `model`. Its A is drawn from torch's CPU generator and its B is zero, both in float32."""

    def __init__(self, model: PreTrainedModel, config: LoRAConfig) -> None:
        targets, folder = choose_targets(model, config.target_modules), model_folder(model.name_or_path)
        self.base_checksums = base_checksums(model)
        # The server finds a layer by its name in the model's files, where at most the prefix may be missing.
        for name in targets:
            if not {f"{name}.weight", f"{name.partition('.')[2]}.weight"} & self.base_checksums.keys():
                raise UserError(f"{name} has another name in the model's files. Leave it out of `lora.target_modules`.")
        settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            BASE_KEY: _public_name(folder),
            "r": config.rank,
            "lora_alpha": config.alpha,
            "lora_dropout": config.dropout,
            "target_modules": targets,
            "fan_in_fan_out": isinstance(model.get_submodule(targets[0]), Conv1D),
        }
        self.info = AdapterInfo(settings, BaseFiles.of(folder))
        try:
            inject_adapter_in_model(LoraConfig(**settings), model)
        except ValueError as error:
            raise UserError(f"PEFT can't adapt this model. Set `lora.target_modules`. {error}") from error
        self.layers = [model.get_submodule(name) for name in targets]
        for layer in self.layers:
            layer.lora_A.float()
            layer.lora_B.float()
            layer.lora_dropout.train()

    @contextmanager
    def off(self) -> Iterator[None]:
        """PEFT's own switch also freezes the adapter, and FSDP would take that for good at its first pass."""
        for layer in self.layers:
            layer.forward = layer.base_layer.forward
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward


def choose_targets(model: PreTrainedModel, patterns: list[str] | None) -> list[str]:
    """The whole names of the layers to adapt. PEFT would read a short one as a fused tensor of experts too."""
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    weighted = {
        name: module for name, module in model.named_modules() if next(module.parameters(False), None) is not None
    }
    routed = [name for name in weighted if ROUTED & set(name.split("."))]
    linear = [name for name, module in weighted.items() if isinstance(module, nn.Linear | Conv1D) and module in inside]
    if not (allowed := [name for name in linear if name not in routed]):
        raise UserError(f"{type(model).__name__} has no linear layers in decoder layers, so LoRA has nothing to adapt.")
    if routed:
        logger.info("LoRA leaves the experts and their routers frozen.")
    for pattern in patterns or ():
        refused = [name for name in weighted if _matches(pattern, name) and name not in allowed]
        if ours := [name for name in refused if name in routed]:
            raise _refusal(f"{pattern!r} matches {ours[0]}, and experts and routers can't be adapted", allowed)
        if ours := [name for name in refused if isinstance(weighted[name], nn.Linear | nn.Embedding)]:
            raise _refusal(f"{pattern!r} matches {ours[0]}, and only the decoder layers can be adapted", allowed)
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
