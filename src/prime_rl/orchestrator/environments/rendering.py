"""verifiers' turns to tokens, and tokens back to its responses."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from renderers.base import ParsedToolCall, ToolCallParseStatus
from verifiers.v1.clients.train import response_from_generate, serialize_completion, tool_to_wire
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.graph import PendingTurn
from verifiers.v1.types import Response

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.orchestrator.environments.messages import sendable
from prime_rl.rollouts.turns import Completion

RECENT_PROMPTS = 64  # a group's rollouts open with the same messages, at about the same time


class Renderer:
    def __init__(self, config: RendererConfig, model: ModelConfig) -> None:
        self.chat = Chat(model, config)
        self.tokenizer, self.stop_token_ids = self.chat.tokenizer, self.chat.stop_token_ids
        self._render = functools.lru_cache(RECENT_PROMPTS)(lambda asked: self.chat.render(*json.loads(asked)))

    def prompt(self, turn: PendingTurn) -> list[int]:
        """The tokens to send. Where the renderer can, it appends to the last turn's, which keeps them as sampled."""
        if tools := _tools(turn):
            self.chat.require_tools()
        if any(part.type != "text" for m in turn.tail if isinstance(m.content, list) for part in m.content):
            raise UserError("A prompt has an image. prime_rl trains on text only.")
        appends = turn.tail and all(message.role in ("user", "tool") for message in turn.tail)
        if appends and (previous := turn.previous_renderer_token_ids()):
            bridged = self.chat.bridge(previous[0], previous[1], list(map(message_to_wire, turn.tail)), tools)
            if bridged is not None:
                return bridged
        return self._render(json.dumps([list(map(message_to_wire, turn.prompt)), tools]))

    def response(
        self, turn: PendingTurn, prompt_ids: list[int], completion: Completion, model: str, stop: Sequence[str] = ()
    ) -> tuple[Response, list[str]]:
        """What verifiers records and the harness reads, and the text of each tool call that is malformed or cut off.

        The masks are not in the response: its type can't hold them packed.
        """
        token_ids = completion.token_ids.tolist()
        parsed = self.chat.parse(token_ids, prompt_ids, _tools(turn))
        malformed = [call for call in parsed.tool_calls if call.status != ToolCallParseStatus.OK]
        calls_tools = len(malformed) < len(parsed.tool_calls)
        result = {
            "prompt_ids": prompt_ids,
            "completion_ids": token_ids,
            "completion_logprobs": completion.logprobs,
            "content": _before(parsed.content, stop),
            "reasoning_content": _before(parsed.reasoning_content, stop),
            "tool_calls": list(map(_unescaped, parsed.tool_calls)),
            "finish_reason": "length" if completion.cut_short else "tool_calls" if calls_tools else "stop",
        }
        response = response_from_generate(result, model)
        response.raw = serialize_completion(response, model)
        return response, [self._as_written(call, token_ids) for call in malformed]

    def text(self, token_ids: list[int]) -> str:
        """A whole reply, with its reasoning and without its end token."""
        kept = [token for token in token_ids if token not in self.stop_token_ids]
        return self.tokenizer.decode(kept, skip_special_tokens=True)

    def _as_written(self, call: ParsedToolCall, token_ids: list[int]) -> str:
        """The call with the tags around it, where the parser says which tokens it took."""
        whole = self.tokenizer.decode(token_ids[slice(*call.token_span)]) if call.token_span else ""
        return whole if call.raw in whole else call.raw


def _unescaped(call: ParsedToolCall) -> ParsedToolCall:
    """The call with its arguments as JSON text, in which verifiers would escape all that is not ASCII."""
    if isinstance(call.arguments, str):
        return call
    return replace(call, arguments=sendable(json.dumps(call.arguments or {}, ensure_ascii=False)))


def _tools(turn: PendingTurn) -> Any:
    return [tool_to_wire(tool) for tool in turn.tools] or None


def _before(text: str | None, stop: Sequence[str]) -> str | None:
    """As in OpenAI's API, a reply leaves out the string that stopped it."""
    return text and text[: min((text.index(each) for each in stop if each in text), default=len(text))]
