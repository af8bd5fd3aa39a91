"""The trainer's side of a weight update by NCCL, in the format of vLLM's weight-transfer engine."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.weight_transfer import nccl_common, packed_tensor
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

from prime_rl.checksums import weight_checksums
from prime_rl.files.atomic import publishing
from prime_rl.files.records import write_record
from prime_rl.transport.weights import CHECKSUMS_FILE, LISTENING_FILE, NCCL_FILE, NcclBroadcast, TensorStream

BUFFER_BYTES = 128 * 2**20  # the server holds two beside its KV cache, and vLLM's default is 1 GiB each


class NcclSender:
    """A `WeightSender` to one server with `num_infer_gpus` workers.

    vLLM's own sender calls the server itself. Here the orchestrator does that, as for any other update, when it sees
    the broadcast folder. Each call blocks until the server has received the tensors.
    """

    def __init__(self, host: str, port: int, num_infer_gpus: int) -> None:
        self._rendezvous = NCCLTrainerInitInfo(
            host, port, world_size=1 + num_infer_gpus, rank=0, packed_buffer_size_bytes=BUFFER_BYTES
        )
        self._group: Any = None

    def __call__(
        self,
        destination: Path,
        tensors: Iterable[tuple[str, torch.Tensor]],
        wait: Callable[[Path], bool],
        describe: Callable[[Path], None] | None = None,
    ) -> None:
        if not isinstance(tensors, TensorStream):  # the server has to know every shape before the first byte
            whole = dict(tensors)
            tensors = TensorStream(whole, weight_checksums(whole.items()), lambda: iter(whole.items()))
        self._announce(destination, tensors, describe)
        if not wait(destination / LISTENING_FILE):
            return
        if self._group is None:
            self._group = nccl_common.trainer_init(self._rendezvous)
        packed_tensor.packed_nccl_broadcast_producer(
            iterator=iter(tensors),
            group=self._group,
            src=0,
            post_iter_func=lambda named: named[1].to(self._group.device),
            buffer_size_bytes=self._rendezvous.packed_buffer_size_bytes,
            num_buffers=self._rendezvous.packed_num_buffers,
        )
        torch.cuda.synchronize()
        # A server that asks for this version later gets an error, not a wait for tensors that will never come.
        (destination / NCCL_FILE).unlink()

    def _announce(self, destination: Path, tensors: TensorStream, describe: Callable[[Path], None] | None) -> None:
        broadcast = NcclBroadcast(
            init_info=nccl_common.build_worker_init_payload(
                self._rendezvous,
                packed=True,
                packed_buffer_size_bytes=self._rendezvous.packed_buffer_size_bytes,
                packed_num_buffers=self._rendezvous.packed_num_buffers,
            ),
            update_info={
                "names": list(tensors.outline),
                "dtype_names": [packed_tensor.dtype_name(tensor.dtype) for tensor in tensors.outline.values()],
                "shapes": [list(tensor.shape) for tensor in tensors.outline.values()],
            },
        )
        with publishing(destination) as scratch:
            scratch.mkdir()
            write_record(scratch / NCCL_FILE, broadcast)
            if describe:
                describe(scratch)
            else:
                write_record(scratch / CHECKSUMS_FILE, tensors.checksums)
