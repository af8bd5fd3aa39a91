"""verifiers' messages as tokens and as transcripts, and tokens back as its responses."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import verifiers.v1 as vf
from renderers.base import ParsedToolCall, ToolCallParseStatus
from verifiers.v1.clients.train import response_from_generate, serialize_completion, tool_to_wire
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.graph import PendingTurn
from verifiers.v1.types import Response, content_text

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.models.proof import LeftOut
from prime_rl.orchestrator.workers.protocol import sendable
from prime_rl.rollouts.episodes import Completion
from prime_rl.rollouts.transcripts import Message
from prime_rl.tasks.conversations import MAX_CHARACTERS, Conversation
from prime_rl.tasks.table_taskset import TableTask


class MessageLog:
    """Each message once, in order. If a prompt rewrites the history, what it changed follows the earlier messages."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._history: list[vf.Message] = []

    def add_prompt(self, prompt: Sequence[vf.Message]) -> None:
        known = 0
        while known < min(len(prompt), len(self._history)) and _gist(prompt[known]) == _gist(self._history[known]):
            known += 1
        self._history = list(prompt[:known])
        for message in prompt[known:]:
            self.add(message)

    def add(self, message: vf.Message, malformed_calls: Sequence[str] = ()) -> None:
        """Record a message. The text of a reply's malformed calls, which the harness never sees, ends its content."""
        self._history.append(message)
        recorded = message_to_wire(message)
        if malformed_calls:
            recorded["content"] = "\n".join(filter(None, [recorded["content"], *malformed_calls]))
        self.messages.append(_sendable(recorded))


def messages_of(task: vf.Task) -> list[Message]:
    """The messages that a task begins with, before its harness adds any."""
    system, prompt = task.data.system_prompt, task.data.prompt or []
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
    return [*([{"role": "system", "content": system}] if system else []), *messages]


def opening_of(task: vf.Task) -> list[Message]:
    """The messages that a task begins with, as a transcript holds them."""
    return _sendable(messages_of(task))


def _gist(message: vf.Message) -> tuple[str, str]:
    """What tells two messages apart. A harness may send a reply back without its reasoning or its padding."""
    return message.role, content_text(message.content).strip()


def _sendable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sendable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_sendable(each) for each in value]
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:  # no model has read it
        value = f"{value[:1000]}... ({len(value):,} characters)"
    return sendable(value) if isinstance(value, str) else value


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
