"""Save and load all that the next step depends on. The files are safetensors, and fit any number of ranks."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from prime_rl.configs.shared import CheckpointConfig
from prime_rl.errors import UserError
from prime_rl.host import available_memory
from prime_rl.models.adapter_info import require_same_adapter
from prime_rl.models.folder import is_of_tower
from prime_rl.run.checkpoints import seal_checkpoint, verify_checkpoint
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.ranks import own_shard, publishing_together, tensor_file_checksums, writing_together

logger = logging.getLogger(__name__)

FILE_BYTES = 1 << 27  # the writer builds each file in memory
WEIGHTS = "model."  # the start of their names among the checkpoint's tensors
MOMENTS = "optimizer."
SCHEDULE_START = "schedule_start"


@dataclass(frozen=True)
class Stamp:
    """What a checkpoint says of its run."""

    run_id: str = ""
    data_position: dict[str, int] = field(default_factory=dict)
    timed: bool = False


class Background:
    """What a save needs to go on beside training: collectives of its own, and a copy of the state on the host.

    The copy's memory is kept from one save to the next, since getting it takes longer than filling it.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self.ranks = optimizer, optimizer.policy.ranks.for_thread()
        plain = ("use_pinned_memory", "use_shared_memory", "use_async_staging", "use_non_blocking_copy")
        self.stager = DefaultStager(StagingOptions(**dict.fromkeys(plain, False)))

    @cached_property
    def has_room(self) -> bool:
        """Whether the copy would leave every host half of its free memory."""
        needed = sum(own_shard(each).nbytes for each in _state(self._optimizer).values())
        needed *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if lacks_room := self.ranks.max(int(2 * needed > available_memory())):
            logger.warning("Training waits for each checkpoint, since the host has no room for a copy of the state.")
        return not lacks_room


def save_checkpoint(optimizer: Optimizer, directory: Path) -> None:
    begin_checkpoint(optimizer, directory, Stamp())()


def begin_checkpoint(
    optimizer: Optimizer, directory: Path, stamp: Stamp, background: Background | None = None
) -> Callable[[], None]:
    """Return what finishes the save.

    With a `background`, the state has been copied by then, so a thread may finish while training goes on.
    """
    ranks, state, step = (background or optimizer.policy).ranks, _state(optimizer), optimizer.steps
    sizes = accumulate(tensor.numel() * tensor.element_size() // ranks.world_size for tensor in state.values())
    files = {name: size // FILE_BYTES + 1 for name, size in zip(state, sizes, strict=True)}
    with ExitStack() as begun, _explaining("write", directory):
        scratch = begun.enter_context(publishing_together(directory, ranks, durable=True))
        writer = dcp.HuggingFaceStorageWriter(str(scratch), files, save_distributed=True)
        if background:  # it would wait for a GPU's stream, and on a new thread that is GPU 0's, whatever the rank
            writer.per_thread_copy_ahead = 0
        save: Any = partial(dcp.async_save, async_stager=background.stager) if background else dcp.save
        written = save(state, storage_writer=writer, process_group=ranks.group, no_dist=ranks.world_size == 1)
        publication = begun.pop_all()

    def finish() -> None:
        with publication, _explaining("write", directory):
            if isinstance(written, Future):
                written.result()
            known = tensor_file_checksums(scratch, ranks)
            with writing_together(directory, ranks):
                if ranks.first:
                    if lora := optimizer.policy.lora:
                        lora.info.write(scratch)
                    seal_checkpoint(scratch, step, stamp.run_id, stamp.data_position, timed=stamp.timed, known=known)

    return finish


def load_checkpoint(optimizer: Optimizer, directory: Path, config: CheckpointConfig | None = None) -> dict[str, int]:
    """Restore the weights and all else that `config` doesn't skip, and return the place in the data."""
    ranks, lora, config = optimizer.policy.ranks, optimizer.policy.lora, config or CheckpointConfig()
    known, reader = tensor_file_checksums(directory, ranks), dcp.HuggingFaceStorageReader(str(directory))
    with ranks.together():
        info = verify_checkpoint(directory, known)
        require_same_adapter(directory, lora.info if lora else None)
        stored = reader.read_metadata().state_dict_metadata.keys()
        state = _state(optimizer)
        if config.skip_optimizer:
            state = {name: tensor for name, tensor in state.items() if not name.startswith(MOMENTS)}
        elif _kinds_of_moment(stored) != _kinds_of_moment(state):
            raise UserError(
                f"The checkpoint {directory} has the state of another optimiser than this `optim` table's. "
                "Change it back, or start the optimiser afresh with --ckpt.skip-optimizer."
            )
    if SCHEDULE_START not in stored:  # of an earlier release
        del state[SCHEDULE_START]
    with _explaining("load", directory):
        dcp.load(state, storage_reader=reader, no_dist=ranks.world_size == 1)
    torch.set_rng_state(state["random_state"])
    optimizer.steps, optimizer.skipped_steps = info.step, int(state["skipped_steps"])
    optimizer.is_mid_step = False
    optimizer.schedule_start = info.step if config.skip_scheduler else int(state.get(SCHEDULE_START, 0))
    optimizer.policy.cast_master_weights()
    return {} if config.skip_dataloader else info.data_position


def load_weights(weights: dict[str, Tensor], directory: Path) -> None:
    """Fill these whole tensors, by their names in the model, however many ranks wrote the checkpoint."""
    verify_checkpoint(directory)
    state = {WEIGHTS + name: weight for name, weight in weights.items()}
    reader = dcp.HuggingFaceStorageReader(str(directory))
    stored = {name for name in reader.read_metadata().state_dict_metadata if name.startswith(WEIGHTS)}
    towers = {
        name for name in stored - state.keys() if is_of_tower(name.removeprefix(WEIGHTS))
    }  # of an earlier release
    if odd := sorted(stored - towers ^ state.keys()):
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
    state[SCHEDULE_START] = torch.tensor(optimizer.schedule_start)
    for name, master in optimizer.policy.master_weights.items():
        state[WEIGHTS + name] = master.detach()
        state |= {f"{MOMENTS}{name}.{key}": value for key, value in optimizer.state_of(master).items()}
    return state


def _kinds_of_moment(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names if name.startswith(MOMENTS)}


@contextmanager
def _explaining(verb: str, directory: Path) -> Iterator[None]:
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # for good: a thread may warn
    try:
        yield
    except dcp.CheckpointException as error:  # raised on all ranks
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"Can't {verb} the checkpoint {directory}: {cause}") from error
