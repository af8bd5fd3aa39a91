"""What a harness or an agent may ask for in a request, beside its messages and tools."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

from prime_rl.configs.loading import validated
from prime_rl.configs.sampling import UNREPLAYABLE_KEYS, Constraints, SamplingConfig
from prime_rl.errors import UserError

logger = logging.getLogger(__name__)

OVERRULED = ("temperature", "top_p", "top_k", "min_p", "seed")
REFUSED = (
    *UNREPLAYABLE_KEYS,
    *("n", "tool_choice", "stop_token_ids", "ignore_eos", "chat_template_kwargs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
NEUTRAL = {"repetition_penalty": 1, "n": 1, "tool_choice": "auto"}


@dataclass(frozen=True)
class Asked:
    max_tokens: int
    stop: tuple[str, ...]
    constraints: Constraints


def read_request(body: dict[str, Any], max_tokens: int) -> Asked:
    """A request may lower the run's `max_tokens`. One that can't be followed is refused."""
    for key in body.keys() & REFUSED:
        if body[key] and body[key] != NEUTRAL.get(key):
            raise _refusal(key, body[key])
    for key in body.keys() & OVERRULED:
        if body[key] is not None:
            _warn_once(key)
    limits = [body[key] for key in ("max_tokens", "max_completion_tokens") if body.get(key) is not None]
    if wrong := [limit for limit in limits if type(limit) is not int or limit <= 0]:
        raise UserError(f"The harness's `max_tokens` must be a positive whole number, and is {wrong[0]!r:.60}.")
    keys = {key: body[key] for key in ("stop", "min_tokens", "bad_words", "allowed_token_ids") if body.get(key)}
    own = validated(SamplingConfig, keys, "The harness's request")
    grammar = {"structured_outputs": found} if (found := _grammar(body)) else {}
    return Asked(min([max_tokens, *limits]), tuple(own.stop or ()), own.constraints | grammar)


def _grammar(body: dict[str, Any]) -> Any:
    """vLLM's `structured_outputs`, which the server checks, from that or from OpenAI's `response_format`."""
    match body.get("response_format"):
        case None | {"type": "text"}:
            return body.get("structured_outputs")
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case other:
            raise _refusal("response_format", other)


def _refusal(key: str, value: Any) -> UserError:
    return UserError(
        f"The harness sends {key} = {value!r:.60}, which training can't follow. A harness may set `stop`, "
        "`max_tokens`, `response_format`, `structured_outputs`, `min_tokens`, `bad_words` and `allowed_token_ids`."
    )


@functools.cache
def _warn_once(key: str) -> None:
    logger.warning("The harness sends a %s, which has no effect: the run's own sampling settings decide.", key)
