"""verifiers' turns to tokens, and tokens back to its responses."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import verifiers.v1 as vf
from renderers.base import ParsedToolCall, ToolCallParseStatus
from verifiers.v1.clients.train import response_from_generate, serialize_completion, tool_to_wire
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.graph import PendingTurn
from verifiers.v1.types import Response

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.data.conversations import Conversation
from prime_rl.envs.table import TableTask
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.models.proof import LeftOut
from prime_rl.orchestrator.environments.conversation import messages_of
from prime_rl.orchestrator.environments.messages import sendable
from prime_rl.rollouts.turns import Completion

RECENT_PROMPTS = 64  # a group's rollouts open with the same messages, at about the same time


class Renderer:
    def __init__(self, config: RendererConfig, model: ModelConfig) -> None:
        self.chat = Chat(model, config)
        self.tokenizer, self.stop_token_ids = self.chat.tokenizer, self.chat.stop_token_ids
        self._recent: dict[str, list[int]] = {}

    def first_prompt(self, task: vf.Task) -> list[int] | None:
        """The tokens of a table's row, or of an environment's own prompt before its harness adds anything.

        None if the task has no prompt. Raises UserError if it is too large, or the renderer would drop a part.
        """
        if not task.data.prompt:
            return None
        asked = task.example.conversation if isinstance(task, TableTask) else Conversation(messages_of(task))
        with self.chat.blaming(asked.place):
            self.chat.given(asked.variables).require_whole(asked, asked.tools)
            return self._render(asked)

    def prompt(self, turn: PendingTurn, tools: list[Any] | None) -> list[int]:
        """The tokens for a harness's request, with its `tools` as it sent them.

        Where the renderer can, it appends to the last turn's tokens, which keeps them as they were sampled.
        """
        if any(part.type != "text" for m in turn.tail if isinstance(m.content, list) for part in m.content):
            raise UserError("A prompt has an image. prime_rl trains on text only.")
        asked = Conversation(map(message_to_wire, turn.prompt), "The harness's request", tools)
        if tools:
            self.chat.require_tools()
        try:
            self.chat.proof.require(asked, asked.tools, own_replies=True)
        except LeftOut:  # any other refusal may be down to what the policy wrote, and fails only this episode
            with self.chat.blaming(asked.place):
                raise
        appends = turn.tail and all(message.role in ("user", "tool") for message in turn.tail)
        if appends and (previous := turn.previous_renderer_token_ids()):
            bridged = self.chat.bridge(previous[0], previous[1], asked[turn.tail_start :], asked.tools)
            if bridged is not None:
                return bridged
        return self._render(asked)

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

    def text(self, token_ids: list[int], task: vf.Task | None = None) -> str:
        """A whole reply, as rewards get it. Only with its `task` can it show reasoning that the prompt opened."""
        return self.chat.text(token_ids, task and self.first_prompt(task))

    def _render(self, asked: Conversation) -> list[int]:
        key = repr([asked, asked.tools, asked.variables])
        if key not in self._recent:
            if len(self._recent) == RECENT_PROMPTS:
                del self._recent[next(iter(self._recent))]
            self._recent[key] = self.chat.given(asked.variables).render(asked, asked.tools)
        return self._recent[key]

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
