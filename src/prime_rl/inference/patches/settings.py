"""What the server, through its environment, and each request, through its sampling parameters, ask of the patches."""

import os
from typing import Literal, NoReturn, cast, get_args

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, SamplingParams, SamplingType

from prime_rl.configs.inference import DEFAULT_MAX_MASK_BYTES
from prime_rl.configs.sampling import MAX_TAIL_SAMPLES, MAX_TOKENS_TO_KEEP
from prime_rl.inference.patches.patching import PatchError, active_patches

MaskPath = Literal["sparse", "stock", "bitset"]
MaskForm = Literal["packed", "lists", "none"]
MAX_HOLD_S = 10


def mask_path() -> MaskPath:
    path = os.environ.get("PRIME_RL_MASK_PATH", "sparse")
    if path not in get_args(MaskPath):
        raise PatchError(f"PRIME_RL_MASK_PATH must be one of {', '.join(get_args(MaskPath))}, got {path!r}")
    return cast(MaskPath, path)


def active_mask_path() -> MaskPath:
    """The path that masks take in this process: vLLM's own, unless the patches are on."""
    return mask_path() if active_patches() else "stock"


def max_mask_bytes() -> int:
    text = os.environ.get("PRIME_RL_MAX_MASK_BYTES", str(DEFAULT_MAX_MASK_BYTES))
    if not text.isdecimal() or int(text) == 0:
        raise PatchError(f"PRIME_RL_MAX_MASK_BYTES must be a positive whole number of bytes, got {text!r}")
    return int(text)


def mask_form(params: SamplingParams) -> MaskForm:
    """The form in which the request asks for its masks."""
    form = (params.extra_args or {}).get("sampling_mask", "lists")
    if form not in ("packed", "lists", "none"):
        raise VLLMValidationError(
            'extra_args.sampling_mask must be "packed", "lists" or "none"', parameter="sampling_mask", value=form
        )
    return form


def wants_mask(params: SamplingParams) -> bool:
    """Whether a request's tokens carry masks: it draws from a truncated distribution, and has not declined them."""
    truncates = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
    return truncates and params.sampling_type != SamplingType.GREEDY and mask_form(params) != "none"


def wants_mask_logprobs(params: SamplingParams) -> bool:
    return bool((params.extra_args or {}).get("mask_logprobs")) and "mask_logprobs" in active_patches()


def wants_packed_logprobs(params: SamplingParams) -> bool:
    return (params.extra_args or {}).get("logprobs") == "packed"


def hold_s(params: SamplingParams) -> float:
    """How long the engine may keep a token back. It is 0 if a stream waits for it, or the search for stop strings."""
    return 0 if params.stop or params.output_kind != RequestOutputKind.FINAL_ONLY else _asked_hold_s(params)


def _asked_hold_s(params: SamplingParams) -> float:
    """0 for a value that `check_extra_args` refuses."""
    asked = (params.extra_args or {}).get("hold_s", 0)
    return asked if type(asked) in (int, float) and 0 <= asked <= MAX_HOLD_S else 0


def wants_routes(params: SamplingParams) -> bool:
    return bool((params.extra_args or {}).get("routed_experts"))


def min_tokens_to_keep(params: SamplingParams) -> int:
    """1 for a value that `check_extra_args` refuses: an engine must not raise, even if nothing has checked."""
    least = (params.extra_args or {}).get("min_tokens_to_keep", 1)
    return least if type(least) is int and 1 <= least <= MAX_TOKENS_TO_KEEP else 1


def tail_samples(params: SamplingParams) -> int:
    """0 for a request that `check_extra_args` refuses."""
    return _asked_tail_samples(params) if "tail_draws" in active_patches() and wants_mask(params) else 0


def _asked_tail_samples(params: SamplingParams) -> int:
    draws = (params.extra_args or {}).get("tail_samples", 0)
    return draws if type(draws) is int and 0 <= draws <= MAX_TAIL_SAMPLES else 0


def check_extra_args(params: SamplingParams, *, returns_masks: bool, has_experts: bool = True) -> None:
    """Refuse a request for what this server would not give it. vLLM ignores the keys that it doesn't know."""
    asked = params.extra_args or {}
    logprobs, least = asked.get("mask_logprobs", False), asked.get("min_tokens_to_keep", 1)
    for name in ("mask_logprobs", "routed_experts"):
        if asked.get(name, False) not in (True, False):
            _refuse(name, "must be true or false")
    if asked.get("logprobs", "packed") != "packed":
        _refuse("logprobs", 'must be "packed", or be left out')
    if wants_packed_logprobs(params) and (params.logprobs != 0 or params.logprob_token_ids):
        _refuse("logprobs", "holds only the sampled token's, so it needs logprobs = 0 and no logprob_token_ids")
    if asked.get("hold_s", 0) != _asked_hold_s(params):
        _refuse("hold_s", f"must be a number of seconds from 0 to {MAX_HOLD_S}")
    if wants_routes(params) and not has_experts:
        _refuse("routed_experts", "needs a mixture of experts, and the served model is dense")
    if wants_routes(params) and "routed_experts" not in active_patches():
        _refuse("routed_experts", "needs the patch routed_experts. Start the server with inference.routed_experts")
    if least != min_tokens_to_keep(params):
        _refuse("min_tokens_to_keep", f"must be a whole number from 1 to {MAX_TOKENS_TO_KEEP}")
    if (draws := asked.get("tail_samples", 0)) != _asked_tail_samples(params):
        _refuse("tail_samples", f"must be a whole number from 0 to {MAX_TAIL_SAMPLES}")
    patches = {
        "mask_logprobs": "mask_logprobs",
        "min_tokens_to_keep": "min_tokens_to_keep",
        "tail_samples": "tail_draws",
    }
    for (name, patch), needed in zip(patches.items(), (logprobs, least > 1, draws), strict=True):
        if needed and patch not in active_patches():
            _refuse(name, f'needs the patch {patch}. Start the server with mask_path = "sparse"')
    for name in (name for name in ("mask_logprobs", "tail_samples") if asked.get(name)):
        if not returns_masks:
            _refuse(name, "needs masks, and the server has no --return-sampling-mask")
        if not wants_mask(params):
            _refuse(name, 'needs masks: a temperature above 0, truncation, and a sampling_mask other than "none"')


def _refuse(name: str, reason: str) -> NoReturn:
    raise VLLMValidationError(f"extra_args.{name} {reason}.", parameter=name)
