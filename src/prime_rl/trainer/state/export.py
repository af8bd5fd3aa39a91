"""The model, or its adapter, as a folder that others can load. Each rank writes its own part of the weights."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from prime_rl.errors import UserError
from prime_rl.files.atomic import flush, remove
from prime_rl.models.adapter_info import AdapterInfo
from prime_rl.models.folder import (
    apply_umask,
    is_multimodal,
    is_of_tower,
    model_folder,
    read_settings,
    record_origin,
    text_config,
    weight_files,
)
from prime_rl.models.template import ChatTemplate
from prime_rl.models.tokenizer import Tokenizer, save_tokenizer
from prime_rl.trainer.model.assembly import Assembly, checksums_of, joined_checksums
from prime_rl.trainer.model.loading import without_progress_bar
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import Ranks, is_sharded, publishing_together, writing_together
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, ADAPTER_FILE, WEIGHTS_FILE, TensorChecksum, name_matcher

PAGE_BYTES = 1 << 16  # the largest in common use


@dataclass
class _Stretch:
    """NFS clients write back whole pages, so two hosts must never write to one. Rank 0 gets those at the edges."""

    path: Path
    start: int
    end: int
    edges: list[tuple[int, bytes]] = field(default_factory=list)

    def write(self, offset: int, tensor: Tensor) -> None:
        content = tensor.contiguous().cpu().view(-1).view(torch.uint8).numpy().data
        first = max(0, self.start + -self.start % PAGE_BYTES - offset)
        last = max(first, self.end - self.end % PAGE_BYTES - offset)
        _write_at(self.path, offset + first, content[first:last])
        edges = [(offset, content[:first]), (offset + last, content[last:])]
        self.edges += [(at, bytes(edge)) for at, edge in edges if edge]


def write_weights_file(
    assembly: Assembly, path: Path, destination: Path, others: dict[str, Tensor] | None = None
) -> dict[str, TensorChecksum]:
    """Returns the tensors' checksums. `destination` is the folder that an error names, and this rank adds `others`."""
    metadata, checksums = assembly.metadata(assembly.own_parts) | (others or {}), []

    def parts() -> Iterator[dict[str, Tensor]]:
        for part in chain(assembly.own(), [] if others is None else [others]):
            checksums.extend(checksums_of(part))
            yield part

    write_tensors(path, metadata, parts(), assembly.ranks, destination)
    return joined_checksums(checksums, assembly.ranks)


def write_tensors(
    path: Path, metadata: dict[str, Tensor], parts: Iterable[dict[str, Tensor]], ranks: Ranks, destination: Path
) -> None:
    """One safetensors file of all ranks' tensors. `metadata` outlines this rank's, and each has as many `parts`."""
    own = [(name, _dtype_name(each.dtype), list(each.shape), each.nbytes) for name, each in metadata.items()]
    entries, bounds, size = {}, [0], 0
    for rows in ranks.gather(own):
        for name, dtype, shape, nbytes in rows:
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size := size + nbytes]}
        bounds.append(size)
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    with writing_together(destination, ranks):
        if ranks.first:
            with path.open("wb") as file:
                file.write(header)
                file.truncate(len(header) + size)

    stretch = _Stretch(path, len(header) + bounds[ranks.rank], len(header) + bounds[ranks.rank + 1])
    for part in parts:
        with writing_together(destination, ranks):
            for name in list(part):  # emptied, so that it is gone before the next one comes
                stretch.write(len(header) + entries[name]["data_offsets"][0], part.pop(name))
    edges = [edge for own_edges in ranks.gather(stretch.edges) for edge in own_edges]
    with writing_together(destination, ranks):
        for offset, content in edges if ranks.first else ():
            _write_at(path, offset, content)


def _write_at(path: Path, offset: int, content: bytes | memoryview) -> None:
    # Not "r+b": for a file that it may also read, an NFS client fetches the bytes around a write and sends them back.
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        file.seek(offset)
        file.write(content)


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]


GENERATION_FILE = "generation_config.json"
STAGING_FOLDER = ".new_model"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def save_model(policy: Policy, tokenizer: Tokenizer | None, destination: Path) -> None:
    """Write the master weights: an adapter alone, or a model with the original's tokenizer and generation settings."""
    ranks = policy.ranks
    with publishing_together(destination, ranks, durable=True) as scratch:
        if policy.lora:
            tensors = gather_adapter(policy, policy.master_weights, torch.float32, torch.device("cpu"))
            with writing_together(destination, ranks):
                if ranks.first:
                    write_adapter(policy.lora.info, tensors, scratch)
            return
        assert tokenizer is not None
        write_model(
            Assembly(policy.model, policy.master_weights, torch.float32, ranks), tokenizer, scratch, destination
        )


def save_model_into(policy: Policy, tokenizer: Tokenizer | None, folder: Path) -> None:
    """`save_model`, for a folder of the user's. It replaces the files of an earlier save, and leaves all others."""
    ranks, own_file = policy.ranks, ADAPTER_FILE if policy.lora else WEIGHTS_FILE
    with ranks.together():
        if folder == Path(policy.model.name_or_path).resolve():
            raise UserError(f"{folder} holds the model that the training began with. Name another folder.")
        if others := sorted(path.name for path in folder.glob("*.safetensors") if path.name != own_file):
            raise UserError(f"{folder} holds other weights ({others[0]}), so it stays as it is. Name another folder.")
    save_model(policy, tokenizer, staged := folder / STAGING_FOLDER)
    with writing_together(folder, ranks):
        if ranks.first:
            for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == own_file):  # the weights come last
                if entry.is_dir():
                    remove(folder / entry.name)
                entry.replace(folder / entry.name)
            staged.rmdir()


def write_adapter(info: AdapterInfo, tensors: dict[str, Tensor], folder: Path) -> None:
    info.write(folder)
    with _plain_disk_errors():
        save_file(tensors, folder / ADAPTER_FILE, {"format": "pt"})
    shutil.copymode(folder / ADAPTER_CONFIG_FILE, folder / ADAPTER_FILE)  # safetensors lets only the owner read


def peft_names(master_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """From an adapter's names in the model to those in PEFT's file."""
    return {
        f"base_model.model.{name.removesuffix('.default.weight')}.weight": each for name, each in master_weights.items()
    }


def write_model(assembly: Assembly, tokenizer: Tokenizer, folder: Path, destination: Path) -> None:
    """The weights in the names and layout of the model's own files, with all that its folder holds beside them."""
    ranks, source, towers = assembly.ranks, model_folder(assembly.model.name_or_path), {}
    with writing_together(destination, ranks), ExitStack() as files:
        if is_multimodal(source):  # it keeps its towers, and its language model goes back to its place beside them
            opened = (files.enter_context(safe_open(path, "pt")) for path in weight_files(source))
            homes = {name: file for file in opened for name in file.offset_keys()}
            assembly.rename = name_matcher(homes)
            towers = {name: file.get_tensor(name) for name, file in homes.items() if ranks.first and is_of_tower(name)}
        if ranks.first:
            _write_small_files(assembly.model, tokenizer, folder, assembly.dtype)
    write_weights_file(assembly, folder / WEIGHTS_FILE, destination, towers)
    with writing_together(destination, ranks):
        flush(folder / WEIGHTS_FILE)  # each host has its own cache


def _write_small_files(model: PreTrainedModel, tokenizer: Tokenizer, folder: Path, dtype: torch.dtype) -> None:
    correct_tie_flag(model.config, model)
    # transformers loads generation settings that it refuses to save, such as a temperature without `do_sample`.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with _plain_disk_errors(), without_progress_bar():
            model.save_pretrained(folder, state_dict={})
    finally:
        model.generation_config = settings
    (folder / GENERATION_FILE).unlink(missing_ok=True)
    model.config.dtype = dtype  # `save_pretrained` wrote the compute dtype
    model.config.save_pretrained(folder)
    apply_umask(folder)
    save_tokenizer(tokenizer, folder)
    source = model_folder(model.name_or_path)
    for path in (*source.glob(GENERATION_FILE), *source.glob("*processor_config.json")):
        shutil.copyfile(path, folder / path.name)
    if is_multimodal(source):  # of which the model may know only the text's part
        config = read_settings(source / "config.json")
        for part in (config, config["text_config"]):
            part.pop("torch_dtype", None)
            part |= {"dtype": str(dtype).removeprefix("torch."), "tie_word_embeddings": _is_tied(model)}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _name_end_tokens(folder, [*_listed(settings.eos_token_id), *ChatTemplate(tokenizer, {}).end_tokens()])
    record_origin(source, folder)


def use_end_tokens(model: PreTrainedModel, token_ids: list[int]) -> None:
    """Have the model's exports name the tokens with which its renderer ends an answer."""
    model.generation_config.eos_token_id = token_ids


def _name_end_tokens(folder: Path, token_ids: list[int]) -> None:
    """Add to the generation settings those that they lack. A base model's may not name its template's end of turn."""
    config = text_config(folder)
    settings = read_settings(folder / GENERATION_FILE) or {key: config[key] for key in TOKEN_KEYS if key in config}
    named = _listed(settings.get("eos_token_id"))
    if set(token_ids) - set(named):
        settings["eos_token_id"] = list(dict.fromkeys([*named, *token_ids]))
        settings.pop("_from_model_config", None)  # with it, config.json's single token may take their place
        (folder / GENERATION_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def _listed(token_ids: int | list[int] | None) -> list[int]:
    return [] if token_ids is None else [token_ids] if isinstance(token_ids, int) else token_ids


@torch.no_grad()
def gather_adapter(
    policy: Policy, weights: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """On rank 0, its whole tensors by PEFT's names."""
    tensors = {}
    for name, weight in weights.items():
        weight = weight.detach().to(dtype)
        whole = weight.full_tensor() if is_sharded(weight) else weight
        if policy.ranks.first:
            tensors[name] = whole.to(device)
    return peft_names(tensors)


def correct_tie_flag(config: PreTrainedConfig, model: PreTrainedModel) -> None:
    """transformers unties a stored head that differs, but leaves the flag, by which other readers would drop it."""
    if not _is_tied(model):
        config.tie_word_embeddings = False


def _is_tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


@contextmanager
def _plain_disk_errors() -> Iterator[None]:
    """safetensors reports a full disk with an error of its own. Whoever publishes the folder explains an OSError."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error
