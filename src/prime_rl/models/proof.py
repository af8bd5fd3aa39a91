"""Proof that a renderer writes every part of a conversation. Templates leave out what they don't know, in silence.

Each part is replaced by a word of its own, the real renderer writes the result, and every word must be in the text.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from prime_rl.models.reasoning import CLOSE, OPEN

Message = dict[str, Any]
# Gives the prompt after these messages, or if the flag is set, the last of them as an answer after its prompt.
# None means that the text can't be read back from its tokens.
Write = Callable[[list[Message], list[Any] | None, bool], str | None]

_TAGS = re.compile(f"({OPEN}|{CLOSE})")


class LeftOut(ValueError):
    def __init__(self, number: int, part: str, advice: str) -> None:
        super().__init__(part)
        self.number, self.part, self.advice = number, part, advice  # the message's number is 0 for the tools


class Proof:
    """Conversations of one shape are the same once their parts are replaced, so each shape is written only once."""

    def __init__(self, write: Write) -> None:
        self._write, self._proven = write, set[Hashable]()

    def require(self, messages: Sequence[Message], tools: Sequence[Any] | None, *, own_replies: bool = False) -> None:
        """Raise LeftOut for the first part that is missing from a prompt, or from an answer that is learned.

        A conversation that ends with the assistant is a demonstration. With `own_replies`, the assistant's messages
        are the policy's, which may have written what its template can't.
        """
        shapes, of_tools = tuple(map(_shape, messages)), tuple(map(_tool_shape, tools or ()))
        if (whole := hash((shapes, of_tools, own_replies))) in self._proven:
            return
        learns = messages[-1]["role"] == "assistant" and not own_replies
        answers = [n for n, each in enumerate(messages) if n and each["role"] == "assistant" and not own_replies]
        views = [(n + 1, True) if learns and "weight" not in messages[n] else (n, False) for n in answers]
        views += [] if learns else [(len(messages), False)]
        for view in views:
            end, is_learned = view
            # An earlier turn is much like another with the same last messages. The last one has the whole history.
            if (local := (shapes[max(end - 3, 0) : end], of_tools, is_learned)) in self._proven and view != views[-1]:
                continue
            self._require_written(messages[:end], tools, is_learned, own_replies)
            if not own_replies:
                self._proven.add(local)
        self._proven.add(whole)

    def _require_written(
        self, messages: Sequence[Message], tools: Sequence[Any] | None, is_learned: bool, own_replies: bool
    ) -> None:
        words, marked = _Words(), []
        answered = max((n for n, each in enumerate(messages) if _is_a_final_answer(each)), default=-1)
        for index, message in enumerate(messages):
            words.number, is_a_reply = index + 1, message["role"] == "assistant"
            words.counts = not (own_replies and is_a_reply)
            # Templates drop earlier reasoning on purpose, and gpt-oss's counts the text beside a call as reasoning.
            is_past = is_a_reply and not (is_learned and index == len(messages) - 1)
            marked.append(words.message(message, is_past, "tool_calls" in message and index < answered))
        words.number, words.counts = 0, True
        text = self._write(marked, list(map(words.tool, tools)) if tools else None, is_learned)
        found = set(re.findall(r"zq\d+qz", text or ""))
        for word, part in words.needed.items():
            if text is not None and word not in found:
                raise LeftOut(*part)


class _Words:
    """Replaces parts by words, and remembers what each word stands for."""

    def __init__(self) -> None:
        self.needed: dict[str, tuple[int, str, str]] = {}
        self.number, self.counts = 0, True

    def word(self, part: str, advice: str, counts: bool = True) -> str:
        word = f"zq{len(self.needed)}qz"
        if not (counts and self.counts):
            return "some text"
        self.needed[word] = (self.number, part, advice)
        return word

    def message(self, message: Message, is_past: bool, text_is_past: bool) -> Message:
        role, calls, pieces = message["role"], message.get("tool_calls", []), _TAGS.split(message["content"])
        part, advice = f"this {role} message", "Give it another role"
        if calls:
            part, advice = "the text beside its tool call", "Remove the text"
        elif role == "assistant" and len(pieces) > 1:
            part, advice = "some of the text around its think tags", "Give it one pair of them"
        thought_ends = pieces.index(CLOSE) if is_past and CLOSE in pieces else 0
        for index in range(0, len(pieces), 2):
            if pieces[index].strip():
                pieces[index] = self.word(part, advice, index >= thought_ends and not text_is_past)
        marked = message | {"content": "".join(pieces)}
        if "reasoning_content" in message:
            advice = f"Write it in the content, between {OPEN} and {CLOSE}"
            marked["reasoning_content"] = self.word("its reasoning", advice, not is_past)
        if calls:
            marked["tool_calls"] = [self._call(call, number) for number, call in enumerate(calls, 1)]
        return marked

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        advice, function = "Use a model whose chat template has tools", dict(tool["function"])
        function["name"] = self.word("the tools", advice)
        has_description, has_parameters = _tool_shape(tool)
        if has_description:
            function["description"] = self.word("the tools' descriptions", advice)
        if has_parameters:
            added = {self.word("the tools' parameters", advice): {"type": "string", "description": "some text"}}
            function["parameters"] = function["parameters"] | {
                "properties": function["parameters"]["properties"] | added
            }
        return tool | {"function": function}

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        part, advice = "its tool call", "Use a model whose chat template has tools"
        if number > 1:
            part, advice = f"its tool call number {number}", "Give each call a message of its own"
        name, arguments = self.word(part, advice), {}
        if call["function"]["arguments"]:
            arguments = {"a": self.word(f"the arguments of {part}", advice)}
        own_id = {"id": f"functions.{name}:{number}"} if _is_named_by_id(call) else {}
        return call | own_id | {"function": {"name": name, "arguments": arguments}}


def _is_named_by_id(call: dict[str, Any]) -> bool:
    """Kimi's templates write a call's id, which holds the name, in place of the name."""
    return str(call.get("id")).startswith(f"functions.{call['function']['name']}:")


def _is_a_final_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _shape(message: Message) -> Hashable:
    pieces = tuple(each if n % 2 else bool(each.strip()) for n, each in enumerate(_TAGS.split(message["content"])))
    calls = tuple(
        (bool(c["function"]["arguments"]), "id" in c, _is_named_by_id(c)) for c in message.get("tool_calls", ())
    )
    return message["role"], pieces, calls, "reasoning_content" in message, "weight" in message


def _tool_shape(tool: dict[str, Any]) -> tuple[bool, bool]:
    schema = tool["function"].get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return bool(tool["function"].get("description")), isinstance(properties, dict) and bool(properties)
