"""A transcript's messages in one shape, for all that shows them. A harness may have written them in any."""

import json
import re
from typing import Any, Self

import msgspec

# An escaped backslash, or JSON's escapes of characters beyond ASCII.
ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, call: Any) -> Self:
        """Read a call. OpenAI nests the name and the arguments under `function`, and verifiers does not."""
        fields = call if isinstance(call, dict) else {"arguments": call}
        if isinstance(fields.get("function"), dict):
            fields = fields | fields["function"]
        id, name, arguments = ("" if fields.get(key) is None else as_text(fields[key]) for key in cls.__struct_fields__)
        return cls(id, name, ESCAPES.sub(_unescaped, arguments))

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


class ShownMessage(msgspec.Struct, frozen=True):
    role: str
    name: str  # of a tool's answer: the tool, and the call that it answers
    reasoning: str
    content: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, message: dict[str, Any]) -> Self:
        content, calls = message.get("content") or "", message.get("tool_calls") or []
        parts = [part.get("text", part) if isinstance(part, dict) else part for part in _listed(content)]
        return cls(
            role=as_text(message.get("role", "")),
            name=" · ".join(as_text(message[key]) for key in ("name", "tool_call_id") if message.get(key)),
            reasoning=as_text(message.get("reasoning_content") or ""),
            content=("" if all(isinstance(part, str) for part in parts) else "\n").join(map(as_text, parts)),
            calls=list(map(ToolCall.of, _listed(calls))),
        )


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _unescaped(escapes: re.Match[str]) -> str:
    """Undo escapes. Half of a character stays one, since UTF-8 can't hold it."""
    if escapes[0] == "\\\\":
        return escapes[0]
    return json.loads(f'"{escapes[0]}"').encode(errors="backslashreplace").decode()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
