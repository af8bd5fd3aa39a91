"""Settings of the inference server."""

from typing import Any, Literal

from pydantic import Field

from prime_rl.configs.base import Section


class InferenceConfig(Section):
    """The vLLM server."""

    host: str = Field("127.0.0.1", description="Any address but loopback makes every route demand the token.")
    port: int | None = Field(None, ge=1, le=65535, description="Unset: `rl` picks a free port, and `inference` 8000.")
    mask_path: Literal["sparse", "stock", "bitset"] = Field(
        "sparse", description="How masks leave the sampler: our way, vLLM's untouched, or vLLM 0.28's."
    )
    logprobs: Literal["processed", "raw"] = Field(
        "processed", description="Report the logprob that a token was drawn from, or the model's own."
    )
    max_mask_bytes: int = Field(256 * 2**20, ge=1, description="A request whose packed masks pass this fails.")
    kv_cache_bytes: int | None = Field(None, ge=1, description="Unset: 1 GiB on a CPU, and vLLM's share of a GPU.")
    vllm: dict[str, Any] = Field({}, description="Further vLLM arguments, such as `max_num_seqs`.")
