"""A model's Jinja chat template, given messages in the spelling that it reads."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from prime_rl.models.reasoning import ANSWER, QUESTION, REPLY
from prime_rl.models.tokenizer import Tokenizer, encode

CALL: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    # Mistral's templates insist on an id of nine characters.
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": ANSWER}}}],
}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        """Raises ValueError for a variable that would have no effect. An empty one loses nothing."""
        own = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"} | {"messages"}
        for name, value in variables.items():
            if name in own:
                raise ValueError(f"`{name}` is not a variable that can be set for a chat template")
            if value not in ("", [], {}) and not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
                raise ValueError(f"its chat template never reads `{name}`")
        self._tokenizer, self._variables = tokenizer, variables

    def write(self, messages: Sequence[Any], tools: Sequence[Any] | None, prompts: bool) -> str:
        """The conversation's text. With `prompts`, it ends with the prompt for the assistant's next turn."""
        spelled = [_with_text_arguments(m) if "tool_calls" in m and self._takes_text else m for m in messages]
        return self._apply(spelled, tools, prompts)

    def end_tokens(self) -> list[int]:
        """The special tokens with which it closes an answer and a tool call, which no other file may name."""
        special = {text.content: n for n, text in self._tokenizer.added_tokens_decoder.items() if text.special}
        ends = []
        with suppress(Exception):  # there may be no template, or one that insists on other messages
            after = self._after_answer(REPLY).lstrip()
            ends += [token for text, token in special.items() if after.startswith(text)]
            # A template that ends no answer, such as GLM's, ends no call either: its last tag is part of the call.
            closing = [
                token for token in encode(self._tokenizer, self._after_answer(CALL)) if token in special.values()
            ]
            if ends and not {*ends, self._tokenizer.eos_token_id} & set(closing):
                ends += closing[-1:]
        return ends

    def _after_answer(self, message: dict[str, Any]) -> str:
        return self.write([QUESTION, message], None, False).partition(ANSWER)[2]

    @cached_property
    def _takes_text(self) -> bool:
        """Whether it writes a call's arguments properly only if they are JSON text, as DeepSeek's templates do."""
        for call in (CALL, _with_text_arguments(CALL)):
            with suppress(Exception):
                text = self._apply([QUESTION, call], None, False)
                if ANSWER in text and repr({"a": ANSWER}) not in text:
                    return call is not CALL
        return False

    def _apply(self, messages: list[Any], tools: Sequence[Any] | None, prompts: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages, list(tools) if tools else None, add_generation_prompt=prompts, tokenize=False, **self._variables
        )


class RawText:
    """In place of a template: the text of the user and the assistant as it is, and an end token after each answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._ends = ChatTemplate(tokenizer, {}).end_tokens()
        self._end = tokenizer.decode(self._ends[:1]) or tokenizer.eos_token or ""
        self._start = tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""

    def write(self, messages: Sequence[Any], tools: Sequence[Any] | None, prompts: bool) -> str:
        ends = {"user": "", "assistant": self._end}
        text = "".join(each["content"] + ends[each["role"]] for each in messages if each["role"] in ends)
        return self._start + text.removeprefix(self._start)

    def end_tokens(self) -> list[int]:
        return self._ends


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        return (
            function
            if isinstance(arguments, str)
            else function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        )

    return message | {"tool_calls": [call | {"function": spelled(call["function"])} for call in message["tool_calls"]]}
