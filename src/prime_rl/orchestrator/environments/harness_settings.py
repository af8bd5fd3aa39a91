"""The sampling settings that a harness sends with a model call: each is honoured, overruled aloud, or refused."""

import functools
import logging
from typing import Any

from prime_rl.configs.sampling import UNREPLAYABLE_KEYS
from prime_rl.errors import UserError

logger = logging.getLogger(__name__)

OVERRULED = ("temperature", "top_p", "top_k", "min_p", "seed")
REFUSED = (*UNREPLAYABLE_KEYS, "n", "tool_choice", "stop_token_ids", "ignore_eos", "chat_template_kwargs")
NEUTRAL = {"repetition_penalty": 1, "n": 1, "tool_choice": "auto", "response_format": {"type": "text"}}


def read_settings(body: dict[str, Any], max_tokens: int) -> tuple[int, tuple[str, ...]]:
    """The most tokens for the reply, which a harness may lower, and the strings that end it."""
    for key in body.keys() & REFUSED:
        if body[key] and body[key] != NEUTRAL.get(key):
            raise UserError(
                f"The harness sends {key} = {body[key]!r:.60}, which training can't follow. "
                "A harness may set `stop` and `max_tokens`."
            )
    for key in body.keys() & OVERRULED:
        if body[key] is not None:
            _warn_once(key)
    limits = [body[key] for key in ("max_tokens", "max_completion_tokens") if body.get(key) is not None]
    if wrong := [limit for limit in limits if type(limit) is not int or limit <= 0]:
        raise UserError(f"The harness's `max_tokens` must be a positive whole number, and is {wrong[0]!r:.60}.")
    stop = body.get("stop") or []
    stop = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(text, str) and text for text in stop):
        raise UserError(f"The harness's `stop` must be text or a list of texts, none empty, and is {stop!r:.60}.")
    return min([max_tokens, *limits]), tuple(stop)


@functools.cache
def _warn_once(key: str) -> None:
    logger.warning("The harness sends a %s, which has no effect: the run's own sampling settings decide.", key)
