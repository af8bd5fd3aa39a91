"""How tokens are drawn."""

from typing import Any, Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section

DEFAULT_TOP_K = 512
DEFAULT_TAIL_SAMPLES, MAX_TAIL_SAMPLES = 4, 64
MAX_TOKENS_TO_KEEP = 512
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0  # vLLM raises a lower one without telling us, and refuses a higher
# vLLM's sampling keys that change the logits, or the choice among them, in ways that the trainer doesn't repeat.
UNREPLAYABLE_KEYS = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "min_tokens",
    "bad_words",
    "allowed_token_ids",
    "structured_outputs",
    "response_format",
    "thinking_token_budget",
    "extra_body",
)


class SamplingConfig(Section):
    """How tokens are drawn. The model's own `generation_config.json` has no say."""

    temperature: float = Field(1.0, ge=0, le=MAX_TEMPERATURE, description="At most 2. 0 is greedy, for evals only.")
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens that hold this much mass.")
    top_k: int | None = Field(
        None, ge=-1, description="Keep at most this many tokens. Unset under truncation: 512. 0 or -1: no bound."
    )
    min_p: float = Field(0.0, ge=0, le=1, description="Keep tokens at least this share as likely as the likeliest.")
    min_tokens_to_keep: int | None = Field(
        None,
        ge=1,
        le=MAX_TOKENS_TO_KEEP,
        description="Keep at least this many tokens, whatever top_p and min_p say, so that a mask has alternatives.",
    )
    max_completion_tokens: int | None = Field(
        None,
        ge=1,
        description="Most tokens in one reply. Unset: what `seq_len` leaves, or in an eval training's limit.",
    )

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.min_p > 0 or (self.top_k or 0) > 0

    @property
    def replays(self) -> bool:
        """Whether each token's mask is wanted."""
        return False

    @property
    def wants_mask_logprobs(self) -> bool:
        return False

    @property
    def tail_draws(self) -> int:
        return 0

    @property
    def wants_routes(self) -> bool:
        return False

    @property
    def top_k_bound(self) -> int:
        """The top-k in force, or -1 for none."""
        if self.top_k is None:
            return DEFAULT_TOP_K if self.truncates else -1
        return self.top_k if self.top_k > 0 else -1

    @model_validator(mode="after")
    def _room_for_the_kept(self) -> Self:
        if 0 < self.top_k_bound < (self.min_tokens_to_keep or 1):
            raise ValueError(f"min_tokens_to_keep ({self.min_tokens_to_keep}) can't be more than top_k ({self.top_k})")
        return self


class TrainSamplingConfig(SamplingConfig):
    """How training rollouts are drawn. The model's own `generation_config.json` has no say."""

    temperature: float = Field(
        1.0,
        ge=MIN_TEMPERATURE,
        le=MAX_TEMPERATURE,
        description="From 0.01 to 2. Divides the logits, in the sampler and the trainer alike.",
    )
    replay: bool | None = Field(
        None, description="Normalise over each token's mask in the trainer. Unset: on exactly when sampling truncates."
    )
    mask_logprobs: bool | None = Field(
        None, description="Send the sampler's logprob of each id of each mask. Unset: only if the loss needs them."
    )
    tail_samples: int | None = Field(
        None,
        ge=0,
        le=MAX_TAIL_SAMPLES,
        description="Ids to draw from outside each mask, for the kept-mass term and the reverse KL. Unset: 4 if the "
        "loss uses them. With 0, the term takes the dense head, and the KL stays inside the mask.",
    )
    routed_experts: bool | None = Field(
        None, description="Send the experts that each token took. Unset: only under routing replay."
    )

    @property
    def replays(self) -> bool:
        return self.truncates if self.replay is None else self.replay

    @property
    def wants_mask_logprobs(self) -> bool:
        return bool(self.mask_logprobs)

    @property
    def tail_draws(self) -> int:
        return self.tail_samples or 0

    @property
    def wants_routes(self) -> bool:
        return bool(self.routed_experts)

    @model_validator(mode="before")
    @classmethod
    def _only_what_can_be_replayed(cls, table: Any) -> Any:
        if isinstance(table, dict) and (keys := [key for key in UNREPLAYABLE_KEYS if key in table]):
            raise ValueError(
                f"{' and '.join(keys)} can't be replayed: the trainer would score another distribution than the one "
                "that was sampled. Training takes temperature, top_p, top_k, min_p and min_tokens_to_keep"
            )
        return table

    @model_validator(mode="after")
    def _something_to_replay(self) -> Self:
        if self.replay and not self.truncates:
            raise ValueError("replay = true needs top_p, top_k or min_p to truncate; set one, or leave replay unset")
        for key in ("mask_logprobs", "tail_samples"):
            if (value := getattr(self, key)) and not self.replays:
                setting = f"{key} = {str(value).lower()}"
                raise ValueError(f"{setting} needs masks; let top_p, top_k or min_p truncate, and leave replay on")
        return self
