"""vLLM's CPU worker, with our kernels in place of its compiled ones."""

import gc
import multiprocessing
import os
import threading
from typing import Any

import torch
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker

from prime_rl.guards import require_unchanged
from prime_rl.inference import SUPPORTED_VLLM
from prime_rl.inference.cpu import head, layers, runner_ops
from prime_rl.inference.cpu.fingerprints import EXPERT_FINGERPRINTS, FINGERPRINTS
from prime_rl.inference.cpu.sampler import SparseSampler
from prime_rl.inference.patches.patching import active_patches
from prime_rl.inference.patches.settings import active_mask_path
from prime_rl.jit import limit_product_caches

CACHED_PRODUCTS = 256  # five for each size that a batch passes through as its requests finish


class PortableCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_unchanged("The CPU platform", "vLLM", SUPPORTED_VLLM, FINGERPRINTS)
        limit_product_caches(CACHED_PRODUCTS)
        torch.compiler.set_stance("force_eager")
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
        runner_ops.install()
        layers.install()
        head.install()
        if active_mask_path() == "sparse":
            standalone_model_runner.CPUSampler = SparseSampler
        if "routed_experts" in active_patches():
            from prime_rl.inference.cpu.capture import CapturingRunner

            standalone_model_runner.StandaloneCPUModelRunner = CapturingRunner
        if parent := multiprocessing.parent_process():
            threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
        super().__init__(*args, **kwargs)
        gc.freeze()  # vLLM is about to collect garbage several times over

    def load_model(self, **kwargs: Any) -> None:
        """Also run a token through the model, so that one which can't run here is refused before any request."""
        if self.model_config.is_moe:
            require_unchanged("The CPU platform", "vLLM", SUPPORTED_VLLM, EXPERT_FINGERPRINTS)
            from prime_rl.inference.cpu import experts

            experts.install()
        with layers.naming_missing_kernels(self.model_config.architecture):
            super().load_model(**kwargs)
            self.model_runner._dummy_run(1, skip_attn=True, is_profile=True)


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    """A forked engine shares the server's listening socket, and would keep the port if the server were killed."""
    parent.join()
    os._exit(1)
