"""vLLM's CPU worker with our kernels, and the vLLM code that they rely on.

Our kernels take raw memory, so a changed argument order or cache layout would give wrong numbers, and no error.
The worker checks that code before it replaces anything.
"""

import ctypes
import gc
import mmap
import multiprocessing
import os
import threading
from typing import Any

import torch
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker

from prime_rl.guards import Guard
from prime_rl.inference.cpu import head, layers, runner_ops
from prime_rl.inference.cpu.sampler import SparseSampler
from prime_rl.inference.patches.patching import active_patches
from prime_rl.inference.patches.settings import active_mask_path
from prime_rl.jit import limit_product_caches
from prime_rl.spinning import yield_busy_cores

GUARD = Guard(
    "The CPU platform",
    [
        # platform.py and worker.py
        "vllm.platforms.cpu",
        "vllm.model_executor.models.registry:_LazyRegisteredModel.inspect_model_cls",
        "vllm.v1.worker.cpu_worker",
        "vllm.v1.worker.cpu.standalone_model_runner",
        # runner_ops.py: the helpers, and all that calls them
        "vllm._cpu_ops",
        "vllm.v1.worker.cpu.block_table",
        "vllm.v1.worker.cpu.gumbel",
        "vllm.v1.worker.cpu.input_batch",
        "vllm.v1.worker.cpu.logits_processors",
        "vllm.v1.worker.cpu.logprob",
        "vllm.v1.worker.cpu.rope",
        "vllm.v1.worker.cpu.states",
        # sampler.py
        "vllm.v1.outputs:LogprobsTensors",
        "vllm.v1.outputs:SamplingMaskLists",
        "vllm.v1.worker.cpu.sampler",
        # attention.py
        "vllm.model_executor.layers.attention.attention:Attention.__init__",
        "vllm.model_executor.layers.attention.attention:Attention.forward",
        "vllm.model_executor.layers.attention.attention:unified_attention_with_output",
        "vllm.v1.attention.backends.cpu_attn:CPUAttentionBackend",
        "vllm.v1.worker.cpu.attn_utils",
        # head.py
        "vllm.model_executor.layers.logits_processor:LogitsProcessor",
        # layers.py
        "vllm.model_executor.custom_op:CustomOp.dispatch_forward",
        "vllm.model_executor.layers.activation",
        "vllm.model_executor.layers.layernorm:RMSNorm",
        "vllm.model_executor.layers.linear:UnquantizedLinearMethod.process_weights_after_loading",
        "vllm.model_executor.layers.rotary_embedding.base",
        "vllm.model_executor.layers.utils:cpu_unquantized_gemm",
        "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm",
        "vllm.model_executor.layers.vocab_parallel_embedding:UnquantizedEmbeddingMethod",
        "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding._finalize_cpu_embedding",
    ],
)

# experts.py. Checking one imports its module, so these are checked for a mixture of experts alone.
EXPERT_GUARD = Guard(
    "The CPU platform",
    [
        "vllm.model_executor.layers.fused_moe.experts.cpu_moe:CPUUnquantizedExperts",
        "vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter",
        "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner._apply_quant_method",
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method",
    ],
)

DELTA_RULE_GUARD = Guard(
    "The CPU platform",
    [
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention.forward_cpu",
        "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:_cpu_gdn_attention_nonspec",
        "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata",
        "vllm.v1.worker.cpu.model_states.mamba_hybrid",
    ],
)

CACHED_PRODUCTS = 256  # five for each size that a batch passes through as its requests finish


class PortableCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        GUARD.check()
        limit_product_caches(CACHED_PRODUCTS)
        yield_busy_cores()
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
            EXPERT_GUARD.check()
            from prime_rl.inference.cpu import experts

            experts.install()
        if self.model_config.is_hybrid:
            DELTA_RULE_GUARD.check()
            from prime_rl.inference.cpu import delta_rule

            delta_rule.install()
        with layers.naming_missing_kernels(self.model_config.architecture):
            super().load_model(**kwargs)
            self.model_runner._dummy_run(1, skip_attn=True, is_profile=True)

    def sleep(self, level: int = 1) -> None:
        """The weights are on the host already. The cache's pages go back to the system, and read as zeros later."""
        caches = (
            each for cache in self.model_runner.kv_caches for each in (cache if isinstance(cache, list) else [cache])
        )
        for storage in map(torch.Tensor.untyped_storage, caches):
            skipped = -storage.data_ptr() % mmap.PAGESIZE
            size = max(0, storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(storage.data_ptr() + skipped), ctypes.c_size_t(size), mmap.MADV_DONTNEED
            )

    def wake_up(self, tags: list[str] | None = None) -> None:
        """The pages come back as they are written."""


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    """A forked engine shares the server's listening socket, and would keep the port if the server were killed."""
    parent.join()
    os._exit(1)
