"""What a client needs of a server."""

from collections.abc import Mapping
from dataclasses import dataclass

from prime_rl.configs.sampling import SamplingConfig, TrainSamplingConfig
from prime_rl.errors import UserError
from prime_rl.transport.wire import ServerStatus


@dataclass(frozen=True)
class Requirements:
    samplings: Mapping[str, SamplingConfig]  # each way in which the client samples, by the key of its table
    token_count: int  # of its tokenizer
    stream: bool = False
    trains: bool = True  # a server that is started for evals alone captures no routes

    def patches(self, mask_path: str) -> dict[str, str]:
        """The patches that a server with this `mask_path` must have, each with its reason."""
        needed: dict[str, str] = {}
        for key, sampling in self.samplings.items():
            if sampling.wants_mask_logprobs:
                needed.setdefault("mask_logprobs", f"the sampler's probabilities (`{key}.mask_logprobs`)")
            if sampling.wants_routes and self.trains:
                needed.setdefault("routed_experts", f"routing replay (`{key}.routed_experts`)")
            if (sampling.min_tokens_to_keep or 1) > 1:
                needed.setdefault("min_tokens_to_keep", f"`{key}.min_tokens_to_keep`")
        if not any(sampling.replays for sampling in self.samplings.values()):
            return needed
        if mask_path != "stock":
            needed["packed_masks"] = "replay"
            if mask_path == "sparse":
                needed["sparse_capture"] = "replay"
            if self.stream:
                needed["streaming"] = "replay with `orchestrator.client.stream`"
        for key, sampling in self.samplings.items():
            if sampling.temperature == 0 or sampling.top_k_bound < 0:
                needed.setdefault("per_request_masks", f"`{key}` that is greedy or has no top-k bound")
        return needed

    def check(self, url: str, status: ServerStatus) -> None:
        """Raise UserError, with the setting to change, if the server falls short."""
        for patch, reason in self.patches(status.mask_path).items():
            if patch not in status.patches:
                setting = "routed_experts = true" if patch == "routed_experts" else 'mask_path = "sparse"'
                raise UserError(
                    f"The server at {url} lacks the patch {patch}, which is needed for {reason}. "
                    f"Start it with this version's `inference` and `{setting}`."
                )
        for key, sampling in self.samplings.items():
            is_trained_on = isinstance(sampling, TrainSamplingConfig)
            if is_trained_on and (sampling.replays or sampling.temperature != 1) and status.logprobs != "processed":
                unknown = "mask" if sampling.replays else "temperature"
                raise UserError(
                    f"The server at {url} reports {status.logprobs} logprobs, which know nothing of the "
                    f'{unknown} of `{key}`. Start it with `logprobs = "processed"`.'
                )
        if status.vocab_size < self.token_count:
            raise UserError(
                f"The server at {url} has another model: {status.model} has {status.vocab_size} tokens, "
                f"and this run's tokenizer {self.token_count}."
            )
