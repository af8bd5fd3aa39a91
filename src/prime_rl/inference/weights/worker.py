"""The workers' side of a weight update, and the two calls by which they report.

Replaces: `DefaultModelLoader.load_weights` and `get_all_weights`, with the same under the eye of a `Loading`.
Why: vLLM stops at a tensor that it doesn't know, and keeps no record of which parameter took which tensor.
Delete when: vLLM loads what transformers loads, and can checksum its weights under the checkpoint's names.
"""

from functools import partial, wraps
from typing import Any

import msgspec
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.worker.worker_base import WorkerBase

from prime_rl.errors import UserError
from prime_rl.guards import require_unchanged
from prime_rl.inference import SUPPORTED_VLLM
from prime_rl.inference.weights.layout import Held, WorkerLayout
from prime_rl.inference.weights.loading import Loading, Weights
from prime_rl.inference.weights.rounding import weight_bits

FINGERPRINTS = {
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.reload_model": "296e8618",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights": "5972c05b",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights": "6a476f30",
    "vllm.model_executor.model_loader.weight_tying:maybe_retie_word_embeddings": "01a33e57",
    "vllm.model_executor.models.utils:AutoWeightsLoader._load_module": "ad86b40f",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async": "477aad87",
    "vllm.v1.engine.core_client:AsyncMPClient.collective_rpc_async": "f33ca55b",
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


@wraps(_get_all_weights)
def _get_renamed(loader: DefaultModelLoader, model_config: Any, model: Any) -> Weights:
    weights = _get_all_weights(loader, model_config, model)
    return model.prime_rl_loading.renamed(weights) if hasattr(model, "prime_rl_loading") else weights


def install() -> None:
    """Call it in each worker before the model is loaded. Twice does no harm."""
    require_unchanged("The weight loader", "vLLM", SUPPORTED_VLLM, FINGERPRINTS)
    DefaultModelLoader.load_weights, DefaultModelLoader.get_all_weights = _load_and_watch, _get_renamed
    WorkerBase.prime_rl_layout = lambda worker: msgspec.json.encode(worker.get_model().prime_rl_loading.layout())
    WorkerBase.prime_rl_held = lambda worker: msgspec.json.encode(worker.get_model().prime_rl_loading.held())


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


async def _ask_all(engine: Any, method: str) -> list[bytes]:
    """`engine.collective_rpc` would return the replies of the first data-parallel replica alone."""
    replicas = await engine.engine_core.call_utility_all_async("collective_rpc", method, None, (), None)
    return [reply for replica in replicas for reply in replica]
