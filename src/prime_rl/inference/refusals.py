"""Requests to refuse on arrival.

vLLM admits these, then raises inside the engine, which ends the server and everybody's requests with it. Or, with
`mask_path = "stock"`, it ignores what they ask of the patches.
"""

from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from prime_rl.inference.patches.settings import check_extra_args

MAX_LISTED_IDS = 1024  # the size of the sampler's tables
MAX_STOP_IDS = 120  # of 128 places, with room for the model's own end tokens
MAX_COUNT = 2**30  # lengths are summed in int32
MAX_SHIFT = 1e4  # logits stay finite


def refuse_on_arrival(input_processor: Any) -> None:
    """Add our checks to those that vLLM's input processor runs on each request, whichever route it came by."""
    vllm_checks, model = input_processor.validate_logits_processors_params, input_processor.model_config

    def checks(params: SamplingParams) -> None:
        for name, reason in _problems(params):
            raise VLLMValidationError(f"{name} {reason}.", parameter=name)
        check_extra_args(params, returns_masks=model.return_sampling_mask, has_experts=model.is_moe)
        vllm_checks(params)

    input_processor.validate_logits_processors_params = checks


def _problems(params: SamplingParams) -> Iterator[tuple[str, str]]:
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        yield "seed", "must fit a signed 64-bit integer"
    for name in ("max_tokens", "min_tokens", "prompt_logprob_start"):
        if abs(getattr(params, name) or 0) > MAX_COUNT:
            yield name, f"must be at most {MAX_COUNT}"
    for name in ("allowed_token_ids", "logit_bias"):
        if len(getattr(params, name) or ()) > MAX_LISTED_IDS:
            yield name, f"may name at most {MAX_LISTED_IDS} ids"
    if not all(abs(bias) <= MAX_SHIFT for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", f"must be between {-MAX_SHIFT:g} and {MAX_SHIFT:g}"
    if not 1 / MAX_SHIFT <= params.repetition_penalty <= MAX_SHIFT:
        yield "repetition_penalty", f"must be between {1 / MAX_SHIFT:g} and {MAX_SHIFT:g}"
    if params.min_tokens and len(params.stop_token_ids or ()) > MAX_STOP_IDS:
        yield "min_tokens", f"works with at most {MAX_STOP_IDS} stop_token_ids"
    if params.allowed_token_ids and (params.min_tokens or params.bad_words or params.structured_outputs):
        yield "allowed_token_ids", "with min_tokens, bad_words or structured_outputs could leave no token to draw"
