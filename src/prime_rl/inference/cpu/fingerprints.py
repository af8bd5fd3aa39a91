"""The vLLM code that this package was written against: what it replaces, and what it assumes of the code around that.

Our kernels take raw memory, so a changed argument order or cache layout would give wrong numbers, and no error.
The worker checks these before it replaces anything. After reading a change, copy the new value from the message.
"""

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
