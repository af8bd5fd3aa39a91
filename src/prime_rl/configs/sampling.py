"""How tokens are drawn."""

import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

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
    "thinking_token_budget",
    "extra_body",
)
FORMAT_KEYS = ("stop", "json_schema", "regex", "min_tokens", "bad_words", "allowed_token_ids")  # evals inherit these
NEEDS_REPLAY = "rules ids out, so without replay the importance ratio would be wrong"
NEEDS_DRAWS = (
    "rules ids out, and the kept mass from the dense head would count them; leave tail_samples and "
    "inference.mask_path unset, or set trainer.loss.kept_mass_coef = 0"
)

Texts = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Constraints = dict[str, Any]  # those of vLLM's sampling parameters that only rule ids out


class SamplingConfig(Section):
    """How tokens are drawn."""

    temperature: float = Field(1.0, ge=0, le=MAX_TEMPERATURE, description="At most 2. 0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens that hold this much mass.")
    top_k: int | None = Field(
        None, ge=-1, description="Keep at most this many tokens. Unset under truncation: 512. 0 or -1: no bound."
    )
    min_p: float = Field(0.0, ge=0, le=1, description="Keep tokens at least this share as likely as the likeliest.")
    min_tokens_to_keep: int | None = Field(
        None,
        ge=1,
        le=MAX_TOKENS_TO_KEEP,
        description="Keep at least this many tokens, whatever `top_p` and `min_p` say.",
    )
    max_completion_tokens: int | None = Field(
        None,
        ge=1,
        description="Most tokens in one reply. Unset: what `seq_len` leaves, or in an eval training's limit.",
    )
    stop: Texts | None = Field(None, description="Strings that end a reply.")
    json_schema: dict[str, Any] | None = Field(None, description="A schema that each reply follows.")
    regex: str | None = Field(None, description="A pattern that each whole reply matches.")
    min_tokens: int | None = Field(None, ge=0, description="Fewest tokens in a reply.")
    bad_words: Texts | None = Field(None, description="Banned words, as the tokenizer spells them.")
    allowed_token_ids: list[NonNegativeInt] | None = Field(None, description="A reply holds only these ids.")

    @property
    def constraints(self) -> Constraints:
        grammar = {"json": self.json_schema} if self.json_schema else {"regex": self.regex} if self.regex else None
        others = {key: getattr(self, key) for key in ("min_tokens", "bad_words", "allowed_token_ids")}
        return {key: value for key, value in {"structured_outputs": grammar, **others}.items() if value}

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.min_p > 0 or (self.top_k or 0) > 0

    def with_format_of(self, other: "SamplingConfig") -> Self:
        """Take the other's stop strings and constraints, wherever these leave them unset."""
        own = {key for key in FORMAT_KEYS if getattr(self, key) is not None}
        own |= {"json_schema", "regex"} if own & {"json_schema", "regex"} else set()
        return self.model_copy(update={key: getattr(other, key) for key in FORMAT_KEYS if key not in own})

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
    def _constraints_combine(self) -> Self:
        if self.json_schema and self.regex:
            raise ValueError("json_schema and regex are two grammars; set only one")
        if self.allowed_token_ids and len(self.constraints) > 1:
            raise ValueError("allowed_token_ids with a grammar, min_tokens or bad_words could leave no token to draw")
        if (self.min_tokens or 0) > (self.max_completion_tokens or math.inf):
            raise ValueError(f"min_tokens ({self.min_tokens}) can't be more than max_completion_tokens")
        return self

    @model_validator(mode="after")
    def _room_for_the_kept(self) -> Self:
        if 0 < self.top_k_bound < (self.min_tokens_to_keep or 1):
            raise ValueError(f"min_tokens_to_keep ({self.min_tokens_to_keep}) can't be more than top_k ({self.top_k})")
        return self


class TrainSamplingConfig(SamplingConfig):
    """How training rollouts are drawn. The model's `generation_config.json` has no say."""

    temperature: float = Field(1.0, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE, description="From 0.01 to 2.")
    replay: bool | None = Field(
        None, description="Normalise over each token's mask in the trainer. Unset: on if sampling truncates."
    )
    mask_logprobs: bool | None = Field(
        None, description="Send the sampler's logprobs over each mask. Unset: if the loss needs them."
    )
    tail_samples: int | None = Field(
        None,
        ge=0,
        le=MAX_TAIL_SAMPLES,
        description="Ids to draw from outside each mask, for the kept-mass term and the reverse KL. Unset: 4 if the "
        "loss uses them.",
    )
    routed_experts: bool | None = Field(None, description="Send each token's experts. Unset: under routing replay.")

    @property
    def truncates(self) -> bool:
        return super().truncates or bool(self.constraints)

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
                "that was sampled. Training takes a temperature, and any key that only rules ids out"
            )
        return table

    @model_validator(mode="after")
    def _something_to_replay(self) -> Self:
        if self.replay and not self.truncates:
            raise ValueError("replay = true needs top_p, top_k or min_p to truncate; set one, or leave replay unset")
        if self.constraints and not self.replays:
            key = next(key for key in FORMAT_KEYS[1:] if getattr(self, key))
            raise ValueError(f"{key} {NEEDS_REPLAY}; leave replay on")
        for key in ("mask_logprobs", "tail_samples"):
            if (value := getattr(self, key)) and not self.replays:
                setting = f"{key} = {str(value).lower()}"
                raise ValueError(f"{setting} needs masks; let top_p, top_k or min_p truncate, and leave replay on")
        return self
