"""Requests to refuse on arrival, for little more than the cost of reading them.

Left alone, vLLM has pydantic describe every bad item of a list, once for each type that the list could have, and then
runs quadratic regular expressions over whatever its message quotes. The server answers nobody meanwhile.
Neither vLLM nor FastAPI has a setting for this, so their validators are replaced where they keep them. If they come to
keep them elsewhere, the server fails at start.
"""

import functools
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import SchemaValidator
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.scale_out.token_in_token_out.protocol import AbortRequestsRequest
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from prime_rl.inference.patches.settings import check_extra_args

MAX_FIELDS = 2**16  # in all of a body's objects: each may be tried against dozens of types
MAX_ERRORS = 10_000
MAX_MESSAGE_CHARS = 4000
MAX_LISTED_IDS = 1024  # the size of the sampler's tables
MAX_END_IDS = 8  # the model's own
MAX_STOP_IDS = 128 - MAX_END_IDS
MAX_COUNT = 2**30  # lengths are summed in int32
MAX_SHIFT = 1e4  # logits stay finite

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")


def bound_validation(app: FastAPI) -> None:
    for route in app.routes:
        if isinstance(route, APIRoute) and "POST" in route.methods:
            route.app = FieldLimit(route.app)
            for adapter in _type_adapters(route):
                adapter.validator = FailFast(adapter.core_schema)
    abort: Any = AbortRequestsRequest  # its route validates the body itself
    abort.__pydantic_validator__ = FailFast(abort.__pydantic_core_schema__)
    for name, module in list(sys.modules.items()):  # each has imported the function by name
        if name.startswith("vllm.") and vars(module).get("sanitize_message") is sanitize_message:
            vars(module)["sanitize_message"] = _shorten_and_sanitize


def _type_adapters(route: APIRoute) -> Iterator[Any]:
    yield from (field._type_adapter for field in route.dependant.body_params)
    if route.path == "/invocations":  # it tries the body as each kind of request in turn
        names: Mapping[str, Any] = {"func": route.endpoint}
        while "func" in names:  # through its decorators
            names = inspect.getclosurevars(names["func"]).nonlocals
        yield from (adapter for adapter, *_ in names["INVOCATION_VALIDATORS"])


def _shorten_and_sanitize(message: str) -> str:
    if len(message) > MAX_MESSAGE_CHARS:
        message = f"{message[: MAX_MESSAGE_CHARS // 2]} [...] {message[-MAX_MESSAGE_CHARS // 2 :]}"
    return sanitize_message(message)


class FailFast:
    """A pydantic validator that stops at the first bad item of each list or mapping. It is built at its first use."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema

    def validate_python(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._validator.validate_python(*args, **kwargs)
        except ValidationError as error:
            if error.error_count() > MAX_ERRORS:
                raise VLLMValidationError(f"The request has {error.error_count()} validation errors.") from None
            raise

    @functools.cached_property
    def _validator(self) -> SchemaValidator:
        # Without the last argument, each model would bring its own validator and ignore the changed schema.
        return SchemaValidator(_failing_fast(self._schema), _use_prebuilt=False)


def _failing_fast(schema: Any) -> Any:
    """A copy of a pydantic core schema."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if type(schema) is not dict:
        return schema
    copy = {key: _failing_fast(value) for key, value in schema.items()}
    return copy | {"fail_fast": True} if schema.get("type") in _COLLECTIONS else copy


class FieldLimit:
    """Refuses a body whose JSON objects have more than MAX_FIELDS fields in all."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        if body.count(b":") + body.count(b"{") > MAX_FIELDS:  # else it can't have, and needn't be parsed twice
            _count_fields(body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, receive_again, send)


def _count_fields(body: bytes) -> None:
    fields = 0

    def count(parsed: dict[str, Any]) -> None:
        nonlocal fields
        fields += len(parsed) or 1
        if fields > MAX_FIELDS:
            raise VLLMValidationError(f"The request's JSON objects may have at most {MAX_FIELDS} fields in all.")

    with suppress(json.JSONDecodeError, UnicodeDecodeError, RecursionError):  # for the route to report
        json.loads(body, object_hook=count)


def refuse_on_arrival(input_processor: Any) -> None:
    """Add our checks to those that vLLM's input processor runs on each request, whichever route it came by.

    vLLM admits these requests, then raises inside the engine, which ends the server and everybody's requests with it.
    Or, with `mask_path = "stock"`, it ignores what they ask of the patches.
    """
    vllm_checks, model = input_processor.validate_logits_processors_params, input_processor.model_config

    def checks(params: SamplingParams) -> None:
        for name, reason in _problems(params, model.get_vocab_size()):
            raise VLLMValidationError(f"{name} {reason}.", parameter=name)
        check_extra_args(params, returns_masks=model.return_sampling_mask, has_experts=model.is_moe)
        vllm_checks(params)

    input_processor.validate_logits_processors_params = checks


def _problems(params: SamplingParams, vocab_size: int) -> Iterator[tuple[str, str]]:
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
    if params.bad_words and 2 * len(params.bad_words) + len(params.stop_token_ids or ()) >= vocab_size - MAX_END_IDS:
        yield "bad_words", "are so many that they could leave no token to draw"  # each has up to two spellings
