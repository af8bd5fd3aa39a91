"""Whether a server can serve this run."""

import logging

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.errors import UserError
from prime_rl.transport.wire import ServerStatus

logger = logging.getLogger(__name__)


def needed_patches(config: OrchestratorConfig, mask_path: str, trains: bool = True) -> dict[str, str]:
    """The patches that these settings need, each with its reason."""
    needed: dict[str, str] = {}
    samplings = config.samplings()
    for key, sampling in samplings.items():
        if sampling.wants_mask_logprobs:
            needed.setdefault("mask_logprobs", f"the sampler's probabilities (`{key}.mask_logprobs`)")
        if sampling.wants_routes and trains:  # a server that is started for evals alone captures none
            needed.setdefault("routed_experts", f"routing replay (`{key}.routed_experts`)")
        if (sampling.min_tokens_to_keep or 1) > 1:
            needed.setdefault("min_tokens_to_keep", f"`{key}.min_tokens_to_keep`")
    if not any(sampling.replays for sampling in samplings.values()):
        return needed
    if mask_path != "stock":
        needed["packed_masks"] = "replay"
        if mask_path == "sparse":
            needed["sparse_capture"] = "replay"
        if config.client.stream:
            needed["streaming"] = "replay with `orchestrator.client.stream`"
    for key, sampling in samplings.items():
        if sampling.temperature == 0 or sampling.top_k_bound < 0:
            needed.setdefault("per_request_masks", f"`{key}` that is greedy or has no top-k bound")
    return needed


def check_server(
    url: str, status: ServerStatus, config: OrchestratorConfig, token_count: int, trains: bool = True
) -> None:
    for patch, reason in needed_patches(config, status.mask_path, trains).items():
        if patch not in status.patches:
            setting = "routed_experts = true" if patch == "routed_experts" else 'mask_path = "sparse"'
            raise UserError(
                f"The server at {url} lacks the patch {patch}, which is needed for {reason}. "
                f"Start it with this version's `inference` and `{setting}`."
            )
    for key, sampling in config.samplings().items():
        needs_processed = isinstance(sampling, TrainSamplingConfig) and (sampling.replays or sampling.temperature != 1)
        if needs_processed and status.logprobs != "processed":
            raise UserError(
                f"The server at {url} reports {status.logprobs} logprobs, which know nothing of the "
                f'{"mask" if sampling.replays else "temperature"} of `{key}`. Start it with `logprobs = "processed"`.'
            )
    if status.vocab_size < token_count:
        raise UserError(
            f"The server at {url} has another model: {status.model} has {status.vocab_size} tokens, "
            f"and this run's tokenizer {token_count}."
        )
    if status.weight_bits:
        logger.info("The server at %s rounds its weights to %d bits.", url, status.weight_bits)
