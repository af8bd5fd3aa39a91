"""The model as a folder that others can load."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from prime_rl.errors import UserError
from prime_rl.files.atomic import publishing
from prime_rl.models.folder import apply_umask, model_folder, record_origin
from prime_rl.models.tokenizer import Tokenizer, save_tokenizer
from prime_rl.trainer.policy import Policy

GENERATION_FILE = "generation_config.json"


def save_model(policy: Policy, tokenizer: Tokenizer, destination: Path) -> None:
    """Write the float32 masters, beside the original model's own tokenizer and generation settings."""
    tensors = gather_weights(policy, policy.masters, torch.float32, torch.device("cpu"))
    with policy.ranks.together():
        if policy.ranks.first:
            with publishing_tensors(destination, durable=True) as scratch:
                write_model(policy.model, tensors, tokenizer, scratch, torch.float32)


def write_model(
    model: PreTrainedModel, tensors: dict[str, Tensor], tokenizer: Tokenizer, folder: Path, dtype: torch.dtype
) -> None:
    write_weights(model, tensors, folder, dtype)
    save_tokenizer(tokenizer, folder)
    source = model_folder(model.name_or_path)
    if (source / GENERATION_FILE).is_file():
        shutil.copyfile(source / GENERATION_FILE, folder / GENERATION_FILE)
    record_origin(source, folder)


def write_weights(model: PreTrainedModel, tensors: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    """`tensors` in the names and layout of the model's own files, with its config."""
    correct_tie_flag(model.config, model)
    # transformers loads generation settings that it refuses to save, such as a temperature without `do_sample`.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=tensors)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    finally:
        model.generation_config = settings
    (folder / GENERATION_FILE).unlink(missing_ok=True)
    model.config.dtype = dtype  # `save_pretrained` wrote the compute dtype
    model.config.save_pretrained(folder)
    apply_umask(folder)


@torch.no_grad()
def gather_weights(
    policy: Policy, weights: dict[str, Tensor], dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """On rank 0, the whole weights and the buffers that are saved with them."""
    tensors = {name: buffer.to(device) for name, buffer in saved_buffers(policy.model).items()}
    for name, weight in weights.items():
        weight = weight.detach().to(dtype)
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        if policy.ranks.first:
            tensors[name] = whole.to(device)
    return tensors


def correct_tie_flag(config: PreTrainedConfig, model: PreTrainedModel) -> None:
    """transformers unties a stored head that differs, but leaves the flag, by which other readers would drop it."""
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        config.tie_word_embeddings = False


def saved_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


@contextmanager
def publishing_tensors(destination: Path, *, durable: bool = False) -> Iterator[Path]:
    try:
        with publishing(destination, durable=durable) as scratch:
            yield scratch
    except SafetensorError as error:  # how it reports a full disk
        raise UserError(f"Can't write {destination}: {error}") from error
