"""Settings of the inference server."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, field_validator

from prime_rl.configs.base import Section, without_none
from prime_rl.configs.shared import EnvVars

DEFAULT_PORT = 8000
DEFAULT_MAX_MASK_BYTES = 256 * 2**20
MIN_WEIGHT_BITS, MAX_WEIGHT_BITS = 2, 8
# By default vLLM's cache takes all but about 1 GiB, and an update borrows from it. One that keeps the cache can't,
# and one by NCCL also needs a communicator, its buffers and whole copies of tensors, none of which vLLM counts.
UPDATING_GPU_FRACTION = 0.9
CACHE_SIZES = {"kv_cache_memory_bytes", "gpu_memory_utilization", "device_memory_utilization"}  # vLLM's keys for it
CPU_KV_CACHE_BYTES = 2**30

_UNREPLAYABLE = "the trainer could not replay what it samples"
REFUSED_VLLM_KEYS = {
    "host": "set inference.host",
    "port": "set inference.port",
    "model": "set model.name",
    "dtype": "set model.dtype",
    "trust_remote_code": "set model.trust_remote_code",
    "logprobs_mode": "set inference.logprobs",
    "kv_cache_memory_bytes": "set inference.kv_cache_bytes",
    "api_key": "configs are saved and logged, so set PRIME_RL_TOKEN in the environment",
    "hf_token": "configs are saved and logged, so set HF_TOKEN in the environment",
    "load_format": "only safetensors are loaded",
    "config": "put the arguments themselves in this table",
    "api_server_count": "one process keeps the policy version, so start several servers instead",
    "generation_config": "each request alone decides its sampling",
    "override_generation_config": "each request alone decides its sampling",
    "enable_batch_sharded_sampling": "batch-sharded sampling drops the masks",
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens"), "put it in the table `speculative_config`"),
    **dict.fromkeys(("logits_processors", "watermark_config", "enable_trace_replay"), _UNREPLAYABLE),
}


class InferenceConfig(Section):
    """The vLLM server."""

    host: str = Field("127.0.0.1", description="Any address but loopback makes every route demand the token.")
    port: int | None = Field(None, ge=1, le=65535, description="Unset: `rl` picks a free port, and `inference` 8000.")
    mask_path: Literal["sparse", "stock", "bitset"] = Field(
        "sparse",
        description="How masks leave the sampler: `sparse`, or for comparison vLLM's `stock` or vLLM 0.28's `bitset`.",
    )
    logprobs: Literal["processed", "raw"] = Field(
        "processed", description="Report the `processed` logprob that a token was drawn from, or the model's `raw` one."
    )
    routed_experts: bool = Field(False, description="Capture each token's experts. Routing replay turns it on.")
    max_mask_bytes: int = Field(
        DEFAULT_MAX_MASK_BYTES, ge=1, description="Limit on a request's masks and their logprobs."
    )
    max_request_bytes: int = Field(32 * 2**20, ge=1024, description="Limit on a request's body.")
    kv_cache_bytes: int | None = Field(
        None, ge=1, description="Unset: 1 GiB on a CPU, by the memory plan on a shared GPU, else all that is free."
    )
    enable_fp32_lm_head: bool = Field(
        True, description="Keep the logits in float32. Turn it off for a quantised output layer."
    )
    weight_bits: int | None = Field(
        None,
        ge=MIN_WEIGHT_BITS,
        le=MAX_WEIGHT_BITS,
        description="Round the served matrices to 2 to 8 bits, to study mismatch. It saves no memory.",
    )
    env_vars: EnvVars = Field({}, description="Environment variables for the servers alone.")
    # None asks for vLLM's own default. TOML can't store it, so it is left out where unset keys are.
    vllm: Annotated[
        dict[str, Any], PlainSerializer(lambda table, info: without_none(table) if info.exclude_none else table)
    ] = Field({}, description="Further vLLM arguments, such as `max_num_seqs`.")

    @property
    def obstacle_to_routes(self) -> str:
        """The key, if any, under which the server can't send a mixture of experts' routes."""
        parallel = (f"{kind}_parallel_size" for kind in ("pipeline", "decode_context", "prefill_context"))
        keys = [key for key in parallel if self.vllm.get(key, 1) != 1]
        keys += filter(
            self.vllm.get,
            ("kv_transfer_config", "kv_offloading_size", "speculative_config", "no_enable_prefix_caching"),
        )
        keys += ["enable_prefix_caching"] * (self.vllm.get("enable_prefix_caching") is False)
        return f"inference.vllm.{keys[0]}" if keys else "inference.mask_path" if self.mask_path == "stock" else ""

    def sharing(self, cache_bytes: int, fraction: float, sequences: int) -> Self:
        """For a GPU that others use too. vLLM would take nearly all of it, and count their memory as its own."""
        vllm = {"gpu_memory_utilization": min(round(fraction, 3), 0.95), "max_num_seqs": sequences} | self.vllm
        return self.model_copy(update={"kv_cache_bytes": self.kv_cache_bytes or cache_bytes, "vllm": vllm})

    @field_validator("vllm")
    @classmethod
    def _leave_replay_exact(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = {key.replace("-", "_"): value for key, value in arguments.items()}
        for key in arguments:
            if reason := REFUSED_VLLM_KEYS.get(key.removeprefix("no_")):
                raise ValueError(f"inference.vllm.{key} can't be set: {reason}")
        if not isinstance(drafts := arguments.get("speculative_config") or {}, dict):
            raise ValueError("inference.vllm.speculative_config must be a table")
        if (method := drafts.get("rejection_sample_method", "standard")) not in ("standard", "block"):
            raise ValueError(
                f"inference.vllm.speculative_config: {method!r} accepts drafts that the policy would not draw"
            )
        if drafts.get("enable_adaptive_verification"):
            raise ValueError("inference.vllm.speculative_config: under adaptive verification, vLLM gives no masks")
        return arguments
