"""From a checkpoint back to a model: as a folder for a user, or as a broadcast for the servers."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import ModelConfig
from prime_rl.files.atomic import remove
from prime_rl.files.records import write_record
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.run.waiting import wait_until
from prime_rl.trainer.checkpoint import load_weights
from prime_rl.trainer.export import publishing_tensors, saved_buffers, write_model, write_weights
from prime_rl.trainer.policy import load_model
from prime_rl.transport.weights import CHECKSUMS_FILE


def export_checkpoint(checkpoint: Path, base: ModelConfig, destination: Path) -> None:
    """Write the model into the folder `destination`, in `base.dtype`. All but the weights is that of `base`."""
    model, dtype = load_model(base), getattr(torch, base.dtype)
    write_model(model, _restored(model, checkpoint, dtype), load_tokenizer(base), destination, dtype)


def broadcast_checkpoints(saved: RunFolder, steps: Sequence[int], run: Run) -> None:
    """Stand in for the trainer of `run`. The next weights are made ready during an eval, so two are on the disk."""
    model, dtype = load_model(run.model), getattr(torch, run.model.dtype)
    for index, step in enumerate(steps):
        if index >= 2:
            _discard_once_scored(run, steps[index - 2])
        with publishing_tensors(run.folder.broadcast(step)) as scratch:
            write_weights(model, _restored(model, saved.checkpoint(step), dtype), scratch, dtype)
            write_record(scratch / CHECKSUMS_FILE, weight_checksums(_stored_tensors(scratch)))


def _discard_once_scored(run: Run, step: int) -> None:
    report = run.folder.report(step, "eval")
    wait_until(report.exists, run.folder, "checkpoints", f"the eval of step {step}", run.wait_timeout_s)
    remove(run.folder.broadcast(step))


def _restored(model: PreTrainedModel, checkpoint: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    load_weights(weights, checkpoint)
    return saved_buffers(model) | {name: weight.to(dtype) for name, weight in weights.items()}


def _stored_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
