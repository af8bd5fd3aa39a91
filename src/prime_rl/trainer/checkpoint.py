"""Save and load all that the next step depends on. The files are safetensors, and fit any number of ranks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from prime_rl.adapter_info import require_same_adapter
from prime_rl.errors import UserError
from prime_rl.run.checkpoints import flush_reports, prune_checkpoints, seal_checkpoint, verify_checkpoint
from prime_rl.run.run import Run
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.shared_files import publishing_together, tensor_file_checksums, writing_together

FILE_BYTES = 1 << 27  # the writer builds each file in memory
WEIGHTS = "model."  # the start of their names among the checkpoint's tensors


def save_checkpoint(
    optimizer: Optimizer, run: Run, step: int, data_position: dict[str, int], *, timed: bool = False
) -> None:
    ranks, directory, state = optimizer.policy.ranks, run.folder.checkpoint(step), _state(optimizer)
    sizes = accumulate(tensor.numel() * tensor.element_size() // ranks.world_size for tensor in state.values())
    files = {name: size // FILE_BYTES + 1 for name, size in zip(state, sizes, strict=True)}
    with publishing_together(directory, ranks, durable=True) as scratch:
        with _explaining("write", directory):
            writer = dcp.HuggingFaceStorageWriter(str(scratch), files, save_distributed=True)
            dcp.save(state, storage_writer=writer, no_dist=ranks.world_size == 1)
        known = tensor_file_checksums(scratch, ranks)
        with writing_together(directory, ranks):
            if ranks.first:
                if lora := optimizer.policy.lora:
                    lora.info.write(scratch)
                flush_reports(run.folder, step)
                seal_checkpoint(scratch, step, run.id, data_position, timed=timed, known=known)
    with ranks.together():
        if ranks.first and run.ckpt:
            prune_checkpoints(run.folder, run.ckpt)


def load_checkpoint(optimizer: Optimizer, directory: Path) -> dict[str, int]:
    """Restore the weights, the optimiser and the random state, and return the place in the data."""
    ranks, lora, state = optimizer.policy.ranks, optimizer.policy.lora, _state(optimizer)
    known = tensor_file_checksums(directory, ranks)
    with ranks.together():
        info = verify_checkpoint(directory, known)
        require_same_adapter(directory, lora.info if lora else None)
    with _explaining("load", directory):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(directory)), no_dist=ranks.world_size == 1)
    torch.set_rng_state(state["random_state"])
    optimizer.skipped_steps = int(state["skipped_steps"])
    optimizer.policy.refresh()
    return info.data_position


def load_weights(weights: dict[str, Tensor], directory: Path) -> None:
    """Fill these whole tensors, by their names in the model, however many ranks wrote the checkpoint."""
    verify_checkpoint(directory)
    state = {WEIGHTS + name: weight for name, weight in weights.items()}
    reader = dcp.HuggingFaceStorageReader(str(directory))
    stored = {name for name in reader.read_metadata().state_dict_metadata if name.startswith(WEIGHTS)}
    if odd := sorted(stored ^ state.keys()):
        name = odd[0].removeprefix(WEIGHTS)
        raise UserError(f"The checkpoint {directory} is of another model: only one of the two has {name}.")
    with _explaining("load", directory):
        dcp.load(state, storage_reader=reader, no_dist=True)


def read_weights(directory: Path) -> dict[str, Tensor]:
    """`load_weights`, for when there is no model to give their names and shapes."""
    verify_checkpoint(directory)
    stored: dict[str, Any] = dcp.HuggingFaceStorageReader(str(directory)).read_metadata().state_dict_metadata
    weights = {
        name.removeprefix(WEIGHTS): torch.empty(each.size) for name, each in stored.items() if name.startswith(WEIGHTS)
    }
    load_weights(weights, directory)
    return weights


def _state(optimizer: Optimizer) -> dict[str, Tensor]:
    """The live tensors, so that loading fills them in place. The learning rate follows from the step."""
    state = {"random_state": torch.get_rng_state(), "skipped_steps": torch.tensor(optimizer.skipped_steps)}
    for name, master in optimizer.policy.masters.items():
        state[WEIGHTS + name] = master.detach()
        state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.adamw.state[master].items()}
    return state


@contextmanager
def _explaining(verb: str, directory: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # raised on all ranks
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"Can't {verb} the checkpoint {directory}: {cause}") from error
