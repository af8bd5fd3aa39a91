"""The workers' side of a weight update, and the calls by which the server reaches them.

Replaces: `DefaultModelLoader.load_weights`, with the same under the eye of a `Loading`.
Why: vLLM stops at a tensor that it doesn't know, and keeps no record of which parameter took which tensor.
Delete when: vLLM loads what transformers loads, and can checksum its weights under the checkpoint's names.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import load_file
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.v1.worker.worker_base import WorkerBase

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.deltas import read_weights
from prime_rl.errors import UserError
from prime_rl.guards import Guard
from prime_rl.inference.weights.base import Base, BaseReport, Dtypes, Merged
from prime_rl.inference.weights.layout import Held, WorkerLayout
from prime_rl.inference.weights.loading import Loading, Weights, weight_bits
from prime_rl.transport.weights import ADAPTER_FILE, NcclBroadcast

GUARD = Guard(
    "The weight loader",
    [
        "vllm.model_executor.model_loader.base_loader:BaseModelLoader.reload_model",
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights",
        "vllm.model_executor.model_loader.reload.direct:begin_direct_reload",
        "vllm.model_executor.model_loader.reload.direct:finish_direct_reload",
        "vllm.model_executor.model_loader.reload.inplace:reload_weights_from_iterator",
        "vllm.model_executor.model_loader.weight_tying:maybe_retie_word_embeddings",
        "vllm.model_executor.models.utils:AutoWeightsLoader._load_module",
        "vllm.v1.engine.async_llm:AsyncLLM.pause_generation",
        "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async",
        "vllm.v1.engine.core_client:AsyncMPClient.collective_rpc_async",
    ],
)
NCCL_GUARD = Guard(
    "Receiving an adapter",
    [
        "vllm.distributed.weight_transfer.base:WeightTransferEngine.update_weights",
        "vllm.distributed.weight_transfer.nccl_engine:NCCLWeightTransferEngine.receive_weights",
    ],
)

POLL_S = 0.004

_load_weights = DefaultModelLoader.load_weights


@wraps(_load_weights)
def _load_and_watch(loader: DefaultModelLoader, model: Any, model_config: Any) -> None:
    if (bits := weight_bits()) and model_config.quantization:
        raise UserError(f"inference.weight_bits can't round a model that {model_config.quantization} quantises.")
    heads = (module for module in model.modules() if isinstance(module, LogitsProcessor))
    if model_config.head_dtype == torch.float32 and any(
        (head.head_dtype or model_config.dtype) != torch.float32 for head in heads
    ):
        raise UserError(
            "vLLM would round this model's logits. To serve it so, set inference.enable_fp32_lm_head = false."
        )
    loading = Loading(model, bits)
    model.load_weights = partial(loading.run, model.load_weights)
    try:
        _load_weights(loader, model, model_config)
    finally:
        del model.load_weights
    model.prime_rl_loading = loading
    model.prime_rl_base = Base(Path(model_config.model), partial(loader.get_all_weights, model_config, model))


def _reload(worker: Any, weights: Weights) -> None:
    vars(worker.get_model()).pop("prime_rl_staged", None)  # a delta that was refused
    worker.reload_weights(worker.get_model().prime_rl_loading.renamed(weights))


def _layout(worker: Any) -> bytes:
    layout = (model := worker.get_model()).prime_rl_loading.layout()
    if not reloads_directly(model):
        layout = msgspec.structs.replace(layout, no_deltas="vLLM reloads it layer by layer")
    return msgspec.json.encode(layout)


def _stage(worker: Any, folders: list[str]) -> None:
    """On a thread, since the engine samples nothing during a call."""
    model, thread = worker.get_model(), ThreadPoolExecutor(1)
    model.prime_rl_staged = thread.submit(model.prime_rl_loading.stage, list(map(Path, folders)))
    thread.shutdown(wait=False)  # its OpenMP threads end with it. Left idle, they would slow the engine's own


def _staged(worker: Any) -> bytes:
    staged = worker.get_model().prime_rl_staged
    return msgspec.json.encode(staged.result().held if staged.done() else None)


def _write_staged(worker: Any) -> bytes:
    """In the place of a reload's `load_weights`, so that vLLM then refreshes whatever it derives from the weights."""
    model, differing = worker.get_model(), list[str]()
    staged = vars(model).pop("prime_rl_staged").result()
    load_weights, model.load_weights = model.load_weights, lambda _: differing.extend(staged.write())
    for _, layer in staged.packed_layers:
        vars(layer)["updated_linear"] = layer.cpu_linear
    try:
        with set_current_vllm_config(worker.vllm_config):  # the worker's own method would ask for a layer's memory
            worker.model_runner.reload_weights(iter(()))
    finally:
        model.load_weights = load_weights
        for _, layer in staged.packed_layers:
            del vars(layer)["updated_linear"]
    return msgspec.json.encode(differing)


def _merge(worker: Any, folder: str, nccl_info: dict[str, Any] | None, dtypes: Dtypes) -> bytes:
    tensors = _receive(worker, nccl_info) if nccl_info else load_file(Path(folder, ADAPTER_FILE))
    adapter = Adapter(read_adapter_config(Path(folder)), tensors)
    base, served = worker.get_model().prime_rl_base, worker.model_config.dtype
    return msgspec.json.encode(base.merge(adapter, dtypes, worker.device, served, partial(_reload, worker)))


def _receive(worker: Any, nccl_info: dict[str, Any]) -> dict[str, Tensor]:
    """vLLM hands what it receives to the model's `load_weights`. An adapter is kept on the host instead."""
    NCCL_GUARD.check()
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
    GUARD.check()
    DefaultModelLoader.load_weights = _load_and_watch
    WorkerBase.prime_rl_layout = _layout
    WorkerBase.prime_rl_held = lambda worker: msgspec.json.encode(worker.get_model().prime_rl_loading.held())
    WorkerBase.prime_rl_base = lambda worker, dtypes: msgspec.json.encode(
        worker.get_model().prime_rl_base.report(dtypes)
    )
    WorkerBase.prime_rl_restore = lambda worker: _reload(worker, worker.get_model().prime_rl_base.read())
    # vLLM's own way to reload a folder would also look there for a draft model's weights.
    WorkerBase.prime_rl_load = lambda worker, folder: _reload(worker, read_weights(Path(folder)))
    WorkerBase.prime_rl_stage, WorkerBase.prime_rl_staged = _stage, _staged
    WorkerBase.prime_rl_write_staged = _write_staged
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


async def stage_in_workers(engine: Any, deltas: list[Path]) -> list[Held]:
    """What each will hold once it has written them."""
    started = time.monotonic()
    try:
        await _ask_all(engine, "prime_rl_stage", list(map(str, deltas)))
        while b"null" in (replies := await _ask_all(engine, "prime_rl_staged")):
            await asyncio.sleep(max(POLL_S, (time.monotonic() - started) / 20))
    except Exception as error:
        raise UserError(f"The engine can't read the delta {deltas[-1]}: {error}") from error
    return [msgspec.json.decode(reply, type=Held) for reply in replies]


async def write_in_workers(engine: Any) -> list[str]:
    replies = await _ask_all(engine, "prime_rl_write_staged")
    return sorted({name for reply in replies for name in msgspec.json.decode(reply, type=list[str])})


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
