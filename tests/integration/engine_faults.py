"""Makes an engine load badly, and report no error. A file named `fault` in an update's folder says how."""

import os
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file
from vllm.model_executor.layers import utils

from prime_rl.inference.cpu.worker import PortableCpuWorker

SKIPPED = "model.layers.1.mlp.down_proj.weight"
reload_weights = PortableCpuWorker.reload_weights


def reload_badly(worker, weights=None, weights_path=None):
    if weights is not None:  # merged with an adapter, or the starting ones
        skips = Path(os.environ["PRIME_RL_WEIGHTS_DIR"], "skip a merged tensor").exists()
        reload_weights(worker, ((name, tensor) for name, tensor in weights if not (skips and name == SKIPPED)))
        return
    marker = Path(weights_path, "fault")
    match marker.read_text() if marker.exists() else None:
        case None:
            reload_weights(worker, weights_path=weights_path)
        case "load nothing":
            pass
        case "skip a tensor":
            tensors = load_file(marker.with_name("model.safetensors"))
            reload_weights(worker, [(name, tensor) for name, tensor in tensors.items() if name != SKIPPED])
        case "keep the packed copies":
            with mock.patch.object(utils, "dispatch_cpu_unquantized_gemm"):
                reload_weights(worker, weights_path=weights_path)


PortableCpuWorker.reload_weights = reload_badly


class Extension:
    """Named as vLLM's `worker_extension_cls`, which makes the worker import this file."""
