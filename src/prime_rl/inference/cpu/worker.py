"""vLLM's CPU worker with our kernels, and the fingerprints of the vLLM code that they rely on.

Our kernels take raw memory, so a changed argument order or cache layout would give wrong numbers, and no error.
The worker checks these before it replaces anything. After reading a change, copy the new value from the message.
"""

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
from prime_rl.inference.cpu.sampler import SparseSampler
from prime_rl.inference.patches.patching import active_patches
from prime_rl.inference.patches.settings import active_mask_path
from prime_rl.jit import limit_product_caches

FINGERPRINTS = {
    # platform.py and worker.py
    "vllm.platforms.cpu": "c46edd6e",
    "vllm.model_executor.models.registry:_LazyRegisteredModel.inspect_model_cls": "8c158c39",
    "vllm.v1.worker.cpu_worker": "ffefbd97",
    "vllm.v1.worker.cpu.standalone_model_runner": "44c49e68",
    # runner_ops.py: the helpers, and all that calls them
    "vllm._cpu_ops": "388a6e53",
    "vllm.v1.worker.cpu.block_table": "ba196e93",
    "vllm.v1.worker.cpu.gumbel": "1924d0dc",
    "vllm.v1.worker.cpu.input_batch": "625a466f",
    "vllm.v1.worker.cpu.logits_processors": "5945c8a2",
    "vllm.v1.worker.cpu.logprob": "92dae962",
    "vllm.v1.worker.cpu.states": "5fe07d15",
    # sampler.py
    "vllm.v1.outputs:LogprobsTensors": "a1bb3d65",
    "vllm.v1.outputs:SamplingMaskLists": "f32cafe4",
    "vllm.v1.worker.cpu.sampler": "c4bdf29d",
    # attention.py
    "vllm.model_executor.layers.attention.attention:Attention.__init__": "df6d2aee",
    "vllm.model_executor.layers.attention.attention:Attention.forward": "d801594a",
    "vllm.model_executor.layers.attention.attention:unified_attention_with_output": "75f9ca48",
    "vllm.v1.attention.backends.cpu_attn:CPUAttentionBackend": "5c93c28e",
    "vllm.v1.worker.cpu.attn_utils": "318f8c79",
    # head.py
    "vllm.model_executor.layers.logits_processor:LogitsProcessor": "ac5cecf0",
    # layers.py
    "vllm.model_executor.custom_op:CustomOp.dispatch_forward": "19123914",
    "vllm.model_executor.layers.activation": "ad0c1297",
    "vllm.model_executor.layers.layernorm:RMSNorm": "34e604ef",
    "vllm.model_executor.layers.linear:UnquantizedLinearMethod.process_weights_after_loading": "c2f44ee1",
    "vllm.model_executor.layers.rotary_embedding.base": "77ccb93f",
    "vllm.model_executor.layers.utils:cpu_unquantized_gemm": "f399bc57",
    "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm": "9a9293d1",
    "vllm.model_executor.layers.vocab_parallel_embedding:UnquantizedEmbeddingMethod": "34cf348b",
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding._finalize_cpu_embedding": "231e3545",
}

# experts.py. Checking one imports its module, so these are checked for a mixture of experts alone.
EXPERT_FINGERPRINTS = {
    "vllm.model_executor.layers.fused_moe.experts.cpu_moe:CPUUnquantizedExperts": "eb77e667",
    "vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter": "ea8ee8b9",
    "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner._apply_quant_method": "f195eb30",
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method": "151022fc",
}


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
