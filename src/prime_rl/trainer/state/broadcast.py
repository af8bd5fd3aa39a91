"""New weights for the servers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.errors import UserError
from prime_rl.files.atomic import publishing
from prime_rl.files.records import write_record
from prime_rl.models.adapter_info import AdapterInfo
from prime_rl.trainer.model.assembly import Assembly
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import publishing_together, writing_together
from prime_rl.trainer.state.export import correct_tie_flag, gather_adapter, write_adapter, write_weights_file
from prime_rl.transport.weights import CHECKSUMS_FILE, WEIGHTS_FILE, TensorChecksum, TensorStream, WeightChecksums

Send = Callable[..., None]  # a `WeightSender` that has its `wait`


def broadcast(policy: Policy, destination: Path, send: Send | None = None) -> None:
    """Publish the trained weights in the compute dtype: as files with their checksums, or through `send`."""
    ranks = policy.ranks
    if lora := policy.lora:
        tensors = gather_adapter(policy, policy.trained(), policy.dtype, ranks.device if send else torch.device("cpu"))
        with ranks.together():
            if ranks.first:
                broadcast_adapter(lora.info, tensors, lora.base_checksums, destination, send)
        return
    assembly = Assembly(policy.model, policy.trained(), policy.dtype, ranks)
    if ranks.max(int(send is not None)):  # only rank 0 has it
        _stream(assembly, destination, send)
    else:
        broadcast_files(assembly, destination)


def broadcast_files(assembly: Assembly, destination: Path) -> None:
    ranks = assembly.ranks
    with publishing_together(destination, ranks) as scratch:
        checksums = write_weights_file(assembly, scratch / WEIGHTS_FILE, destination)
        with writing_together(destination, ranks):
            if ranks.first:
                config = copy.deepcopy(assembly.model.config)
                config.dtype = assembly.dtype
                correct_tie_flag(config, assembly.model)
                config.save_pretrained(scratch)
                write_record(scratch / CHECKSUMS_FILE, WeightChecksums(tensors=checksums))


def _stream(assembly: Assembly, destination: Path, send: Send | None) -> None:
    """Rank 0 calls for each part as the sender comes to it. The others answer until it calls for part -1."""
    ranks, checksums = assembly.ranks, WeightChecksums(tensors=assembly.checksums())

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for number in range(len(assembly.parts)):
            yield from assembly.on_first_rank(ranks.max(number)).items()

    failure = None
    if ranks.first and send:
        try:
            send(destination, TensorStream(assembly.metadata(assembly.parts), checksums, tensors))
        except UserError as error:
            failure = error
    while (number := ranks.max(-1)) >= 0:
        assembly.on_first_rank(number)
    with ranks.together():
        if failure:
            raise failure


def broadcast_adapter(
    info: AdapterInfo,
    tensors: dict[str, Tensor],
    base: Mapping[str, TensorChecksum],
    destination: Path,
    send: Send | None = None,
) -> None:
    def describe(folder: Path) -> None:
        info.write(folder)
        write_record(folder / CHECKSUMS_FILE, Adapter(read_adapter_config(folder), tensors).checksums(base))

    if send:
        send(destination, tensors.items(), describe=describe)
        return
    with publishing(destination) as scratch:
        write_adapter(info, tensors, scratch)
        describe(scratch)
