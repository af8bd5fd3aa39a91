"""A transformers model from its folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import disable_progress_bar

from prime_rl.adapter_info import is_adapter
from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, TensorChecksum

logger = logging.getLogger(__name__)


def load_model(source: ModelConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    disable_progress_bar()
    with _without_adapter(source.name) as name:
        try:
            model, found = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=source.trust_remote_code, output_loading_info=True
            )
        except Exception as error:  # each file format and architecture raises its own kind
            cause = str(error).replace(name, source.name)
            raise UserError(f"Can't load {source.name} as a causal language model: {cause}") from error
    model.name_or_path = model.config.name_or_path = source.name
    if missing := sorted(found["missing_keys"]):
        raise UserError(f"{source.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model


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


def load_frozen(source: ModelConfig) -> PreTrainedModel:
    """In `source.dtype` from the start, so that it never takes the memory of float32."""
    dtype = getattr(torch, source.dtype)
    model = load_model(source, dtype).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # some architectures keep a few in float32
    return model


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def saved_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def base_checksums(model: PreTrainedModel) -> dict[str, TensorChecksum]:
    """Those that a broadcast of this whole model would carry. A server proves with them that it has the same base."""
    tensors = saved_buffers(model) | dict(model.named_parameters())
    return weight_checksums(revert_weight_conversion(model, tensors).items()).tensors
