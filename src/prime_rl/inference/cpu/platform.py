"""vLLM's CPU platform, without its compiled kernels, Triton or a C++ compiler."""

import os
import pkgutil
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from prime_rl.errors import UserError

BLOCK_SIZE = 16
BACKEND = "prime_rl.inference.cpu.attention.PagedAttentionBackend"
HYBRIDS = ("qwen3_5", "qwen3_next")


class PortableCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On x86 vLLM insists on triton-cpu, and on ARM it calls compiled kernels.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # nothing is compiled, so skip torch's dispatcher

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise NotImplementedError("Attention on the CPU does not support latent (MLA) or sparse attention.")
        return BACKEND

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        # vLLM inspects a model's class in a new interpreter to keep CUDA out of this one. Here there is no CUDA.
        registry._run_in_subprocess = lambda inspect: inspect()
        # By default Llama runs as transformers' own modules, which our fused layers don't reach.
        registry.ModelRegistry.register_model("LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
        if model := vllm_config.model_config:
            if model.quantization:
                raise UserError("Quantised models need a GPU to serve.")
            if (model.is_hybrid or model.is_attention_free) and not model.hf_text_config.model_type.startswith(HYBRIDS):
                raise UserError("Of recurrent and hybrid models, only Qwen3.5 and Qwen3-Next can be served on a CPU.")
        cache.mamba_ssm_cache_dtype, os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "float32", "SD"
        if vllm_config.compilation_config.mode not in (None, CompilationMode.NONE):
            raise UserError("Nothing is compiled on the CPU: pass --enforce-eager.")
        if cache.user_specified_block_size and cache.block_size != BLOCK_SIZE:
            raise UserError(f"On the CPU, block_size must be {BLOCK_SIZE}.")
        parallel.worker_cls = "prime_rl.inference.cpu.worker.PortableCpuWorker"
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)
        # One engine process, forked from this one: each spawned process would import torch and vLLM all over again.
        parallel.distributed_executor_backend = "uni"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """A hybrid's block has as many pages as fill the room of a recurrent state."""
        vllm_config.cache_config.block_size = BLOCK_SIZE
        if vllm_config.model_config.is_hybrid:
            cls._align_hybrid_block_size(vllm_config, pkgutil.resolve_name(BACKEND))

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError

        if getattr(params, "logprob_token_ids", None):
            raise VLLMValidationError("logprob_token_ids is not supported on the CPU.", parameter="logprob_token_ids")
