"""A transformers model from its folder."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GradientCheckpointingLayer, PreTrainedModel
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from prime_rl.adapter_info import is_adapter
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE

logger = logging.getLogger(__name__)

Prepare = Callable[[PreTrainedModel], None]  # gets the model once it is built, before any of its weights is read


def load_model(
    source: ModelConfig, dtype: torch.dtype = torch.float32, prepare: Prepare | None = None
) -> PreTrainedModel:
    with without_progress_bar(), _without_adapter(source.name) as name, _preparing(prepare) as options:
        try:
            model, found = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=source.trust_remote_code, output_loading_info=True, **options
            )
        except Exception as error:  # each file format and architecture raises its own kind
            cause = str(error).replace(name, source.name)
            raise UserError(f"Can't load {source.name} as a causal language model: {cause}") from error
    model.name_or_path = model.config.name_or_path = source.name
    if missing := sorted(found["missing_keys"]):
        raise UserError(f"{source.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model


def meta_model(source: ModelConfig) -> PreTrainedModel:
    """Build the model's modules with no weights."""
    try:
        config = AutoConfig.from_pretrained(source.name, trust_remote_code=source.trust_remote_code)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # each architecture raises its own kind
        raise UserError(f"Can't build {source.name} as a causal language model: {error}") from error


@contextmanager
def without_progress_bar() -> Iterator[None]:
    was_shown = is_progress_bar_enabled()
    disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            enable_progress_bar()


@contextmanager
def _without_adapter(name: str) -> Iterator[str]:
    """transformers applies an adapter that lies beside the weights, and can't be told not to. The server never does."""
    if not is_adapter(folder := Path(name).resolve()):
        yield name
        return
    logger.warning("The LoRA adapter in %s is ignored: only the model's own weights are loaded.", name)
    with TemporaryDirectory() as scratch:
        (view := Path(scratch, folder.name)).mkdir()
        for entry in folder.iterdir():
            if entry.name != ADAPTER_CONFIG_FILE:
                (view / entry.name).symlink_to(entry)
        yield str(view)


@contextmanager
def _preparing(prepare: Prepare | None) -> Iterator[dict[str, Any]]:
    """Arguments with which `from_pretrained` calls `prepare` where it would shard the model in its own way."""
    if prepare is None:
        yield {}
        return
    from transformers.distributed import DistributedConfig

    def in_its_place(model: PreTrainedModel, *_: object) -> PreTrainedModel:
        del model.config.distributed_config
        prepare(model)
        return model

    with patch.object(PreTrainedModel, "maybe_distribute_model", staticmethod(in_its_place)):
        yield {"distributed_config": DistributedConfig()}


def load_frozen(source: ModelConfig, prepare: Prepare | None = None) -> PreTrainedModel:
    """In `source.dtype` from the start, so that it never takes the memory of float32."""
    dtype = getattr(torch, source.dtype)
    model = load_model(source, dtype, prepare).eval()
    replace_parameters(model, lambda each: nn.Parameter(each.detach().to(dtype), False))  # a few may be in float32
    return model


def replace_parameters(model: nn.Module, replacement: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Tied ones stay tied."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    for tied in names.values():
        parameter = replacement(model.get_parameter(tied[0]))
        for owner, _, name in (each.rpartition(".") for each in tied):
            setattr(model.get_submodule(owner), name, parameter)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def saved_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
