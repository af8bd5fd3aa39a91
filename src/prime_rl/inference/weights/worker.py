"""The workers' side of a weight update, and the calls by which the server reaches them.

Replaces: `DefaultModelLoader.load_weights` and `get_all_weights`, with the same under the eye of a `Loading`.
Why: vLLM stops at a tensor that it doesn't know, and keeps no record of which parameter took which tensor.
Delete when: vLLM loads what transformers loads, and can checksum its weights under the checkpoint's names.
"""

import copy
from functools import partial, wraps
from pathlib import Path
from typing import Any

import msgspec
from safetensors.torch import load_file
from torch import Tensor
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.worker.worker_base import WorkerBase

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.errors import UserError
from prime_rl.guards import require_unchanged
from prime_rl.inference import SUPPORTED_VLLM
from prime_rl.inference.weights.base import Base, BaseReport, Dtypes, Merged
from prime_rl.inference.weights.layout import Held, WorkerLayout
from prime_rl.inference.weights.loading import Loading, Weights, weight_bits
from prime_rl.transport.weights import ADAPTER_FILE, NcclBroadcast

FINGERPRINTS = {
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.reload_model": "296e8618",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights": "5972c05b",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights": "6a476f30",
    "vllm.model_executor.model_loader.weight_tying:maybe_retie_word_embeddings": "01a33e57",
    "vllm.model_executor.models.utils:AutoWeightsLoader._load_module": "ad86b40f",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async": "477aad87",
    "vllm.v1.engine.core_client:AsyncMPClient.collective_rpc_async": "f33ca55b",
}
NCCL_FINGERPRINTS = {
    "vllm.distributed.weight_transfer.base:WeightTransferEngine.update_weights": "5b33ce5d",
    "vllm.distributed.weight_transfer.nccl_engine:NCCLWeightTransferEngine.receive_weights": "9251cfc1",
}


_load_weights, _get_all_weights = DefaultModelLoader.load_weights, DefaultModelLoader.get_all_weights


@wraps(_load_weights)
def _load_and_watch(loader: DefaultModelLoader, model: Any, model_config: Any) -> None:
    if (bits := weight_bits()) and model_config.quantization:
        raise UserError(f"inference.weight_bits can't round a model that {model_config.quantization} quantises.")
    loading = Loading(model, bits)
    model.load_weights = partial(loading.run, model.load_weights)
    try:
        _load_weights(loader, model, model_config)
    finally:
        del model.load_weights
    model.prime_rl_loading = loading
    # A copy of the config, since vLLM points its own at the folder of each full update.
    read = partial(_get_all_weights, loader, copy.copy(model_config), model)
    model.prime_rl_base = Base(Path(model_config.model), read)


@wraps(_get_all_weights)
def _get_renamed(loader: DefaultModelLoader, model_config: Any, model: Any) -> Weights:
    weights = _get_all_weights(loader, model_config, model)
    return model.prime_rl_loading.renamed(weights) if hasattr(model, "prime_rl_loading") else weights


def _reload(worker: Any, weights: Weights) -> None:
    worker.reload_weights(worker.get_model().prime_rl_loading.renamed(weights))


def _merge(worker: Any, folder: str, nccl_info: dict[str, Any] | None, dtypes: Dtypes) -> bytes:
    tensors = _receive(worker, nccl_info) if nccl_info else load_file(Path(folder, ADAPTER_FILE))
    adapter = Adapter(read_adapter_config(Path(folder)), tensors)
    base, served = worker.get_model().prime_rl_base, worker.model_config.dtype
    return msgspec.json.encode(base.merge(adapter, dtypes, worker.device, served, partial(_reload, worker)))


def _receive(worker: Any, nccl_info: dict[str, Any]) -> dict[str, Tensor]:
    """vLLM hands what it receives to the model's `load_weights`. An adapter is kept on the host instead."""
    require_unchanged("Receiving an adapter", "vLLM", SUPPORTED_VLLM, NCCL_FINGERPRINTS)
    engine = worker.weight_transfer_engine
    tensors: dict[str, Tensor] = {}
    engine.model.load_weights = lambda received: tensors.update((name, each.cpu()) for name, each in received)
    try:
        engine.update_weights(nccl_info)
    finally:
        del engine.model.load_weights
    return tensors


def install() -> None:
    """Call it in each worker before the model is loaded. Twice does no harm."""
    require_unchanged("The weight loader", "vLLM", SUPPORTED_VLLM, FINGERPRINTS)
    DefaultModelLoader.load_weights, DefaultModelLoader.get_all_weights = _load_and_watch, _get_renamed
    WorkerBase.prime_rl_layout = lambda worker: msgspec.json.encode(worker.get_model().prime_rl_loading.layout())
    WorkerBase.prime_rl_held = lambda worker: msgspec.json.encode(worker.get_model().prime_rl_loading.held())
    WorkerBase.prime_rl_base = lambda worker, dtypes: msgspec.json.encode(
        worker.get_model().prime_rl_base.report(dtypes)
    )
    WorkerBase.prime_rl_restore = lambda worker: _reload(worker, worker.get_model().prime_rl_base.read())
    WorkerBase.prime_rl_merge = _merge


async def worker_layouts(engine: Any) -> list[WorkerLayout]:
    try:
        replies = await _ask_all(engine, "prime_rl_layout")
    except Exception as error:  # vLLM passes on a worker's error as a plain Exception
        raise UserError(
            f"The engine can't say which weights it holds: {error}. Updates need prime_rl_patches in VLLM_PLUGINS, "
            "and a load format that vLLM's default loader reads, such as safetensors."
        ) from error
    return [msgspec.json.decode(reply, type=WorkerLayout) for reply in replies]


async def held_by_workers(engine: Any) -> list[Held]:
    return [msgspec.json.decode(reply, type=Held) for reply in await _ask_all(engine, "prime_rl_held")]


async def base_reports(engine: Any, dtypes: Dtypes) -> list[BaseReport]:
    try:
        replies = await _ask_all(engine, "prime_rl_base", dtypes)
    except Exception as error:
        raise UserError(f"The engine can't read its starting weights again: {error}") from error
    return [msgspec.json.decode(reply, type=BaseReport) for reply in replies]


async def merge_in_workers(engine: Any, folder: Path, nccl: NcclBroadcast | None, dtypes: Dtypes) -> list[Merged]:
    replies = await _ask_all(engine, "prime_rl_merge", str(folder), nccl.update_info if nccl else None, dtypes)
    return [msgspec.json.decode(reply, type=Merged) for reply in replies]


async def restore_workers(engine: Any) -> None:
    await _ask_all(engine, "prime_rl_restore")


async def _ask_all(engine: Any, method: str, *args: Any) -> list[bytes]:
    """`engine.collective_rpc` would return the replies of the first data-parallel replica alone."""
    replicas = await engine.engine_core.call_utility_all_async("collective_rpc", method, None, args, None)
    return [reply for replica in replicas for reply in replica]
