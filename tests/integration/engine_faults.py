"""Makes an engine load badly, and report no error. A file named `fault` in an update's folder says how."""

import os
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file
from vllm.model_executor.layers import utils
from vllm.v1.worker.worker_base import WorkerBase

from prime_rl.inference.cpu.worker import PortableCpuWorker

SKIPPED = "model.layers.1.mlp.down_proj.weight"
reload_weights = PortableCpuWorker.reload_weights


def skipping(weights):
    """vLLM itself notices a tensor that is left out, so this one comes empty."""
    return ((name, tensor * (name != SKIPPED)) for name, tensor in weights)


def reload_badly(worker, weights):
    """Those merged with an adapter, or the starting ones."""
    skips = Path(os.environ["PRIME_RL_WEIGHTS_DIR"], "skip a merged tensor").exists()
    reload_weights(worker, skipping(weights) if skips else weights)


def load_badly(worker, folder):
    marker = Path(folder, "fault")
    match marker.read_text() if marker.exists() else None:
        case None:
            WorkerBase.prime_rl_load(worker, folder)
        case "load nothing":
            pass
        case "skip a tensor":
            reload_weights(worker, skipping(load_file(marker.with_name("model.safetensors")).items()))
        case "fail half way":
            reload_weights(worker, list(load_file(marker.with_name("model.safetensors")).items())[:5])
        case "keep the packed copies":
            with mock.patch.object(utils, "dispatch_cpu_unquantized_gemm"):
                WorkerBase.prime_rl_load(worker, folder)


PortableCpuWorker.reload_weights, PortableCpuWorker.prime_rl_load = reload_badly, load_badly


class Extension:
    """Named as vLLM's `worker_extension_cls`, which makes the worker import this file."""
